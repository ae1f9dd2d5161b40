// Package garbagecollector deletes objects of any type whose owners are all gone, and carries out the
// orphan and foreground modes of deletion.
//
// A cache may prove that an owner exists, but never that it does not: that takes a watched deletion or a
// live read. Every deletion is conditional on the version whose owners were checked. A type that cannot be
// listed holds up only the objects that depend on an answer about it.
package garbagecollector

import (
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/lru"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
)

type collector struct {
	*loop.Controller
	// gone holds owners that are known not to exist, which saves a live read for each of their dependents.
	gone    *lru.Cache
	started time.Time
}

// goneKey is all that an owner was looked up by, with the dependent's namespace. A reference that has a
// live owner's UID and is wrong in any other part must say nothing about that owner.
type goneKey struct {
	uid             types.UID
	kind            schema.GroupKind
	namespace, name string
}

// Setup makes c the garbage collector.
func Setup(c *loop.Controller) {
	g := &collector{Controller: c, gone: lru.New(10000), started: c.Now()}
	c.Caches().Follow(func(store *cache.Store) {
		store.OnChange(func(before, after api.Object) { g.observe(store.Resource, before, after) })
	})
	c.Plan = g.plan
}

func awaits(obj metav1.Object, finalizer string) bool {
	return obj.GetDeletionTimestamp() != nil && slices.Contains(obj.GetFinalizers(), finalizer)
}

func finalizing(obj api.Object) bool {
	return obj != nil && (awaits(obj, metav1.FinalizerDeleteDependents) || awaits(obj, metav1.FinalizerOrphanDependents))
}

func sameOwner(a, b metav1.OwnerReference) bool {
	return a.UID == b.UID && a.Name == b.Name && a.Kind == b.Kind && a.APIVersion == b.APIVersion && ptr.Equal(a.BlockOwnerDeletion, b.BlockOwnerDeletion)
}

func (g *collector) observe(resource *api.Resource, before, after api.Object) {
	ownersChanged := before == nil || after == nil || !slices.EqualFunc(before.GetOwnerReferences(), after.GetOwnerReferences(), sameOwner)
	if finalizing(after) || after != nil && ownersChanged && len(after.GetOwnerReferences()) > 0 {
		g.Enqueue(resource.Ref(after))
	}
	for _, obj := range []api.Object{before, after} {
		if obj == nil || !ownersChanged {
			continue
		}
		for _, owner := range obj.GetOwnerReferences() {
			if ref, known := g.locate(&owner, obj); known && finalizing(g.cached(ref)) {
				g.Enqueue(ref)
			}
		}
	}
	if after == nil {
		for _, d := range g.dependents(before) {
			g.gone.Add(goneKey{before.GetUID(), resource.GroupKind(), d.ref.Namespace, before.GetName()}, nil)
			g.Enqueue(d.ref)
		}
	} else if awaits(after, metav1.FinalizerDeleteDependents) {
		for _, d := range g.dependents(after) {
			g.Enqueue(d.ref)
		}
	}
}

type dependent struct {
	api.Object
	ref api.Ref
}

func (g *collector) dependents(owner api.Object) (found []dependent) {
	for _, store := range g.Caches().Stores() {
		for _, obj := range store.Dependents(owner.GetUID()) {
			if owner.GetNamespace() == "" || owner.GetNamespace() == obj.GetNamespace() {
				found = append(found, dependent{obj, store.Resource.Ref(obj)})
			}
		}
	}
	return found
}

// locate says where the owner of an object would be, if its kind is known.
func (g *collector) locate(owner *metav1.OwnerReference, of api.Object) (ref api.Ref, known bool) {
	ref = api.Ref{Resource: g.Caches().Resolve(api.OwnerKind(owner)), Name: owner.Name}
	if ref.Resource != nil && ref.Resource.Namespaced {
		ref.Namespace = of.GetNamespace()
	}
	return ref, ref.Resource != nil
}

func (g *collector) cached(ref api.Ref) api.Object {
	if store := g.Caches().Store(ref.Resource.GroupResource()); store != nil {
		return store.Get(ref.Namespace, ref.Name)
	}
	return nil
}

func (g *collector) plan(p *loop.Plan, key api.Ref) {
	switch obj := g.cached(key); {
	case obj == nil:
	case !g.Caches().Discovered():
		p.After(time.Second)
	case awaits(obj, metav1.FinalizerOrphanDependents):
		g.orphan(p, key, obj)
	case awaits(obj, metav1.FinalizerDeleteDependents):
		g.awaitDependents(p, key, obj)
	case obj.GetDeletionTimestamp() == nil:
		g.collect(p, key, obj)
	}
}

type standing int

const (
	present standing = iota
	waiting          // being deleted in the foreground
	absent
	unknown
)

func (g *collector) standingOf(p *loop.Plan, owner *metav1.OwnerReference, of api.Object) standing {
	gone := goneKey{owner.UID, api.OwnerKind(owner), of.GetNamespace(), owner.Name}
	if _, ok := g.gone.Get(gone); ok {
		return absent
	}
	ref, known := g.locate(owner, of)
	if !known {
		p.Fail(fmt.Errorf("cannot tell whether the owner %s exists: %s of %s is not served", owner.Name, owner.Kind, owner.APIVersion))
		return unknown
	}
	if ref.Resource.Namespaced && ref.Namespace == "" {
		p.Warn("OwnerRefInvalidNamespace", "The owner %s %s lives in a namespace and this object does not, so it is never collected", owner.Kind, owner.Name)
		return unknown
	}
	obj := g.cached(ref)
	if obj == nil || obj.GetUID() != owner.UID {
		live, ok := p.Lookup(ref)
		if !ok {
			return unknown
		}
		if live == nil || live.UID != owner.UID {
			g.gone.Add(gone, nil)
			return absent
		}
		obj = live
		p.After(time.Minute) // no watch may ever tell of its deletion
	}
	if awaits(obj, metav1.FinalizerDeleteDependents) {
		return waiting
	}
	return present
}

// collect deletes an object that has no owner left, and otherwise drops its references to those that went.
func (g *collector) collect(p *loop.Plan, key api.Ref, obj api.Object) {
	var kept []metav1.OwnerReference
	awaited := false
	for _, owner := range obj.GetOwnerReferences() {
		switch g.standingOf(p, &owner, obj) {
		case present:
			kept = append(kept, owner)
		case waiting:
			awaited = true
		case unknown:
			return
		}
	}
	if len(kept) == len(obj.GetOwnerReferences()) {
		return
	}
	if len(kept) > 0 {
		setOwners(p, key, obj, kept)
		return
	}
	policy := metav1.DeletePropagationBackground
	if awaited && len(g.dependents(obj)) > 0 {
		policy = metav1.DeletePropagationForeground
	} else if slices.Contains(obj.GetFinalizers(), metav1.FinalizerOrphanDependents) {
		policy = metav1.DeletePropagationOrphan
	} else if slices.Contains(obj.GetFinalizers(), metav1.FinalizerDeleteDependents) {
		policy = metav1.DeletePropagationForeground
	}
	p.DeleteAt(key, obj, loop.Unchanged, loop.Propagate(policy))
}

func setOwners(p *loop.Plan, ref api.Ref, obj api.Object, owners []metav1.OwnerReference) {
	next := obj.DeepCopyObject().(api.Object)
	next.SetOwnerReferences(owners)
	p.PatchAt(ref, obj, next)
}
