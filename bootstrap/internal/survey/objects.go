// Package survey reads the snapshots that why and doctor judge. It changes nothing, puts a deadline on
// everything, and records what it could not read instead of failing.
package survey

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"

	"kermo.dev/bootstrap/internal/why"
	"kermo.dev/staging/kube"
)

const (
	callTimeout = 8 * time.Second
	listTimeout = time.Minute
	parallel    = 16
	logLines    = 3
	maxLogs     = 10
)

// A reader fills a snapshot with calls that run side by side.
type reader struct {
	ctx   context.Context
	conn  *kube.Conn
	calls errgroup.Group

	mu sync.Mutex
	*why.Snapshot
}

func newReader(ctx context.Context, conn *kube.Conn, s *why.Snapshot) *reader {
	s.Unread, s.Logs = map[string]error{}, map[why.Container][]string{}
	r := &reader{ctx: ctx, conn: conn, Snapshot: s}
	r.calls.SetLimit(parallel)
	return r
}

func (r *reader) start(limit time.Duration, call func(context.Context)) {
	r.calls.Go(func() error {
		ctx, cancel := context.WithTimeout(r.ctx, limit)
		defer cancel()
		call(ctx)
		return nil
	})
}

func (r *reader) wait() { _ = r.calls.Wait() } // no call returns an error

// each hands the objects of a resource to visit, which holds the reader's lock.
func each[T any](r *reader, resource string, client kube.Client[T], visit func(*T)) {
	r.start(listTimeout, func(ctx context.Context) {
		_, err := client.Each(ctx, metav1.ListOptions{}, func(o *T) {
			r.mu.Lock()
			defer r.mu.Unlock()
			visit(o)
		})
		if err != nil {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.Unread[resource] = err
		}
	})
}

type object[T any] interface {
	*T
	metav1.Object
}

func list[T any, P object[T]](r *reader, resource, namespace string, into *why.List[P]) {
	each(r, resource, kube.For[T](r.conn).In(namespace), func(o *T) { *into = append(*into, o) })
}

// clock sets the snapshot's time by the apiserver's clock, which wrote the times that it is compared with.
func (r *reader) clock() error {
	ctx, cancel := context.WithTimeout(r.ctx, callTimeout)
	defer cancel()
	r.Now = time.Now()
	answer, err := r.conn.Do(ctx, kube.Request{Method: http.MethodGet, Path: "/version", Accept: "application/json"})
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	if now, err := http.ParseTime(answer.Header.Get("Date")); err == nil {
		r.Now = now
	}
	return nil
}

func (r *reader) extensions() {
	add := func(configuration, name string, policy *admissionv1.FailurePolicyType, client admissionv1.WebhookClientConfig) {
		hook := why.Webhook{Name: name, Configuration: configuration, FailsClosed: ptr.Deref(policy, admissionv1.Fail) == admissionv1.Fail, URL: ptr.Deref(client.URL, "")}
		if client.Service != nil {
			hook.Service = &why.ServiceRef{Namespace: client.Service.Namespace, Name: client.Service.Name}
		}
		r.Webhooks = append(r.Webhooks, hook)
	}
	each(r, "mutatingwebhookconfigurations", kube.For[admissionv1.MutatingWebhookConfiguration](r.conn), func(c *admissionv1.MutatingWebhookConfiguration) {
		for _, hook := range c.Webhooks {
			add("mutatingwebhookconfiguration/"+c.Name, hook.Name, hook.FailurePolicy, hook.ClientConfig)
		}
	})
	each(r, "validatingwebhookconfigurations", kube.For[admissionv1.ValidatingWebhookConfiguration](r.conn), func(c *admissionv1.ValidatingWebhookConfiguration) {
		for _, hook := range c.Webhooks {
			add("validatingwebhookconfiguration/"+c.Name, hook.Name, hook.FailurePolicy, hook.ClientConfig)
		}
	})
	// As plain JSON: the typed client would take the ObjectMeta's protobuf methods for the whole object's.
	r.start(listTimeout, func(ctx context.Context) {
		var list struct{ Items why.List[*why.APIService] }
		err := r.document(ctx, "/apis/apiregistration.k8s.io/v1/apiservices", &list)
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.APIServices = list.Items; err != nil {
			r.Unread["apiservices"] = err
		}
	})
}

