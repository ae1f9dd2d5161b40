package access

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	auditv1 "k8s.io/apiserver/pkg/apis/audit/v1"

	"kermo.dev/test/internal/harness"
)

const auditPolicy = `
apiVersion: audit.k8s.io/v1
kind: Policy
omitManagedFields: true
rules:
- {level: None, nonResourceURLs: ["/readyz*"]}
- {level: Metadata, verbs: [watch], namespaces: [default]}
- {level: RequestResponse, namespaces: [default], omitStages: [RequestReceived]}
- {level: RequestResponse, resources: [{group: authentication.k8s.io}], omitStages: [RequestReceived]}
- {level: Metadata, nonResourceURLs: [/version], omitStages: [RequestReceived]}
`

// awaitEvent returns the first event of the log that has the verb and the stage, and whose URI holds the text.
func awaitEvent(t *testing.T, log, verb, uri string, stage auditv1.Stage) (found auditv1.Event) {
	t.Helper()
	harness.Eventually(t, fmt.Sprintf("%s %s is logged at %s", verb, uri, stage), func() error {
		for line := range strings.Lines(string(do(os.ReadFile(log)).must(t))) {
			found = auditv1.Event{}
			if err := json.Unmarshal([]byte(line), &found); err != nil {
				return err
			}
			if found.Verb == verb && found.Stage == stage && strings.Contains(found.RequestURI, uri) {
				return nil
			}
		}
		return os.ErrNotExist
	})
	return found
}

func TestAuditFollowsThePolicy(t *testing.T) {
	t.Parallel()
	c := withEtcd(t)
	var mu sync.Mutex
	var delivered []auditv1.Event
	_, hook := serveWebhook(t, c, func(batch *auditv1.EventList) {
		mu.Lock()
		defer mu.Unlock()
		delivered = append(delivered, batch.Items...)
	})
	log := filepath.Join(t.TempDir(), "audit.log")
	c.StartAPIServer(t, harness.Default, "--audit-policy-file="+tempFile(t, "policy.yaml", auditPolicy), "--audit-log-path="+log,
		"--audit-webhook-config-file="+hook, "--audit-webhook-batch-max-wait=1h")
	configs := c.Client(t).CoreV1().ConfigMaps("default") // it speaks protobuf

	do(configs.Create(ctx, &corev1.ConfigMap{ObjectMeta: named("c"), Data: map[string]string{"k": "v"}}, create)).must(t)
	created := awaitEvent(t, log, "create", "configmaps", auditv1.StageResponseComplete)
	equal(t, "user", created.User.Username, "kubernetes-super-admin")
	equal(t, "object", created.ObjectRef, &auditv1.ObjectReference{Resource: "configmaps", Namespace: "default", Name: "c", APIVersion: "v1"})
	equal(t, "code", created.ResponseStatus.Code, 201)
	equal(t, "request", parse[corev1.ConfigMap](t, "%s", created.RequestObject.Raw).Data, map[string]string{"k": "v"})
	if answered := parse[corev1.ConfigMap](t, "%s", created.ResponseObject.Raw); answered.UID == "" || answered.Kind != "ConfigMap" || answered.ManagedFields != nil {
		t.Errorf("the response was logged as %s", created.ResponseObject.Raw)
	}
	do(configs.List(ctx, list)).must(t)
	listed := awaitEvent(t, log, "list", "configmaps", auditv1.StageResponseComplete)
	equal(t, "listed", parse[corev1.ConfigMapList](t, "%s", listed.ResponseObject.Raw).Items[0].Name, "c")

	watcher := do(configs.Watch(ctx, list)).must(t)
	awaitEvent(t, log, "watch", "configmaps", auditv1.StageRequestReceived)
	awaitEvent(t, log, "watch", "configmaps", auditv1.StageResponseStarted)
	watcher.Stop()
	if ended := awaitEvent(t, log, "watch", "configmaps", auditv1.StageResponseComplete); ended.ResponseObject != nil {
		t.Error("a body was logged at the Metadata level")
	}

	forged := "x\n{\"forged\":true}"
	reply := send(t, c.Config(), "DELETE", "/api/v1/namespaces/default/pods/x%0A%7B%22forged%22:true%7D", "", "Impersonate-User", "mallory")
	refused := awaitEvent(t, log, "delete", "pods", auditv1.StageResponseComplete)
	equal(t, "name", refused.ObjectRef.Name, forged)
	equal(t, "ID", string(refused.AuditID), reply.header.Get("Audit-Id"))
	equal(t, "impersonated", refused.ImpersonatedUser.Username, "mallory")
	equal(t, "reason", refused.ResponseStatus.Reason, "Forbidden")
	equal(t, "decision", refused.Annotations["authorization.k8s.io/decision"], "forbid")

	if strings.Contains(string(do(os.ReadFile(log)).must(t)), "/readyz") {
		t.Error("a request at the level None was logged")
	}
	equal(t, "exit code", c.Stop(t), 0)
	mu.Lock()
	defer mu.Unlock()
	if !slices.ContainsFunc(delivered, func(e auditv1.Event) bool { return e.AuditID == refused.AuditID }) {
		t.Errorf("the last batch was not delivered at the stop: the webhook has %d events", len(delivered))
	}
}

