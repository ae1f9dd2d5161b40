package access

import (
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/test/internal/harness"
)

// plantUnreadable stores an object as another apiserver would that has a key which this one lacks.
func plantUnreadable(t *testing.T, c *harness.Cluster, key string) (remove func()) {
	etcd := do(clientv3.New(clientv3.Config{Endpoints: []string{c.Etcd.URL}, TLS: c.EtcdTLS(t)})).must(t)
	t.Cleanup(func() { etcd.Close() })
	do(etcd.Put(ctx, "/registry/"+key, "k8s:enc:aesgcm:v1:elsewhere:sealed")).must(t)
	return func() { do(etcd.Delete(ctx, "/registry/"+key)).must(t) }
}

func TestACacheThatIsStuckOnAnUnreadableObjectDecidesNothing(t *testing.T) {
	t.Parallel()
	c := start(t, harness.Kermo)
	admin := c.Client(t)
	ns := newNamespace(t, admin, "team")
	core := admin.CoreV1()

	t.Run("bindings", func(t *testing.T) {
		bind(t, admin, "", "carl", "cluster-admin")
		mayList := func(user string) outcome[*corev1.PodList] {
			return do(clientFor(t, c, user).CoreV1().Pods(ns).List(ctx, list))
		}
		for _, user := range []string{"stayer", "leaver"} {
			bind(t, admin, ns, user, "cluster-admin")
			harness.Eventually(t, "the binding counts", func() error { return mayList(user).err })
		}
		mend := plantUnreadable(t, c, "rolebindings/other/sealed")
		harness.Must(t, admin.RbacV1().RoleBindings(ns).Delete(ctx, "leaver-cluster-admin", remove))
		harness.Eventually(t, "the deleted binding no longer counts", func() error { return mayList("leaver").is(403, "cannot read some roles or bindings") })
		mayList("carl").must(t)
		anyVersion := metav1.ListOptions{ResourceVersion: "0"}
		do(admin.RbacV1().RoleBindings(ns).Get(ctx, "leaver-cluster-admin", metav1.GetOptions{ResourceVersion: "0"})).fails(t, 404)
		equal(t, "bindings in the namespace", len(do(admin.RbacV1().RoleBindings(ns).List(ctx, anyVersion)).must(t).Items), 1)
		do(admin.RbacV1().RoleBindings("").List(ctx, anyVersion)).fails(t, 500, "/registry/rolebindings/other/sealed")

		mend()
		harness.Eventually(t, "the remaining binding counts again", func() error { return mayList("stayer").err })
		mayList("leaver").fails(t, 403)
	})

	t.Run("pods", func(t *testing.T) {
		pod := newPod("p")
		pod.Spec.NodeName, pod.Spec.ImagePullSecrets = "w1", []corev1.LocalObjectReference{{Name: "s"}}
		pod = do(core.Pods(ns).Create(ctx, pod, create)).must(t)
		do(core.Secrets(ns).Create(ctx, newSecret("s"), create)).must(t)
		token, secrets := requestToken(admin, ns, boundTo("Pod", pod)).must(t), nodeClient(t, c, "w1").CoreV1().Secrets(ns)
		do(secrets.Get(ctx, "s", get)).must(t)

		defer plantUnreadable(t, c, "pods/other/sealed")()
		harness.Must(t, core.Pods(ns).Delete(ctx, "p", *metav1.NewDeleteOptions(0)))
		harness.Eventually(t, "the node loses the Secret", func() error { return do(secrets.Get(ctx, "s", get)).is(403) })
		whoIs(t, withToken(c.APIServer, token)).fails(t, 401)
		whoIs(t, withToken(c.APIServer, requestToken(admin, ns, authenticationv1.TokenRequestSpec{}).must(t))).must(t)
	})

	t.Run("namespaces", func(t *testing.T) {
		defer plantUnreadable(t, c, "namespaces/sealed")()
		do(core.Namespaces().Patch(ctx, ns, types.MergePatchType, []byte(`{"metadata":{"labels":{"pod-security.kubernetes.io/enforce":"baseline"}}}`), patch)).must(t)
		onHost := newPod("on-host")
		onHost.Spec.HostPID = true
		harness.Eventually(t, "the new level applies", func() error { return do(core.Pods(ns).Create(ctx, onHost, dryRun)).is(403, "violates PodSecurity") })
		do(core.Pods(ns).Create(ctx, newPod("modest"), create)).must(t)
	})

	t.Run("definitions", func(t *testing.T) {
		const definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
		mend := plantUnreadable(t, c, "apiextensions.k8s.io/customresourcedefinitions/sealed.example.com")
		harness.Eventually(t, "the server says that it is not ready", func() error {
			return holds(send(t, c.Config(), "GET", "/readyz", "").code != 200, "it is")
		})
		mend()
		equal(t, "status of a new definition", send(t, c.Config(), "POST", definitions, `{"metadata": {"name": "toys.example.com"}, "spec": {
			"group": "example.com", "scope": "Cluster", "names": {"plural": "toys", "kind": "Toy"},
			"versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}]}}`).code, 201)
		harness.Eventually(t, "its controller is still at work", func() error {
			body := send(t, c.Config(), "GET", definitions+"/toys.example.com", "").body
			return holds(strings.Contains(body, "Established"), "%s", body)
		})
	})
}
