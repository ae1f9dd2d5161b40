package extensions

import (
	"context"
	"path/filepath"
	"testing"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/operator"
)

func TestAnOperatorRunsUnderEnvtest(t *testing.T) {
	log.SetLogger(logr.Discard())
	t.Setenv("TEST_ASSET_KUBE_APISERVER", harness.Default.Binary(t, "apiserver"))
	t.Setenv("TEST_ASSET_ETCD", harness.Bin(t, "etcd"))
	t.Setenv("TEST_ASSET_KUBECTL", harness.Bin(t, "kubectl"))
	manifests := []string{harness.WriteFile(t, filepath.Join(t.TempDir(), "operator.yaml"), operator.Manifest)}
	env := envtest.Environment{
		Scheme: runtime.NewScheme(), CRDDirectoryPaths: manifests, WebhookInstallOptions: envtest.WebhookInstallOptions{Paths: manifests},
		ControlPlaneStartTimeout: harness.Patience, ControlPlaneStopTimeout: harness.Patience,
	}
	operator.AddToScheme(env.Scheme)
	// The suite's network has no default route from which to guess an address.
	env.ControlPlane.GetAPIServer().Configure().Set("advertise-address", harness.HostIP)
	config, err := env.Start()
	harness.Must(t, err)
	t.Cleanup(func() { harness.Must(t, env.Stop()) })

	ctx, stop := context.WithCancel(t.Context())
	ended, serving := make(chan error), env.WebhookInstallOptions
	go func() {
		ended <- operator.Run(ctx, config, webhook.Options{Host: serving.LocalServingHost, Port: serving.LocalServingPort, CertDir: serving.LocalServingCertDir})
	}()
	defer func() {
		stop()
		harness.Must(t, <-ended)
	}()

	connect(t, config).timersWork()
}

// timersWork takes one object through the operator's webhooks, its controller and its finalizer.
func (a api) timersWork() {
	a.t.Helper()
	const v1, child = "/apis/operator.example.com/v1/namespaces/default/timers", "/api/v1/namespaces/default/configmaps/egg"
	timer := func(spec string) string {
		return `{apiVersion: operator.example.com/v1, kind: Timer, metadata: {name: egg}, spec: ` + spec + `}`
	}
	a.await(func() answer { return a.post(v1+"?dryRun=All", timer(`{milliseconds: -1000}`)) }, 403, "time runs forwards")
	a.post(v1, timer(`{}`)).is(201).has("spec.milliseconds", "60000")
	a.await(func() answer { return a.get(v1 + "/egg") }, 200, `"ready":true`, "operator.example.com/configmap")
	a.get("/apis/coordination.k8s.io/v1/namespaces/default/leases/operator").is(200, "holderIdentity")
	a.patch(v1+"/egg", `{spec: {milliseconds: 5000}}`).is(200)
	a.await(func() answer { return a.get(child) }, 200, `"seconds":"5"`)
	a.delete(v1 + "/egg").is(200)
	a.await(func() answer { return a.get(v1 + "/egg") }, 404)
	a.get(child).is(404)
}
