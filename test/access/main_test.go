// Package access tests who may do what, through a real apiserver: authentication, authorization,
// admission, audit, encryption at rest and fairness. With KERMO_PEER=apiserver the same tests run
// against upstream's, except those about what only Kermo does, which name their apiserver.
package access

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"kermo.dev/test/internal/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

// shared has kubeadm's flags and no controllers. Each test keeps to namespaces and names of its own.
var shared = harness.Shared(func(t testing.TB) *harness.Cluster { return start(t, harness.Default) })

func start(t testing.TB, impl harness.Impl, flags ...string) *harness.Cluster {
	t.Helper()
	c := withEtcd(t)
	c.StartAPIServer(t, impl, flags...)
	return c
}

func withEtcd(t testing.TB) *harness.Cluster {
	t.Helper()
	c := harness.New(t)
	c.StartEtcd(t, harness.NoFsync)
	return c
}

var (
	ctx = context.Background()

	get    metav1.GetOptions
	list   metav1.ListOptions
	create metav1.CreateOptions
	update metav1.UpdateOptions
	patch  metav1.PatchOptions
	remove metav1.DeleteOptions
	dryRun = metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}
)

// An outcome is the result of a call, for one line of a test: do(client.Get(...)).must(t).
type outcome[T any] struct {
	value T
	err   error
}

func do[T any](value T, err error) outcome[T] { return outcome[T]{value, err} }

func (o outcome[T]) must(t testing.TB) T {
	t.Helper()
	harness.Must(t, o.err)
	return o.value
}

// fails checks for an HTTP code, and for words in the message.
func (o outcome[T]) fails(t testing.TB, code int, words ...string) {
	t.Helper()
	if err := o.is(code, words...); err != nil {
		t.Error(err)
	}
}

func (o outcome[T]) is(code int, words ...string) error {
	status, _ := o.err.(apierrors.APIStatus)
	if status == nil || int(status.Status().Code) != code {
		return fmt.Errorf("got the error %q, want status %d", fmt.Sprint(o.err), code)
	}
	for _, word := range words {
		if !strings.Contains(o.err.Error(), word) {
			return fmt.Errorf("the error %q does not say %q", o.err.Error(), word)
		}
	}
	return nil
}

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }

// parse reads an object from YAML.
func parse[T any](t testing.TB, text string, args ...any) *T {
	t.Helper()
	obj := new(T)
	harness.Must(t, yaml.UnmarshalStrict(fmt.Appendf(nil, text, args...), obj))
	return obj
}

func newPod(name string) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: named(name), Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "app", Image: "app"}}}}
}

// newNamespace also does the controller's part, which is to add the default service account.
func newNamespace(t testing.TB, admin *kubernetes.Clientset, name string) string {
	t.Helper()
	do(admin.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: named(name)}, create)).must(t)
	do(admin.CoreV1().ServiceAccounts(name).Create(ctx, &corev1.ServiceAccount{ObjectMeta: named("default")}, create)).must(t)
	return name
}

func clientFor(t testing.TB, c *harness.Cluster, user string, groups ...string) *kubernetes.Clientset {
	t.Helper()
	return harness.Clientset(t, c.ConfigFor(t, user, groups...))
}

func nodeClient(t testing.TB, c *harness.Cluster, node string) *kubernetes.Clientset {
	t.Helper()
	return clientFor(t, c, "system:node:"+node, "system:nodes")
}

func withToken(s *harness.APIServer, token string) *rest.Config {
	config := s.Anonymous()
	config.BearerToken = token
	return config
}

func whoIs(t testing.TB, config *rest.Config) outcome[authenticationv1.UserInfo] {
	t.Helper()
	review, err := harness.Clientset(t, config).AuthenticationV1().SelfSubjectReviews().Create(ctx, &authenticationv1.SelfSubjectReview{}, create)
	return do(review.Status.UserInfo, err)
}

// bind gives a user a ClusterRole, in a namespace or everywhere.
func bind(t testing.TB, admin *kubernetes.Clientset, namespace, user, role string) {
	t.Helper()
	meta, ref := named(user+"-"+role), rbacv1.RoleRef{Kind: "ClusterRole", Name: role}
	subjects := []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: user}}
	if namespace == "" {
		do(admin.RbacV1().ClusterRoleBindings().Create(ctx, &rbacv1.ClusterRoleBinding{ObjectMeta: meta, RoleRef: ref, Subjects: subjects}, create)).must(t)
	} else {
		do(admin.RbacV1().RoleBindings(namespace).Create(ctx, &rbacv1.RoleBinding{ObjectMeta: meta, RoleRef: ref, Subjects: subjects}, create)).must(t)
	}
}

// aggregate does the controller's part for the admin, edit and view roles.
func aggregate(t testing.TB, admin *kubernetes.Clientset) {
	t.Helper()
	roles := admin.RbacV1().ClusterRoles()
	var rules []rbacv1.PolicyRule
	for _, name := range []string{"view", "edit", "admin"} {
		rules = append(rules, do(roles.Get(ctx, "system:aggregate-to-"+name, get)).must(t).Rules...)
		role := do(roles.Get(ctx, name, get)).must(t)
		role.Rules = rules
		do(roles.Update(ctx, role, update)).must(t)
	}
}

type answer struct {
	code   int
	header http.Header
	body   string
}

// send makes a bare request. The headers are pairs of name and value.
func send(t testing.TB, config *rest.Config, method, path, body string, headers ...string) answer {
	t.Helper()
	r := do(http.NewRequestWithContext(ctx, method, config.Host+path, strings.NewReader(body))).must(t)
	r.Header.Set("Content-Type", "application/json")
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	response, err := do(rest.HTTPClientFor(config)).must(t).Do(r)
	harness.Must(t, err)
	defer response.Body.Close()
	return answer{response.StatusCode, response.Header, string(do(io.ReadAll(response.Body)).must(t))}
}

// serveTLS starts an HTTPS server on loopback, with a certificate of the cluster's CA.
func serveTLS(t testing.TB, c *harness.Cluster, handler http.Handler) *httptest.Server {
	server := httptest.NewUnstartedServer(handler)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{c.CA.Server(t).TLS(t)}}
	server.StartTLS()
	t.Cleanup(server.Close)
	return server
}

// serveWebhook starts a webhook that answers each JSON question, and returns it with its kubeconfig.
func serveWebhook[T any](t testing.TB, c *harness.Cluster, fillIn func(*T)) (*httptest.Server, string) {
	server := serveTLS(t, c, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review T
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		fillIn(&review)
		writeJSON(w, &review)
	}))
	return server, harness.Kubeconfig(t, &rest.Config{Host: server.URL + "/hook", TLSClientConfig: rest.TLSClientConfig{CAData: c.CA.Cert}})
}

func writeJSON(w http.ResponseWriter, document any) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(document) // the apiserver reports a broken answer
}

func tempFile(t testing.TB, name, content string, args ...any) string {
	t.Helper()
	return harness.WriteFile(t, t.TempDir()+"/"+name, fmt.Sprintf(content, args...))
}

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// holds turns a condition into an error, for Eventually.
func holds(condition bool, format string, args ...any) error {
	if condition {
		return nil
	}
	return fmt.Errorf(format, args...)
}
