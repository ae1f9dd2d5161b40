// Package api tests the verbs that all resources share, on a real etcd.
package api

import (
	"io"
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

var shared = harness.Shared(func(t testing.TB) *harness.Cluster { return harness.Start(t) })

// newNamespace makes a namespace in which pods can be created, and returns its name.
func newNamespace(t *testing.T, client kubernetes.Interface, name string) string {
	t.Helper()
	_, err := client.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	harness.Must(t, err)
	account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "default"}, AutomountServiceAccountToken: new(false)}
	_, err = client.CoreV1().ServiceAccounts(name).Create(t.Context(), account, metav1.CreateOptions{})
	harness.Must(t, err)
	return name
}

func put(t *testing.T, maps typedcorev1.ConfigMapInterface, name string) *corev1.ConfigMap {
	t.Helper()
	created, err := maps.Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	harness.Must(t, err)
	return created
}

type reply struct {
	code   int
	header http.Header
	body   []byte
}

// send makes one request as an administrator, with no retries. Headers are "Name: value".
func send(t testing.TB, server *harness.APIServer, method, path, body string, headers ...string) reply {
	t.Helper()
	client, err := rest.HTTPClientFor(server.Config())
	harness.Must(t, err)
	request, err := http.NewRequestWithContext(t.Context(), method, server.URL+path, strings.NewReader(body))
	harness.Must(t, err)
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("User-Agent", "tester/1")
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Set(name, value)
	}
	response, err := client.Do(request)
	harness.Must(t, err)
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	harness.Must(t, err)
	return reply{code: response.StatusCode, header: response.Header, body: content}
}
