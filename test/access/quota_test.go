package access

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	admissionregistrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"kermo.dev/test/internal/harness"
)

// newQuota also does the controller's first step, which is to say that nothing is used.
func newQuota(t *testing.T, admin *kubernetes.Clientset, namespace, spec string) {
	t.Helper()
	quotas := admin.CoreV1().ResourceQuotas(namespace)
	quota := do(quotas.Create(ctx, parse[corev1.ResourceQuota](t, "{metadata: {name: quota}, spec: %s}", spec), create)).must(t)
	quota.Status = corev1.ResourceQuotaStatus{Hard: quota.Spec.Hard, Used: corev1.ResourceList{}}
	for name := range quota.Spec.Hard {
		quota.Status.Used[name] = resource.MustParse("0")
	}
	do(quotas.UpdateStatus(ctx, quota, update)).must(t)
	do(quotas.List(ctx, list)).must(t) // a consistent list brings the apiserver's cache up to date
}

func TestRacingRequestsAndALaggingControllerNeverOverspendAQuota(t *testing.T) {
	t.Parallel()
	c := start(t, harness.Kermo)
	clients := []*kubernetes.Clientset{c.Client(t), c.StartAPIServer(t, harness.Kermo).Client(t)}
	ns := newNamespace(t, clients[0], "race")
	newQuota(t, clients[0], ns, `{hard: {pods: "10"}}`)
	do(clients[1].CoreV1().ResourceQuotas(ns).List(ctx, list)).must(t)

	forgetUsage := func(ctx context.Context) error { // the worst that a controller with a stale cache can do
		return do(clients[0].CoreV1().ResourceQuotas(ns).Patch(ctx, "quota", types.MergePatchType, []byte(`{"status":{"used":{"pods":"0"}}}`), patch, "status")).err
	}
	var controller, writers sync.WaitGroup
	racing, stop := context.WithCancel(ctx)
	controller.Go(func() {
		for forgetUsage(racing) == nil {
			continue
		}
	})
	for i := range 40 {
		writers.Go(func() {
			if result := do(clients[i%2].CoreV1().Pods(ns).Create(ctx, newPod(fmt.Sprint("p", i)), create)); result.err != nil {
				result.fails(t, 403, "exceeded quota")
			}
		})
	}
	writers.Wait()
	stop()
	controller.Wait()
	pods := clients[0].CoreV1().Pods(ns)
	admitted := do(pods.List(ctx, list)).must(t).Items
	equal(t, "pods", len(admitted), 10)

	// Room that is given back can be used at once, even that of the pod that was admitted last.
	last := admitted[0].Name
	for i := range 3 {
		harness.Must(t, pods.Delete(ctx, last, remove))
		harness.Must(t, forgetUsage(ctx))
		last = do(pods.Create(ctx, newPod(fmt.Sprint("next", i)), create)).must(t).Name
	}
}

func TestAQuotaChargesWhatIsInItsScope(t *testing.T) {
	admin := shared(t).Client(t)
	ns := newNamespace(t, admin, "scoped")
	newQuota(t, admin, ns, `{hard: {requests.cpu: "1", limits.memory: 1Gi}, scopes: [NotTerminating]}`)
	pods := admin.CoreV1().Pods(ns)
	pod := func(name, cpu string) *corev1.Pod {
		return parse[corev1.Pod](t, `{metadata: {name: %s}, spec: {containers: [{name: app, image: app, resources: {requests: {cpu: %s}, limits: {memory: 100Mi}}}]}}`, name, cpu)
	}
	harness.Eventually(t, "the quota applies", func() error {
		return do(pods.Create(ctx, newPod("vague"), dryRun)).is(403, "must specify limits.memory for: app; requests.cpu for: app")
	})
	do(pods.Create(ctx, pod("rehearsal", "900m"), dryRun)).must(t)
	do(pods.Create(ctx, pod("a", "600m"), create)).must(t)
	do(pods.Create(ctx, pod("b", "600m"), create)).fails(t, 403, "exceeded quota: quota, requested: requests.cpu=600m, used: requests.cpu=600m, limited: requests.cpu=1")
	resize := []byte(`{"spec":{"containers":[{"name":"app","resources":{"requests":{"cpu":"2"}}}]}}`)
	do(pods.Patch(ctx, "a", types.StrategicMergePatchType, resize, patch, "resize")).fails(t, 403, "exceeded quota")
	job := pod("job", "5")
	job.Spec.ActiveDeadlineSeconds = new(int64(60))
	do(pods.Create(ctx, job, create)).must(t)
	used := do(admin.CoreV1().ResourceQuotas(ns).Get(ctx, "quota", get)).must(t).Status.Used[corev1.ResourceRequestsCPU]
	equal(t, "used", used.String(), "600m")
}

