package workload

import (
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
)

// Children are the objects of type T that owners of one type control or could adopt.
type Children[T api.Object] struct {
	cache.Of[T]
	orphans cache.Index[T]
}

// ChildrenOf wakes an owner when one of its children changes, or an orphan appears that it selects.
func ChildrenOf[Owner, T api.Object](c *loop.Controller, selectorOf func(Owner) *metav1.LabelSelector) Children[T] {
	owners, children := loop.Read[Owner](c), loop.Owned[Owner, T](c)
	orphan := func(obj api.Object) bool { return obj != nil && metav1.GetControllerOfNoCopy(obj) == nil }
	children.Store.OnChange(func(before, after api.Object) {
		if !orphan(after) || orphan(before) && labels.Equals(before.GetLabels(), after.GetLabels()) {
			return
		}
		loop.EnqueueAll(c, owners.Filter(after.GetNamespace(), func(owner Owner) bool { return Selects(selectorOf(owner), after) }))
	})
	return Children[T]{children, children.Index("orphans", func(obj T) []string {
		if orphan(obj) {
			return []string{obj.GetNamespace()}
		}
		return nil
	})}
}

// Selects reports whether a selector matches an object. A nil or invalid selector matches nothing.
func Selects(selector *metav1.LabelSelector, obj metav1.Object) bool {
	if selector == nil {
		return false
	}
	have := obj.GetLabels()
	for key, want := range selector.MatchLabels {
		if value, ok := have[key]; !ok || value != want {
			return false
		}
	}
	if len(selector.MatchExpressions) == 0 {
		return true
	}
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	return err == nil && parsed.Matches(labels.Set(have))
}

// Claim returns an owner's children. If some must first be adopted or released it plans that, and settled
// is false: the caller plans nothing else this time. Member narrows the selector, if it is not nil.
// The finalizers are put on a child that is adopted, and taken off one that is released.
func (c Children[T]) Claim(p *loop.Plan, owner api.Object, selector *metav1.LabelSelector, member func(T) bool, finalizers ...string) (children []T, settled bool) {
	if selector == nil || len(selector.MatchLabels)+len(selector.MatchExpressions) == 0 {
		p.Fail(fmt.Errorf("%s has an empty selector, which would claim everything in its namespace", api.RefOf(owner)))
		return nil, false
	}
	belongs := func(child T) bool { return Selects(selector, child) && (member == nil || member(child)) }
	settled = true
	for _, child := range c.ControlledBy(owner) {
		if belongs(child) {
			children = append(children, child)
		} else if owner.GetDeletionTimestamp() == nil {
			next := child.DeepCopyObject().(api.Object)
			next.SetOwnerReferences(without(next.GetOwnerReferences(), owner))
			next.SetFinalizers(slices.DeleteFunc(next.GetFinalizers(), func(f string) bool { return slices.Contains(finalizers, f) }))
			p.Patch(child, next)
			settled = false
		}
	}
	orphans := Where(c.orphans.Get(owner.GetNamespace()), func(child T) bool { return child.GetDeletionTimestamp() == nil && belongs(child) })
	if len(orphans) == 0 || owner.GetDeletionTimestamp() != nil {
		return children, settled
	}
	// These may be orphans because the owner was just deleted. Adopting them back would have them collected.
	if live, _ := p.Lookup(api.RefOf(owner)); live != nil && live.UID == owner.GetUID() && live.DeletionTimestamp == nil {
		for _, child := range orphans {
			next := child.DeepCopyObject().(api.Object)
			for _, finalizer := range finalizers {
				next = loop.WithFinalizer(next, finalizer, true)
			}
			next.SetOwnerReferences(append(without(next.GetOwnerReferences(), owner), api.ControlledBy(owner)...))
			p.Patch(child, next)
		}
	}
	return nil, false
}

func without(references []metav1.OwnerReference, owner api.Object) []metav1.OwnerReference {
	return slices.DeleteFunc(references, func(r metav1.OwnerReference) bool { return r.UID == owner.GetUID() })
}

// ReplicaFailure is the condition of an owner that cannot create or delete its pods.
const ReplicaFailure = "ReplicaFailure"

// WithFailure returns conditions that have ReplicaFailure exactly if the last plan could not create or
// delete something. One that is there is kept as it is: each attempt names another pod, and a message that
// changed with it would cause a write, and so an attempt ahead of the back-off.
func WithFailure[C any](p *loop.Plan, conditions []C, isFailure func(C) bool, failure func(reason, message string) C) []C {
	failed := p.Refused != nil && (p.Refused.Verb == api.Create || p.Refused.Verb == api.Delete)
	switch {
	case failed == slices.ContainsFunc(conditions, isFailure):
		return conditions
	case failed:
		return append(slices.Clone(conditions), failure("Failed"+string(p.Refused.Verb), p.Refused.Err.Error()))
	}
	return slices.DeleteFunc(slices.Clone(conditions), isFailure)
}

// ConfigDigests is the annotation in which a workload remembers the configuration that its pods started with.
const ConfigDigests = "kermo.dev/config-digests"
