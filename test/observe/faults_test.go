package observe

import (
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admission/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

type fault struct {
	name   string
	inject func(admin)
}

func (a admin) inject(faults []fault) {
	for _, f := range faults {
		a.t.Run(f.name, func(t *testing.T) { f.inject(a.in(t)) })
	}
}

func webhook(a admin, resource, client string) string {
	return fmt.Sprintf(`{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {name: %[1]s}, webhooks: [{
  name: %[1]s.example.com, sideEffects: None, admissionReviewVersions: [v1], clientConfig: %[3]s,
  namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: %[1]s}},
  rules: [{apiGroups: [""], apiVersions: [v1], resources: [%[2]s], operations: [CREATE]}]}]}
`, a.namespace, resource, client)
}

func service(name, selector, targetPort string) string {
	return fmt.Sprintf("---\n{apiVersion: v1, kind: Service, metadata: {name: %s}, spec: {selector: {app: %s}, ports: [{port: 443, targetPort: %s}]}}\n", name, selector, targetPort)
}

const deadAPI = "{apiVersion: apiregistration.k8s.io/v1, kind: APIService, metadata: {name: v1.dead.example.com}, spec: {group: dead.example.com, version: v1," +
	" groupPriorityMinimum: 100, versionPriority: 1, insecureSkipTLSVerify: true, service: {namespace: default, name: gone}}}"

// objectFaults need no node.
var objectFaults = []fault{
	{"a quota", func(a admin) {
		a.apply("{apiVersion: v1, kind: ResourceQuota, metadata: {name: tight}, spec: {hard: {pods: '0'}}}")
		a.kubectl("wait", "resourcequota/tight", "--for=jsonpath={.status.hard.pods}=0")
		a.apply(workload("Deployment", "web", plain) + workload("StatefulSet", "db", plain) + workload("Job", "once", plain) + service("web", "web", "8080"))
		a.why("deployment/web", "Quota", "the quota tight is used up", "ReplicaSet web-")
		a.why("sts/db", "Quota", "tight")
		a.why("job/once", "Quota", "tight")
		a.why("svc/web", "Quota", "Deployment web", "tight")
		a.doctor("Quota", "warning", "tight")
	}},
	{"a Job that Pod Security refuses", func(a admin) {
		a.kubectl("label", "namespace", a.namespace, "pod-security.kubernetes.io/enforce=restricted")
		a.apply(workload("Job", "once", plain))
		a.why("job/once", "PodSecurity", "runAsNonRoot")
		a.doctor("PodSecurity", "warning", "Job "+a.namespace+"/once")
	}},
	{"a selector that matches nothing", func(a admin) {
		a.apply(workload("Deployment", "web-app", plain) + service("web", "webapp", "8080"))
		a.why("service/web", "Selector", "app=webapp matches no pod", "which has app=web-app")
		a.doctor("Selector", "app=webapp")
	}},
	{"a missing storage class", func(a admin) {
		a.apply("{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {storageClassName: fast, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}\n" +
			workload("StatefulSet", "db", plain+", volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]"))
		a.why("pvc/data", "NoClass", "the storage class fast does not exist")
		a.why("statefulset/db", "NoClass", "Pod db-0", "PersistentVolumeClaim data")
	}},
	{"a pod that fits nowhere", func(a admin) {
		a.apply(workload("Deployment", "big", "containers: [{name: main, image: DEMO, resources: {requests: {cpu: '5000'}}}]"))
		a.why("deploy/big", "Unschedulable", "no node fits")
		a.doctor("Unschedulable", "warning")
	}},
	{"a node selector that matches nothing", func(a admin) {
		a.apply(workload("DaemonSet", "agent", plain+", nodeSelector: {disk: tape}"))
		a.why("ds/agent", "NoNode", "disk=tape matches no node")
	}},
	{"a webhook that blocks its own pods", func(a admin) {
		a.apply(webhook(a, "pods", "{service: {namespace: "+a.namespace+", name: hook}}"))
		defer a.kubectl("delete", "validatingwebhookconfiguration", a.namespace)
		harness.Eventually(a.t, "the webhook is called", func() error {
			if _, err := a.try("", "run", "probe", "--image=none", "--dry-run=server"); err == nil {
				return fmt.Errorf("a pod was admitted")
			}
			return nil
		})
		a.apply(workload("Deployment", "hook", plain) + service("hook", "hook", "8080"))
		a.why("deployment/hook", "WebhookDown", a.namespace+".example.com cannot be called", "has 0 ready endpoints", "kubectl delete validatingwebhookconfiguration/"+a.namespace)
		a.doctor("WebhookDown", "fault", "fails closed")
	}},
	{"a finalizer", func(a admin) {
		a.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: kept, finalizers: [example.com/backup]}}")
		a.kubectl("delete", "namespace", a.namespace, "--wait=false")
		found := a.why("namespace/"+a.namespace, "Finalizer", "configmaps/kept", "example.com/backup", `added by the client "the-test"`)
		a.doctor("Finalizer", "example.com/backup")
		// The advice works as it is printed.
		_, advice, _ := strings.Cut(strings.TrimSuffix(found.Next, "`."), "`kubectl ")
		a.kubectl(strings.Fields(strings.ReplaceAll(advice, "'", ""))...)
		if out, err := a.try("", "get", "configmap", "kept"); err == nil {
			a.t.Errorf("it is still there: %s", out)
		}
	}},
	{"a dead aggregated API", func(a admin) {
		a.apply(deadAPI)
		defer a.kubectl("delete", "apiservice", "v1.dead.example.com")
		a.doctor("APIDown", "fault", "v1.dead.example.com", "its Service default/gone does not exist")
		a.kubectl("delete", "namespace", a.namespace, "--wait=false")
		a.why("ns/"+a.namespace, "APIDown", "v1.dead.example.com")
	}},
}

