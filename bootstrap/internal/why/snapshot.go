// Package why follows owners, conditions and events from an object to the root cause of its trouble.
// It does no I/O: a Snapshot goes in, and an Answer comes out.
package why

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/utils/ptr"
)

// A Snapshot is what was read of a cluster. It need not hold all of it.
type Snapshot struct {
	Now time.Time
	// Unread holds the error for each resource, such as "nodes", that could not be listed. An object
	// of such a resource may exist although it is not here.
	Unread map[string]error

	Namespaces   List[*corev1.Namespace]
	Nodes        List[*corev1.Node]
	Pods         List[*corev1.Pod]
	Services     List[*corev1.Service]
	Slices       List[*discoveryv1.EndpointSlice]
	Claims       List[*corev1.PersistentVolumeClaim]
	Volumes      List[*corev1.PersistentVolume]
	Classes      List[*storagev1.StorageClass]
	Deployments  List[*appsv1.Deployment]
	ReplicaSets  List[*appsv1.ReplicaSet]
	StatefulSets List[*appsv1.StatefulSet]
	DaemonSets   List[*appsv1.DaemonSet]
	Jobs         List[*batchv1.Job]
	Leases       List[*coordinationv1.Lease]
	Events       List[*corev1.Event]
	Webhooks     []Webhook
	APIServices  List[*APIService]

	// Leftovers are the objects in namespaces that are being deleted.
	Leftovers []Leftover
	// Logs holds the last lines of containers that failed.
	Logs map[Container][]string
}

// A Container names one container of one pod.
type Container struct{ Namespace, Pod, Name string }

// A Webhook is one admission webhook.
type Webhook struct {
	Name          string
	Configuration string // as kubectl names it: validatingwebhookconfiguration/NAME
	FailsClosed   bool
	URL           string
	Service       *ServiceRef // nil if it has a URL
}

// A ServiceRef names the Service behind a webhook or an aggregated API.
type ServiceRef struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

// An APIService has the fields of that kind that matter here.
type APIService struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Service *ServiceRef `json:"service"`
	} `json:"spec"`
	Status struct {
		Conditions []metav1.Condition `json:"conditions"`
	} `json:"status"`
}

// A Leftover is any object, by its resource as kubectl takes it, such as "widgets.example.com".
type Leftover struct {
	Resource string
	metav1.ObjectMeta
}

// A List holds objects of one kind.
type List[T metav1.Object] []T

// Get returns the named object, or nil.
func (l List[T]) Get(namespace, name string) T {
	return first(l, func(o T) bool { return o.GetName() == name && o.GetNamespace() == namespace })
}

// Where returns the objects that match.
func (l List[T]) Where(match func(T) bool) (found List[T]) {
	for _, o := range l {
		if match(o) {
			found = append(found, o)
		}
	}
	return found
}

func (l List[T]) ownedBy(owner metav1.Object) List[T] {
	return l.Where(func(o T) bool { return metav1.IsControlledBy(o, owner) })
}

func (l List[T]) names() (names []string) {
	for _, o := range l {
		names = append(names, o.GetName())
	}
	return names
}

// first returns the first item that matches, or the zero value.
func first[T any](items []T, match func(T) bool) (found T) {
	if i := slices.IndexFunc(items, match); i >= 0 {
		found = items[i]
	}
	return found
}

// knows reports whether all of the resources were listed, so that what is absent does not exist.
func (s *Snapshot) knows(resources ...string) bool {
	return !slices.ContainsFunc(resources, func(r string) bool { return s.Unread[r] != nil })
}

// event returns an object's latest event that matches, or nil.
func (s *Snapshot) event(o metav1.Object, match func(*corev1.Event) bool) (latest *corev1.Event) {
	// The kubelet knows a static pod by another UID than its mirror has.
	staticUID := o.GetAnnotations()[corev1.MirrorPodAnnotationKey]
	for _, e := range s.Events {
		about := e.InvolvedObject.UID == o.GetUID() || staticUID != "" && string(e.InvolvedObject.UID) == staticUID
		if about && match(e) && (latest == nil || !lastSeen(e).Before(lastSeen(latest))) {
			latest = e
		}
	}
	return latest
}

func because(reasons ...string) func(*corev1.Event) bool {
	return func(e *corev1.Event) bool { return slices.Contains(reasons, e.Reason) }
}

func lastSeen(e *corev1.Event) time.Time {
	if e.Series != nil {
		return e.Series.LastObservedTime.Time
	}
	return cmp.Or(e.LastTimestamp.Time, e.EventTime.Time, e.CreationTimestamp.Time)
}

// quote words an event as evidence. Without one it is empty.
func (s *Snapshot) quote(e *corev1.Event) string {
	if e == nil {
		return ""
	}
	return fmt.Sprintf("event %s, %s: %s", e.Reason, s.Ago(lastSeen(e)), strings.TrimSpace(e.Message))
}

// Ago words a past time, as in "5m ago".
func (s *Snapshot) Ago(t time.Time) string {
	return duration.HumanDuration(max(s.Now.Sub(t), 0)) + " ago"
}

// Leader returns the host that holds a lease of kube-system. If none does, problem says what is known.
// Both are empty if the leases could not be read.
func (s *Snapshot) Leader(name string) (host, problem string) {
	lease := s.Leases.Get(metav1.NamespaceSystem, name)
	switch {
	case !s.knows("leases"):
		return "", ""
	case lease == nil || lease.Spec.RenewTime == nil:
		return "", fmt.Sprintf("nobody has ever held the lease kube-system/%s", name)
	}
	host, _, _ = strings.Cut(ptr.Deref(lease.Spec.HolderIdentity, ""), "_")
	renewed := lease.Spec.RenewTime.Time
	switch {
	case host == "":
		return "", fmt.Sprintf("the lease kube-system/%s was given up %s, and nobody has taken it", name, s.Ago(renewed))
	case s.Now.Sub(renewed) > time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 15))*time.Second:
		return "", fmt.Sprintf("the lease kube-system/%s has expired: %s last renewed it %s", name, host, s.Ago(renewed))
	}
	return host, ""
}