func TestAQuotaCountsObjectsPortsAndStorage(t *testing.T) {
	admin := shared(t).Client(t)
	ns := newNamespace(t, admin, "counted")
	newQuota(t, admin, ns, `{hard: {count/configmaps: "1", services.nodeports: "1", gold.storageclass.storage.k8s.io/requests.storage: 1Gi}}`)
	core := admin.CoreV1()
	harness.Eventually(t, "the quota applies", func() error {
		return do(core.PersistentVolumeClaims(ns).Create(ctx, newClaim(t, "storageClassName: gold", "2Gi"), dryRun)).is(403, "exceeded quota")
	})
	do(core.PersistentVolumeClaims(ns).Create(ctx, newClaim(t, "storageClassName: tin", "2Gi"), create)).must(t)

	do(core.ConfigMaps(ns).Create(ctx, &corev1.ConfigMap{ObjectMeta: named("a")}, create)).must(t)
	do(core.ConfigMaps(ns).Create(ctx, &corev1.ConfigMap{ObjectMeta: named("b")}, create)).fails(t, 403, "count/configmaps")
	do(core.ConfigMaps(ns).Patch(ctx, "a", types.MergePatchType, []byte(`{"data":{"k":"v"}}`), patch)).must(t)

	do(core.Services(ns).Create(ctx, parse[corev1.Service](t, `{metadata: {name: s}, spec: {ports: [{name: a, port: 1}, {name: b, port: 2}]}}`), create)).must(t)
	do(core.Services(ns).Patch(ctx, "s", types.MergePatchType, []byte(`{"spec":{"type":"NodePort"}}`), patch)).fails(t, 403, "services.nodeports=2")
}

func TestAQuotaCountsTheMostDevicesThatAClaimCouldGet(t *testing.T) {
	admin := shared(t).Client(t)
	ns := newNamespace(t, admin, "devices")
	newQuota(t, admin, ns, `{hard: {gpu.deviceclass.resource.k8s.io/devices: "4"}}`)
	claim := func(requests string, options metav1.CreateOptions) outcome[*resourcev1.ResourceClaim] {
		text := `{metadata: {generateName: c-}, spec: {devices: {requests: [%s]}}}`
		return do(admin.ResourceV1().ResourceClaims(ns).Create(ctx, parse[resourcev1.ResourceClaim](t, text, requests), options))
	}
	harness.Eventually(t, "the quota applies", func() error {
		return claim(`{name: a, exactly: {deviceClassName: gpu, allocationMode: All}}`, dryRun).is(403, "requested: gpu.deviceclass.resource.k8s.io/devices=32")
	})
	claim(`{name: a, exactly: {deviceClassName: gpu}}, `+
		`{name: b, firstAvailable: [{name: x, deviceClassName: gpu, count: 2}, {name: z, deviceClassName: gpu, count: 3}]}`, create).must(t)
	claim(`{name: a, exactly: {deviceClassName: gpu}}`, create).fails(t, 403, "used: gpu.deviceclass.resource.k8s.io/devices=4")
	claim(`{name: a, exactly: {deviceClassName: other}}`, create).must(t)
}

func TestAnAttemptThatStoresNothingIsNotCharged(t *testing.T) {
	t.Parallel()
	c := start(t, harness.Kermo)
	admin := c.Client(t)
	ns := newNamespace(t, admin, "retry")
	newQuota(t, admin, ns, `{hard: {services.nodeports: "1", count/localsubjectaccessreviews.authorization.k8s.io: "1"}}`)
	services := admin.CoreV1().Services(ns)
	do(services.Create(ctx, parse[corev1.Service](t, `{metadata: {name: s}, spec: {ports: [{port: 1}]}}`), create)).must(t)

	// Webhooks run just before the quota. This one changes the Service under the first attempts at a patch.
	var attempts atomic.Int32
	server, _ := serveWebhook(t, c, func(review *admissionv1.AdmissionReview) {
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true, Warnings: []string{"seen"}}
		if !*review.Request.DryRun && strings.Contains(string(review.Request.Object.Raw), `"NodePort"`) && attempts.Add(1) < 3 {
			label := fmt.Appendf(nil, `{"metadata":{"labels":{"rival":"%d"}}}`, attempts.Load())
			review.Response.Allowed = do(services.Patch(ctx, "s", types.MergePatchType, label, patch)).err == nil
		}
	})
	hooks := parse[admissionregistrationv1.ValidatingWebhookConfiguration](t, `
metadata: {name: rival}
webhooks:
- name: rival.example.com
  clientConfig: {url: %q}
  rules: [{operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [services]}]
  sideEffects: NoneOnDryRun
  admissionReviewVersions: [v1]`, server.URL)
	hooks.Webhooks[0].ClientConfig.CABundle = c.CA.Cert
	do(admin.AdmissionregistrationV1().ValidatingWebhookConfigurations().Create(ctx, hooks, create)).must(t)
	harness.Eventually(t, "the webhook is asked", func() error {
		rehearsal := send(t, c.Config(), "PATCH", "/api/v1/namespaces/retry/services/s?dryRun=All", "{}", "Content-Type", string(types.MergePatchType))
		return holds(rehearsal.header.Get("Warning") != "", "no warning")
	})

	do(services.Patch(ctx, "s", types.MergePatchType, []byte(`{"spec":{"type":"NodePort"}}`), patch)).must(t)
	used := do(admin.CoreV1().ResourceQuotas(ns).Get(ctx, "quota", get)).must(t).Status.Used[corev1.ResourceServicesNodePorts]
	equal(t, "attempts", attempts.Load(), 3)
	equal(t, "used", used.String(), "1")

	review := `{"spec": {"user": "ann", "resourceAttributes": {"namespace": "retry"}}}`
	equal(t, "status of a review, which is never stored", send(t, c.Config(), "POST", "/apis/authorization.k8s.io/v1/namespaces/retry/localsubjectaccessreviews", review).code, 201)
}
