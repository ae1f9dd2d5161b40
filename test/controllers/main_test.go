// Package controllers_test checks the controller-manager from outside, on a real etcd and apiserver, with a
// simulated node in place of the scheduler and the kubelet. With KERMO_PEER=controller-manager the same
// scenarios run against upstream's.
package controllers_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/jsonpath"
	"sigs.k8s.io/yaml"

	"kermo.dev/test/internal/harness"
)

func TestMain(m *testing.M) {
	// Scenarios spend their time waiting, so many more can run at once than there are processors.
	if err := flag.Set("test.parallel", "64"); err != nil {
		panic(err)
	}
	harness.Main(m)
}

// managerFlags shorten the timings that scenarios wait for, and lift upstream's rate limit. The long grace
// period keeps a busy machine from losing nodes, and without an election it cannot lose the lease.
var managerFlags = []string{
	"--leader-elect=false",
	"--node-monitor-period=500ms", "--node-monitor-grace-period=1h", "--node-eviction-rate=5", "--kube-api-qps=1000", "--kube-api-burst=1000",
	"--max-endpoints-per-slice=4", "--cluster-cidr=10.244.0.0/16,fd00:10:244::/56", "--horizontal-pod-autoscaler-sync-period=1s",
}

// A cluster is a control plane with two simulated nodes, in the zones a and b.
type cluster struct {
	*harness.Cluster
	manager   *harness.Daemon
	client    *kubernetes.Clientset
	dynamic   *dynamic.DynamicClient
	resources map[string]metav1.APIResource // by plural and by kind
	nodes     *nodes
}

func startCluster(t testing.TB, impl harness.Impl, flags ...string) *cluster {
	c := &cluster{Cluster: harness.Start(t), resources: map[string]metav1.APIResource{}}
	c.client, c.dynamic = c.Client(t), c.Dynamic(t)
	c.manager = c.StartControllerManager(t, impl, slices.Concat(managerFlags, flags)...)
	harness.Within(t, 3*harness.Patience, "the controllers have started", func() error { // several of upstream's may start at once
		_, err := c.client.CoreV1().ServiceAccounts(metav1.NamespaceDefault).Get(context.Background(), "default", metav1.GetOptions{})
		return err
	})
	lists, err := c.client.Discovery().ServerPreferredResources()
	harness.Must(t, err)
	for _, list := range slices.Backward(lists) { // so that the core group's Events win
		version, err := schema.ParseGroupVersion(list.GroupVersion)
		harness.Must(t, err)
		for _, r := range list.APIResources {
			r.Group, r.Version = version.Group, version.Version
			c.resources[r.Name], c.resources[r.Kind] = r, r
		}
	}
	c.nodes = startNodes(t, c.client)
	c.nodes.add(t, "node-a", "", "a")
	c.nodes.add(t, "node-b", "", "b")
	return c
}

var shared = harness.Shared(func(t testing.TB) *cluster { return startCluster(t, harness.Default) })

// A scenario is a namespace of its own in a cluster. It names objects as "pods/web-0", and lists as "pods"
// or "pods?app=web". In all its texts $NS stands for the namespace.
type scenario struct {
	*cluster
	t  *testing.T
	ns string
}

// start begins a scenario on the shared cluster, side by side with the others.
func start(t *testing.T) *scenario {
	t.Parallel()
	return shared(t).scenario(t)
}

func (c *cluster) scenario(t *testing.T) *scenario {
	name := strings.ToLower(strings.TrimPrefix(path.Base(t.Name()), "Test"))
	s := &scenario{c, t, name[:min(len(name), 50)]}
	s.create(`{apiVersion: v1, kind: Namespace, metadata: {name: $NS}}`)
	s.want("serviceaccounts", ".metadata.name", "default")
	return s
}

// in returns the scenario's view of another namespace.
func (s *scenario) in(namespace string) *scenario { return &scenario{s.cluster, s.t, namespace} }

func (s *scenario) expand(text string) string { return strings.ReplaceAll(text, "$NS", s.ns) }

func (s *scenario) locate(what string) (client dynamic.ResourceInterface, name string, options metav1.ListOptions) {
	s.t.Helper()
	what, options.LabelSelector, _ = strings.Cut(s.expand(what), "?")
	plural, name, _ := strings.Cut(what, "/")
	r, ok := s.resources[plural]
	if !ok {
		s.t.Fatalf("the apiserver does not serve %s", plural)
	}
	all := s.dynamic.Resource(schema.GroupVersionResource{Group: r.Group, Version: r.Version, Resource: r.Name})
	if r.Namespaced {
		return all.Namespace(s.ns), name, options
	}
	return all, name, options
}

// create makes objects from YAML.
func (s *scenario) create(documents ...string) {
	s.t.Helper()
	for _, document := range documents {
		var obj unstructured.Unstructured
		harness.Must(s.t, yaml.Unmarshal([]byte(s.expand(document)), &obj))
		client, _, _ := s.locate(obj.GetKind())
		_, err := client.Create(s.t.Context(), &obj, metav1.CreateOptions{FieldValidation: "Strict"})
		harness.Must(s.t, err)
	}
}

