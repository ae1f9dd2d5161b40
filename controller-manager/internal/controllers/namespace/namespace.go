// Package namespace empties the namespaces that are being deleted, and then lets them go.
//
// It reads live, types included, since it must miss nothing. Pods go before all else, so that none outlives
// the NetworkPolicy that guards it. An API that does not answer holds up only the last step, and the
// namespace's conditions name it.
package namespace

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// settle lets every apiserver learn of the deletion, and so stop admitting new objects, before the namespace is called empty.
const settle = 5 * time.Second

// Setup makes c the controller of namespaces.
func Setup(c *loop.Controller) { loop.For(c, plan) }

// survey is what a look into a namespace found, as phrases for its conditions.
type survey struct {
	undiscovered, unlisted, remaining []string
	finalizers                        map[string]int
	deletions                         []api.Write
}

func plan(p *loop.Plan, ns *corev1.Namespace) {
	if ns.DeletionTimestamp == nil || !slices.Contains(ns.Spec.Finalizers, corev1.FinalizerKubernetes) {
		return
	}
	// The name may by now belong to a new namespace, whose content must not be touched.
	if live, _ := p.Lookup(api.RefOf(ns)); live == nil || live.UID != ns.UID {
		return
	}
	s := look(p, ns.Name)
	if len(s.undiscovered)+len(s.unlisted)+len(s.remaining) == 0 {
		if len(ns.Finalizers)+len(ns.Spec.Finalizers) > 1 { // it will stay for someone else, and must not blame what has gone
			s.report(p, ns)
		}
		if p.Settled() && p.Due(ns.DeletionTimestamp.Add(settle)) {
			next := ns.DeepCopy()
			next.Spec.Finalizers = slices.DeleteFunc(next.Spec.Finalizers, func(f corev1.FinalizerName) bool { return f == corev1.FinalizerKubernetes })
			p.Update(ns, next, "finalize")
		}
		return
	}
	for _, write := range s.deletions {
		p.Add(write)
	}
	p.After(min(max(p.Now.Sub(ns.DeletionTimestamp.Time)/4, 500*time.Millisecond), 30*time.Second))

	if p.Refused != nil && p.Refused.Verb == api.Delete {
		s.unlisted = append(s.unlisted, fmt.Sprintf("%s: %v", p.Refused.Resource.GroupResource(), p.Refused.Err))
	}
	s.report(p, ns)
}

// report writes what was found into the namespace's conditions.
func (s *survey) report(p *loop.Plan, ns *corev1.Namespace) {
	next := ns.DeepCopy()
	var finalizers []string
	for _, name := range slices.Sorted(maps.Keys(s.finalizers)) {
		finalizers = append(finalizers, fmt.Sprintf("%s on %d", name, s.finalizers[name]))
	}
	set := func(kind corev1.NamespaceConditionType, fine, failed, lead string, causes []string) {
		want := corev1.NamespaceCondition{Type: kind, Status: corev1.ConditionFalse, Reason: fine, LastTransitionTime: p.Time()}
		if len(causes) > 0 {
			want.Status, want.Reason, want.Message = corev1.ConditionTrue, failed, lead+strings.Join(causes, "; ")
		}
		if c := workload.Find(next.Status.Conditions, func(c *corev1.NamespaceCondition) bool { return c.Type == kind }); c == nil {
			next.Status.Conditions = append(next.Status.Conditions, want)
		} else if c.Status != want.Status || c.Message != want.Message {
			*c = want
		}
	}
	set(corev1.NamespaceDeletionDiscoveryFailure, "ResourcesDiscovered", "DiscoveryFailed", "These APIs do not answer: ", s.undiscovered)
	set(corev1.NamespaceDeletionContentFailure, "ContentDeleted", "ContentDeletionFailed", "These types cannot be deleted: ", s.unlisted)
	set(corev1.NamespaceContentRemaining, "ContentRemoved", "SomeResourcesRemain", "Still there: ", s.remaining)
	set(corev1.NamespaceFinalizersRemaining, "ContentHasNoFinalizers", "SomeFinalizersRemain", "Waiting for finalizers: ", finalizers)
	p.Status(ns, next)
}

func look(p *loop.Plan, namespace string) *survey {
	s := &survey{finalizers: map[string]int{}}
	if s.lookAt(p, api.Served{Resource: api.ResourceFor[*corev1.Pod](), Verbs: []string{"deletecollection"}}, namespace); len(s.remaining)+len(s.unlisted) > 0 {
		return s
	}
	ctx, server := p.Live()
	catalog, err := server.Discover(ctx)
	if err != nil {
		s.undiscovered = append(s.undiscovered, err.Error())
	}
	for _, group := range slices.Sorted(maps.Keys(catalog.Failed)) {
		s.undiscovered = append(s.undiscovered, fmt.Sprintf("%s: %v", group, catalog.Failed[group]))
	}
	for _, served := range catalog.Resources {
		if served.Namespaced && slices.Contains(served.Verbs, "delete") && slices.Contains(served.Verbs, "list") {
			s.lookAt(p, served, namespace)
		}
	}
	return s
}

func (s *survey) lookAt(p *loop.Plan, served api.Served, namespace string) {
	ctx, server := p.Live()
	collection := api.Ref{Resource: served.Resource, Namespace: namespace}
	items, err := server.List(ctx, collection)
	if err != nil {
		s.unlisted = append(s.unlisted, fmt.Sprintf("%s: %v", served.GroupResource(), err))
	}
	if len(items) == 0 {
		return
	}
	s.remaining = append(s.remaining, fmt.Sprintf("%d %s", len(items), served.GroupResource()))
	options := metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)}
	var deletions []api.Write
	for i, item := range items {
		for _, finalizer := range item.Finalizers {
			s.finalizers[finalizer]++
		}
		if item.DeletionTimestamp == nil {
			deletions = append(deletions, api.Write{Verb: api.Delete, Ref: served.Ref(&item), Seen: &items[i], Options: options})
			deletions[len(deletions)-1].Options.Preconditions = metav1.NewUIDPreconditions(string(item.UID))
		}
	}
	if len(deletions) > 1 && slices.Contains(served.Verbs, "deletecollection") {
		deletions = []api.Write{{Verb: api.Delete, Ref: collection, Options: options}}
	}
	s.deletions = append(s.deletions, deletions...)
}