func TestFaultsOnABareControlPlane(t *testing.T) {
	c := harness.Start(t)
	scheduler := c.StartScheduler(t, harness.Default)
	c.StartControllerManager(t, harness.Default)
	a := admin{t, c.AdminKubeconfig, c.Client(t), "default"}
	a.healthy()
	a.inject(objectFaults)
	a.inject([]fault{
		{"a slow webhook", slowWebhook},
		{"a flood", func(a admin) {
			flooder := harness.Clientset(a.t, c.ConfigFor(a.t, "greedy"))
			// Enough for 50 a second over the longest time that the apiserver looks back.
			for range 3100 {
				harness.Must(a.t, flooder.RESTClient().Get().AbsPath("/version").Do(a.t.Context()).Error())
			}
			a.doctor("NoisyClient", "greedy floods the API", "get /version")
		}},
		{"a tenant", func(a admin) {
			a.apply(workload("Deployment", "web", plain+", schedulerName: other"))
			a.kubectl("create", "rolebinding", "view", "--clusterrole=view", "--user=tenant")
			a.kubeconfig = harness.Kubeconfig(a.t, c.ConfigFor(a.t, "tenant"))
			a.why("deployment/web", "NoScheduler", "named other")
			a.doctor("Credentials", "you may not list nodes")
		}},
		{"no scheduler", func(a admin) {
			scheduler.Stop(a.t)
			a.apply(workload("Deployment", "web", plain))
			a.why("deployment/web", "NoLeader", "kube-scheduler")
			a.doctor("NoLeader", "fault", "new pods get no node")
		}},
		{"no apiserver", func(a admin) {
			c.Kill()
			a.doctor("APIDown", "fault", "nothing listens at "+c.URL)
		}},
	})
}

func slowWebhook(a admin) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			a.t.Error(err)
			return
		}
		time.Sleep(1100 * time.Millisecond)
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true}
		_ = json.NewEncoder(w).Encode(review)
	}))
	defer server.Close()
	authority := base64.StdEncoding.EncodeToString(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
	a.apply(webhook(a, "secrets", fmt.Sprintf("{url: %q, caBundle: %s}", server.URL, authority)))
	defer a.kubectl("delete", "validatingwebhookconfiguration", a.namespace)
	writeThenAsk := func() *exec.Cmd {
		_, _ = a.try("", "create", "secret", "generic", "probe", "--dry-run=server") // doctor is to tell how it went
		return a.doctorCommand()
	}
	a.finds(writeThenAsk, "WebhookSlow", "warning", a.namespace+".example.com is slow")
	server.Close()
	a.finds(writeThenAsk, "WebhookDown", "fault", "its URL is "+server.URL)
}

func TestBadQuestionsAreRefused(t *testing.T) {
	a := admin{t: t, kubeconfig: "/nonexistent"}
	for args, want := range map[string]string{
		"why cronjob/x":      "KIND is one of deployment,",
		"why pod/":           "not of the form KIND/NAME",
		"why pod/x -o yaml":  "text or json",
		"why pod/x":          "/nonexistent",
		"doctor":             "/nonexistent",
		"doctor --window=0s": "--window must be positive",
	} {
		if _, err := localcluster.Run(a.kermoadm(strings.Fields(args)...)); err == nil || !strings.Contains(strings.SplitN(err.Error(), "\n", 2)[1], want) {
			t.Errorf("%s: %v", args, err)
		}
	}
}