// patch merges YAML into an object.
func (s *scenario) patch(what, patch string, subresource ...string) {
	s.t.Helper()
	client, name, _ := s.locate(what)
	body, err := yaml.YAMLToJSON([]byte(s.expand(patch)))
	harness.Must(s.t, err)
	_, err = client.Patch(s.t.Context(), name, types.MergePatchType, body, metav1.PatchOptions{}, subresource...)
	harness.Must(s.t, err)
}

func (s *scenario) delete(what string, policy ...metav1.DeletionPropagation) {
	s.t.Helper()
	client, name, _ := s.locate(what)
	policy = append(policy, metav1.DeletePropagationBackground)
	harness.Must(s.t, client.Delete(s.t.Context(), name, metav1.DeleteOptions{PropagationPolicy: &policy[0]}))
}

// read returns the words that the JSON paths give for an object, or for each object of a list in sorted
// order. An object that does not exist gives none.
func (s *scenario) read(what, paths string) (string, error) {
	client, name, options := s.locate(what)
	if name != "" {
		options.FieldSelector = "metadata.name=" + name
	}
	list, err := client.List(s.t.Context(), options)
	if err != nil && !apierrors.IsNotFound(err) {
		return "", err
	}
	template := jsonpath.New("").AllowMissingKeys(true)
	harness.Must(s.t, template.Parse("{"+strings.Join(strings.Fields(s.expand(paths)), "} {")+"}"))
	var rows []string
	for _, item := range list.Items {
		var row bytes.Buffer
		if err := template.Execute(&row, item.Object); err != nil {
			return "", err
		}
		rows = append(rows, row.String())
	}
	slices.Sort(rows)
	return strings.Join(strings.Fields(strings.Join(rows, " ")), " "), nil
}

func (s *scenario) get(what, paths string) string {
	s.t.Helper()
	got, err := s.read(what, paths)
	harness.Must(s.t, err)
	return got
}

func (s *scenario) until(what, paths, goal string, met func(string) bool) {
	s.t.Helper()
	harness.Eventually(s.t, fmt.Sprintf("%s %s %s", what, paths, goal), func() error {
		got, err := s.read(what, paths)
		if err == nil && !met(got) {
			time.Sleep(100 * time.Millisecond) // dozens of scenarios poll at once
			return fmt.Errorf("got %q", got)
		}
		return err
	})
}

// want waits until read gives the wanted words.
func (s *scenario) want(what, paths, want string) {
	s.t.Helper()
	s.until(what, paths, fmt.Sprintf("is %q", want), func(got string) bool { return got == s.expand(want) })
}

// wantAmong waits until read gives the wanted text among others.
func (s *scenario) wantAmong(what, paths, want string) {
	s.t.Helper()
	s.until(what, paths, fmt.Sprintf("has %q", want), func(got string) bool { return strings.Contains(got, s.expand(want)) })
}

func (s *scenario) wantGone(what string) {
	s.t.Helper()
	s.want(what, ".metadata.name", "")
}

// is checks at once that read gives the wanted words.
func (s *scenario) is(what, paths, want string) {
	s.t.Helper()
	if got := s.get(what, paths); got != s.expand(want) {
		s.t.Fatalf("%s %s is %q, want %q", what, paths, got, want)
	}
}

func (s *scenario) kubectl(args ...string) string {
	s.t.Helper()
	return s.Kubectl(s.t, append(args, "--namespace="+s.ns)...)
}

// serve runs a webhook with a certificate from the cluster's CA, and returns its URL.
func (s *scenario) serve(handle http.HandlerFunc) string {
	server := httptest.NewUnstartedServer(handle)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{s.CA.Server(s.t, "127.0.0.1").TLS(s.t)}}
	server.StartTLS()
	s.t.Cleanup(server.Close)
	return server.URL
}

// Paths that many scenarios use.
const (
	names  = ".metadata.name"
	uids   = ".metadata.uid"
	images = ".spec.containers[0].image"
)

func condition(kind, field string) string {
	return fmt.Sprintf(".status.conditions[?(@.type==%q)].%s", kind, field)
}

// workload returns an apps/v1 object whose pods have the label app=NAME. Spec and podSpec hold further fields.
func workload(kind, name, image, spec, podSpec string) string {
	return fmt.Sprintf(`{apiVersion: apps/v1, kind: %[1]s, metadata: {name: %[2]s}, spec: {selector: {matchLabels: {app: %[2]s}},
		template: {metadata: {labels: {app: %[2]s}}, spec: {containers: [{name: c, image: %[3]s}], %[5]s}}, %[4]s}}`, kind, name, image, spec, podSpec)
}

func pod(name, metadata, image, spec string) string {
	return fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: %s, %s}, spec: {containers: [{name: c, image: %s}], %s}}`, name, metadata, image, spec)
}

func (s *scenario) setImage(what, image string) {
	s.t.Helper()
	s.patch(what, `{spec: {template: {spec: {containers: [{name: c, image: `+image+`}]}}}}`)
}