func TestTheAuditLogRotatesAndHoldsNoCredential(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	log := filepath.Join(dir, "audit.log")
	c := start(t, harness.Kermo, "--audit-policy-file="+tempFile(t, "policy.yaml", auditPolicy), "--audit-log-path="+log, "--audit-log-maxsize=1", "-v=5")
	admin := c.Client(t)
	do(admin.CoreV1().ServiceAccounts("default").Create(ctx, &corev1.ServiceAccount{ObjectMeta: named("default")}, create)).must(t)
	token := requestToken(admin, "default", authenticationv1.TokenRequestSpec{}).must(t)
	do(admin.AuthenticationV1().TokenReviews().Create(ctx, &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}, create)).must(t)
	do(admin.CoreV1().Secrets("default").Create(ctx, &corev1.Secret{ObjectMeta: named("s"), StringData: map[string]string{"k": "hunter2"}}, create)).must(t)
	send(t, withToken(c.APIServer, token+"x"), "GET", "/version", "")
	equal(t, "code of a failed login", awaitEvent(t, log, "get", "/version", auditv1.StageResponseComplete).ResponseStatus.Code, 401)
	awaitEvent(t, log, "create", "secrets", auditv1.StageResponseComplete)
	for _, secret := range []string{token, "hunter2", "aHVudGVyMg"} {
		if strings.Contains(string(do(os.ReadFile(log)).must(t))+c.Log(), secret) {
			t.Errorf("a log holds %q", secret)
		}
	}

	for i := range 3 {
		large := &corev1.ConfigMap{ObjectMeta: named(fmt.Sprint("large", i)), Data: map[string]string{"k": strings.Repeat("x", 300<<10)}}
		do(admin.CoreV1().ConfigMaps("default").Create(ctx, large, create)).must(t)
	}
	harness.Eventually(t, "the log is rotated", func() error { return holds(len(do(os.ReadDir(dir)).must(t)) > 1, "one file") })
}

func TestStrictAuditRefusesWhatItCannotRecord(t *testing.T) {
	t.Parallel()
	c := withEtcd(t)
	server, hook := serveWebhook(t, c, func(*auditv1.EventList) {})
	policy := tempFile(t, "policy.yaml", "{apiVersion: audit.k8s.io/v1, kind: Policy, rules: [{level: Metadata, nonResourceURLs: [/version]}]}")
	c.StartAPIServer(t, harness.Kermo, "--audit-policy-file="+policy, "--audit-webhook-config-file="+hook, "--audit-webhook-mode=blocking-strict")
	equal(t, "status", send(t, c.Config(), "GET", "/version", "").code, 200)
	server.Close()
	equal(t, "status with the sink down", send(t, c.Config(), "GET", "/version", "").code, 500)
}
