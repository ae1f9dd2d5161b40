package extensions

import (
	"fmt"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

func TestControllersWorkWithCustomObjectsAndWebhooks(t *testing.T) {
	c := start(t, harness.Default)
	a := connect(t, c.Config())
	const gv = "owned.example.com/v1"
	path := strings.Replace(a.define("owned.example.com", oneVersion(openSchema)), "default", "team", 1)
	configMaps := a.namespace("team", "")
	a.configure(mutating, "meddle", hook(t, "meddle", patchWith(`[{"op":"add","path":"/spec/template/spec/hostname","value":"meddled"}]`),
		`rules: [{operations: [CREATE], apiGroups: [apps], apiVersions: [v1], resources: [replicasets]}]`))
	c.StartControllerManager(t, harness.Default, "--leader-elect=false")

	const deployments, sets = "/apis/apps/v1/namespaces/team/deployments", "/apis/apps/v1/namespaces/team/replicasets"
	a.post(deployments, strings.Replace(webDeployment, "kubectl", "team", 1)).is(201)
	a.await(func() answer { return a.get(sets) }, 200, "meddled")

	const quotas = "/api/v1/namespaces/team/resourcequotas"
	a.post(quotas, `{metadata: {name: few}, spec: {hard: {count/widgets.owned.example.com: "2"}}}`).is(201)
	a.await(func() answer { return a.get(quotas + "/few") }, 200, `"used":{"count/widgets.owned.example.com":"0"}`)
	owner := a.await(func() answer { return a.post(path, widget(gv, "owner", "")) }, 201).text("metadata.uid")
	owned := fmt.Sprintf(`owned, ownerReferences: [{apiVersion: %s, kind: Widget, name: owner, uid: %s}]`, gv, owner)
	a.post(path, widget(gv, owned, "")).is(201)
	a.post(configMaps, `{metadata: {name: `+owned+`}}`).is(201)
	a.await(func() answer { return a.post(path+"?dryRun=All", widget(gv, "third", "")) }, 403, "exceeded quota")

	a.delete(path + "/owner").is(200)
	a.await(func() answer { return a.get(path + "/owned") }, 404)
	a.await(func() answer { return a.get(configMaps + "/owned") }, 404)
	a.await(func() answer { return a.post(path, widget(gv, "last", "")) }, 201)

	// All that time the Deployment has had a ReplicaSet whose template is not its own.
	if names := a.get(sets).is(200).names(); len(names) != 1 && harness.Default.Resolve("controller-manager") == harness.Kermo {
		t.Errorf("the altered template made a runaway: %v", names)
	}

	a.delete("/api/v1/namespaces/team").is(200)
	a.await(func() answer { return a.get("/api/v1/namespaces/team") }, 404)
	a.get(path + "/last").is(404)
}