// crashLogs reads the end of the logs of the first few containers that have crashed.
func (r *reader) crashLogs(pods why.List[*corev1.Pod]) {
	seen := map[string]bool{}
	for _, pod := range pods {
		for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
			// The pods of one workload tend to crash alike, and only the first is shown.
			kind := pod.Namespace + "/" + cmp.Or(pod.GenerateName, pod.Name) + "/" + status.Name
			end, previous := why.Crash(status, r.Now)
			if end == nil || seen[kind] || len(seen) == maxLogs {
				continue
			}
			seen[kind] = true
			key := why.Container{Namespace: pod.Namespace, Pod: pod.Name, Name: status.Name}
			r.start(callTimeout, func(ctx context.Context) {
				lines := r.log(ctx, key, previous)
				r.mu.Lock()
				defer r.mu.Unlock()
				r.Logs[key] = lines
			})
		}
	}
}

// log returns nothing if it cannot be read: it only adds to other evidence.
func (r *reader) log(ctx context.Context, c why.Container, previous bool) []string {
	path := fmt.Sprintf("/api/v1/namespaces/%s/pods/%s/log?container=%s&previous=%t&tailLines=%d&limitBytes=8192", c.Namespace, c.Pod, url.QueryEscape(c.Name), previous, logLines)
	text, _ := r.conn.GetRaw(ctx, path)
	return lastLines(string(text))
}

func lastLines(text string) []string {
	lines := strings.FieldsFunc(text, func(r rune) bool { return r == '\n' })
	return lines[max(len(lines)-logLines, 0):]
}

// leftovers lists every object in some namespaces. An API that does not answer is passed over: the
// namespace's conditions tell of it.
func (r *reader) leftovers(namespaces []string) {
	if len(namespaces) == 0 {
		return
	}
	var groups metav1.APIGroupList
	if err := r.document(r.ctx, "/apis", &groups); err != nil {
		r.Unread["API groups"] = err
	}
	paths := []string{"/api/v1"}
	for _, group := range groups.Groups {
		paths = append(paths, "/apis/"+group.PreferredVersion.GroupVersion)
	}
	lists := make([]metav1.APIResourceList, len(paths))
	for i, path := range paths {
		r.start(callTimeout, func(ctx context.Context) { _ = r.document(ctx, path, &lists[i]) })
	}
	r.wait()
	for _, served := range lists {
		gv, _ := schema.ParseGroupVersion(served.GroupVersion) // only a list without resources lacks it
		for _, resource := range served.APIResources {
			if !resource.Namespaced || resource.Name == "events" || !slices.Contains(resource.Verbs, "list") || !slices.Contains(resource.Verbs, "delete") {
				continue
			}
			name := gv.WithResource(resource.Name).GroupResource().String()
			for _, namespace := range namespaces {
				each(r, name, kube.At[metav1.PartialObjectMetadata](r.conn, gv.WithResource(resource.Name)).In(namespace), func(o *metav1.PartialObjectMetadata) {
					r.Leftovers = append(r.Leftovers, why.Leftover{Resource: name, ObjectMeta: o.ObjectMeta})
				})
			}
		}
	}
	r.wait()
	slices.SortStableFunc(r.Leftovers, func(a, b why.Leftover) int { return strings.Compare(a.Resource, b.Resource) })
}

func (r *reader) document(ctx context.Context, path string, into any) error {
	data, err := r.conn.GetRaw(ctx, path)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, into)
}

func readAll(body io.Reader) ([]byte, error) { return io.ReadAll(io.LimitReader(body, 64<<20)) }
