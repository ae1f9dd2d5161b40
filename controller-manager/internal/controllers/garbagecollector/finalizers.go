package garbagecollector

import (
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
)

// warmUp is how long after the start a foreground deletion waits for types that have not been listed yet.
const warmUp = 30 * time.Second

// orphan frees an owner's dependents, and then lets the owner go.
func (g *collector) orphan(p *loop.Plan, key api.Ref, owner api.Object) {
	isOwner := func(r metav1.OwnerReference) bool { return r.UID == owner.GetUID() }
	if dependents := g.dependents(owner); len(dependents) > 0 {
		for _, d := range dependents {
			setOwners(p, d.ref, d.Object, slices.DeleteFunc(slices.Clone(d.GetOwnerReferences()), isOwner))
		}
		return
	}
	// A dependent that the caches miss now would be collected later, against the user's word. So look live.
	if groups := g.Caches().Undiscovered(); len(groups) > 0 {
		p.Fail(fmt.Errorf("cannot orphan the dependents while these APIs have never answered: %s", strings.Join(groups, ", ")))
		return
	}
	ctx, server := p.Live()
	for _, store := range g.Caches().Stores() {
		if key.Namespace != "" && !store.Resource.Namespaced || g.Caches().Resolve(store.Resource.GroupKind()) == nil {
			continue
		}
		items, err := server.List(ctx, api.Ref{Resource: store.Resource, Namespace: key.Namespace})
		if err != nil {
			p.Fail(fmt.Errorf("cannot orphan the dependents while %s cannot be listed: %w", store.Resource.GroupResource(), err))
			return
		}
		if slices.ContainsFunc(items, func(item metav1.PartialObjectMetadata) bool {
			return slices.ContainsFunc(item.OwnerReferences, isOwner)
		}) {
			p.After(time.Second)
			return
		}
	}
	p.PatchAt(key, owner, loop.WithFinalizer(owner, metav1.FinalizerOrphanDependents, false))
}

// awaitDependents lets an owner go once no dependent blocks it. The dependents are deleted under their own keys.
func (g *collector) awaitDependents(p *loop.Plan, key api.Ref, owner api.Object) {
	unlisted := slices.ContainsFunc(g.Caches().Stores(), func(store *cache.Store) bool { return !store.IsSynced() })
	if unlisted && p.Now.Before(g.started.Add(warmUp)) {
		p.After(time.Second)
		return
	}
	for _, d := range g.blockers(owner) {
		if !g.waitsFor(d.Object, owner.GetUID(), map[types.UID]bool{}) {
			return
		}
	}
	p.PatchAt(key, owner, loop.WithFinalizer(owner, metav1.FinalizerDeleteDependents, false))
}

func (g *collector) blockers(owner api.Object) []dependent {
	return slices.DeleteFunc(g.dependents(owner), func(d dependent) bool {
		return !slices.ContainsFunc(d.GetOwnerReferences(), func(r metav1.OwnerReference) bool {
			return r.UID == owner.GetUID() && r.BlockOwnerDeletion != nil && *r.BlockOwnerDeletion
		})
	})
}

// waitsFor reports whether the foreground deletion of obj waits, in the end, for target: a cycle of
// owners, in which someone has to go first.
func (g *collector) waitsFor(obj api.Object, target types.UID, visited map[types.UID]bool) bool {
	if obj.GetUID() == target {
		return true
	}
	if visited[obj.GetUID()] || !awaits(obj, metav1.FinalizerDeleteDependents) {
		return false
	}
	visited[obj.GetUID()] = true
	return slices.ContainsFunc(g.blockers(obj), func(d dependent) bool { return g.waitsFor(d.Object, target, visited) })
}
