package extensions

import (
	"errors"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

const webDeployment = `
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: kubectl}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {containers: [{name: web, image: "web:1"}]}
`

func TestKubectlAppliesExplainsDiffsAndEdits(t *testing.T) {
	c := cluster(t)
	a := connect(t, c.Config())
	a.namespace("kubectl", "")
	const path = "/apis/apps/v1/namespaces/kubectl/deployments/web"
	c.KubectlWithInput(t, webDeployment, "apply", "-f", "-")
	c.Kubectl(t, "-n", "kubectl", "set", "env", "deployment/web", "KEPT=1")
	changed := strings.Replace(webDeployment, "web:1", "web:2", 1)

	diff := harness.KubectlCommand(t, c.AdminKubeconfig, "diff", "-f", "-")
	diff.Stdin = strings.NewReader(changed)
	out, err := diff.CombinedOutput()
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 1 {
		t.Errorf("kubectl diff: %v: %s", err, out)
	}
	contains(t, string(out), "image: web:2")

	// The patch must follow the merge key in the published schema, or the variable is lost.
	c.KubectlWithInput(t, changed, "apply", "-f", "-")
	a.get(path).is(200, "web:2", "KEPT")

	editor := harness.WriteFile(t, filepath.Join(t.TempDir(), "editor"), "#!/bin/sh\nsed -i s/web:2/web:3/ \"$1\"\n")
	harness.Must(t, os.Chmod(editor, 0o755))
	edit := harness.KubectlCommand(t, c.AdminKubeconfig, "-n", "kubectl", "edit", "deployment/web")
	edit.Env = append(edit.Environ(), "KUBE_EDITOR="+editor)
	if out, err := edit.CombinedOutput(); err != nil {
		t.Errorf("kubectl edit: %v: %s", err, out)
	}
	a.get(path).is(200, `"image":"web:3"`)

	contains(t, c.Kubectl(t, "explain", "deployment.spec.template.spec.containers"), "<string> -required-", "enum: Always, IfNotPresent, Never")
	// This one reads v2, as protobuf.
	contains(t, c.Kubectl(t, "explain", "pod.spec.containers", "--output=plaintext-openapiv2"), "imagePullPolicy", "-required-")
}

func TestOpenAPIIsCacheableAndHidesNewerFields(t *testing.T) {
	a := connect(t, cluster(t).Config())
	url := a.get("/openapi/v3").is(200).text("paths.api/v1.serverRelativeURL")
	document := a.get(url).is(200, `"hostnameOverride"`)
	if strings.Contains(string(document.raw), `"schedulingGroup"`) {
		t.Error("a field that is newer than the API level is published")
	}
	_, hash, _ := strings.Cut(url, "hash=")
	a.send(http.MethodGet, url, "", "If-None-Match", `"`+hash+`"`).is(304)
	a.get("/openapi/v3/api/v1?hash=0").is(200, `"hostnameOverride"`)
	a.get("/openapi/v3/apis/nothing.example.com/v1").is(404)
	a.send(http.MethodGet, "/openapi/v2", "", "Accept", "text/html").is(406)
}

func TestServerSideApplyTracksOwnersAcrossScaleAndUpdates(t *testing.T) {
	a := connect(t, cluster(t).Config())
	a.namespace("apply", "")
	const path = "/apis/apps/v1/namespaces/apply/deployments/web"
	manifest := strings.Replace(webDeployment, "kubectl", "apply", 1)
	first := a.apply(path, "one", manifest+"  replicas: 2\n").is(201)
	a.apply(path, "one", manifest+"  replicas: 2\n").is(200).has("metadata", encode(t, first.at("metadata")))
	a.patch(path+"/scale?fieldManager=hpa", `{spec: {replicas: 5}}`).is(200)
	a.apply(path, "one", manifest+"  replicas: 2\n").is(409, `"hpa" with subresource "scale"`, ".spec.replicas")
	a.apply(path, "one", manifest).is(200).has("spec.replicas", "5")
}
