package loop

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
)

// Plan collects the writes that a controller wants for one key.
//
// Writes come in stages. Those of one stage are independent and may run at once; a stage starts only
// when all before it have succeeded. Every write to an existing object is conditional on its UID, and
// all but a plain Delete on its resourceVersion too, so a plan made from a stale view misses.
type Plan struct {
	// Now is the time at which the plan is made.
	Now time.Time
	// Refused is the write that the apiserver last refused for this key, or nil if the last plan went through.
	Refused *Refusal

	key     api.Ref
	ctx     context.Context
	server  api.Server
	stages  []stage
	recheck time.Duration
	err     error
	asked   bool // it has turned to the apiserver
}

// Refusal is a write that failed, and why.
type Refusal struct {
	api.Write
	Err error
	// shownBefore is set for a Create whose name the cache already showed as taken.
	shownBefore bool
	// drawn is set for a Create whose name the shell made up.
	drawn bool
}

type stage struct {
	writes []api.Write
	events []event
}

type event struct {
	about                 api.Ref
	kind, reason, message string
}

func (p *Plan) stage() *stage {
	if len(p.stages) == 0 {
		p.Then()
	}
	return &p.stages[len(p.stages)-1]
}

// Then starts a new stage.
func (p *Plan) Then() { p.stages = append(p.stages, stage{}) }

// Add appends any write.
func (p *Plan) Add(write api.Write) { p.stage().writes = append(p.stage().writes, write) }

// Create makes an object. The shell draws the name of one that has only a generateName.
func (p *Plan) Create(obj api.Object) {
	p.Add(api.Write{Verb: api.Create, Ref: api.RefOf(obj), Object: obj})
}

// Update replaces seen by next, or the named subresource of it, if they differ.
func (p *Plan) Update(seen, next api.Object, subresource ...string) {
	switch {
	case cache.Trimmed(seen):
		p.Fail(fmt.Errorf("%s is cached in part, so it must be patched, not updated", api.RefOf(seen)))
	case !api.Equal(seen, next):
		p.Add(api.Write{Verb: api.Update, Ref: api.RefOf(seen), Subresource: first(subresource), Seen: seen, Object: next})
	}
}

// Patch sends the difference between seen and next, if there is one.
func (p *Plan) Patch(seen, next api.Object, subresource ...string) {
	p.PatchAt(api.RefOf(seen), seen, next, subresource...)
}

// PatchAt is Patch for an object of any resource.
func (p *Plan) PatchAt(ref api.Ref, seen, next api.Object, subresource ...string) {
	if api.Equal(seen, next) {
		return
	}
	// What is missing on the old side shows up in the patch, where these two are preconditions.
	base := seen.DeepCopyObject().(api.Object)
	base.SetUID("")
	base.SetResourceVersion("")
	before, beforeErr := json.Marshal(base)
	after, afterErr := json.Marshal(next)
	patch, err := jsonpatch.CreateMergePatch(before, after)
	if err = errors.Join(beforeErr, afterErr, err); err != nil {
		p.Fail(fmt.Errorf("making a patch for %s: %w", ref, err))
		return
	}
	p.Add(api.Write{Verb: api.Patch, Ref: ref, Subresource: first(subresource), Seen: seen, JSON: patch})
}

func first(subresource []string) string {
	if len(subresource) == 0 {
		return ""
	}
	return subresource[0]
}

// WithFinalizer returns a copy of obj that has, or lacks, a finalizer.
func WithFinalizer(obj api.Object, finalizer string, present bool) api.Object {
	next := obj.DeepCopyObject().(api.Object)
	if !present {
		next.SetFinalizers(slices.DeleteFunc(next.GetFinalizers(), func(f string) bool { return f == finalizer }))
	} else if !slices.Contains(next.GetFinalizers(), finalizer) {
		next.SetFinalizers(append(next.GetFinalizers(), finalizer))
	}
	return next
}

// DeleteOption changes how an object is deleted.
type DeleteOption func(seen api.Object, options *metav1.DeleteOptions)

// Unchanged makes a deletion miss if the object has changed since it was seen.
func Unchanged(seen api.Object, options *metav1.DeleteOptions) {
	options.Preconditions.ResourceVersion = new(seen.GetResourceVersion())
}

// AtOnce deletes a pod without waiting for its kubelet.
func AtOnce(_ api.Object, options *metav1.DeleteOptions) { options.GracePeriodSeconds = new(int64(0)) }

// Propagate says what happens to the object's dependents.
func Propagate(policy metav1.DeletionPropagation) DeleteOption {
	return func(_ api.Object, options *metav1.DeleteOptions) { options.PropagationPolicy = &policy }
}

// Delete removes an object.
func (p *Plan) Delete(seen api.Object, options ...DeleteOption) {
	p.DeleteAt(api.RefOf(seen), seen, options...)
}

// DeleteAt is Delete for an object of any resource.
func (p *Plan) DeleteAt(ref api.Ref, seen api.Object, options ...DeleteOption) {
	write := api.Write{Verb: api.Delete, Ref: ref, Seen: seen}
	write.Options.Preconditions = &metav1.Preconditions{UID: new(seen.GetUID())}
	for _, apply := range options {
		apply(seen, &write.Options)
	}
	p.Add(write)
}

// Note records a Normal Event on the key's object once the present stage has succeeded.
func (p *Plan) Note(reason, format string, args ...any) {
	p.stage().events = append(p.stage().events, event{p.key, corev1.EventTypeNormal, reason, fmt.Sprintf(format, args...)})
}

// Warn is Note for a Warning.
func (p *Plan) Warn(reason, format string, args ...any) {
	p.stage().events = append(p.stage().events, event{p.key, corev1.EventTypeWarning, reason, fmt.Sprintf(format, args...)})
}

// WarnAbout is Warn for an object other than the key's.
func (p *Plan) WarnAbout(obj api.Object, reason, format string, args ...any) {
	p.stage().events = append(p.stage().events, event{api.RefOf(obj), corev1.EventTypeWarning, reason, fmt.Sprintf(format, args...)})
}

// Settled reports whether it is time to write a status: the plan has no writes that would outdate it at
// once, or such writes are being refused and the status must say so.
func (p *Plan) Settled() bool {
	return p.Refused != nil || !slices.ContainsFunc(p.stages, func(s stage) bool { return len(s.writes) > 0 })
}

// Status is Update of the status subresource. It joins the first stage, so that no other write's failure holds it up.
func (p *Plan) Status(seen, next api.Object) {
	var own Plan
	own.Update(seen, next, "status")
	p.stage()
	p.stages[0].writes = append(own.stage().writes, p.stages[0].writes...)
}

// After plans the key again after a while, at the latest.
func (p *Plan) After(wait time.Duration) {
	if wait = max(wait, time.Millisecond); p.recheck == 0 || wait < p.recheck {
		p.recheck = wait
	}
}

// Due reports whether a time has come. If not, the key is planned again when it does.
func (p *Plan) Due(at time.Time) bool {
	if p.Now.Before(at) {
		p.After(at.Sub(p.Now))
		return false
	}
	return true
}

// Time is Now as the API stores it.
func (p *Plan) Time() metav1.Time { return metav1.NewTime(p.Now.Truncate(time.Second)) }

// Fail has the key reported and retried with back-off. The plan's writes are still made.
func (p *Plan) Fail(err error) { p.err = errors.Join(p.err, err) }

// Live gives the apiserver, for the few facts that no cache holds or that must not be stale.
func (p *Plan) Live() (context.Context, api.Server) {
	p.asked = true
	return p.ctx, p.server
}

// Lookup reads an object's metadata live; it is nil if the object does not exist.
// If the apiserver cannot say, the plan fails and ok is false.
func (p *Plan) Lookup(ref api.Ref) (live *metav1.PartialObjectMetadata, ok bool) {
	ctx, server := p.Live()
	live, err := api.Lookup(ctx, server, ref)
	if err != nil {
		p.Fail(fmt.Errorf("reading %s: %w", ref, err))
	}
	return live, err == nil
}

// Current reports whether the apiserver still holds this very version of a cached object, for a decision that
// destroys something else because of it. If it does not, the key is planned again shortly.
func (p *Plan) Current(seen api.Object) bool {
	live, ok := p.Lookup(api.RefOf(seen))
	if ok && (live == nil || live.ResourceVersion != seen.GetResourceVersion()) {
		p.After(time.Second)
		return false
	}
	return ok
}

// CaughtUp reports whether a store holds every object that a namespace has now, for a decision that
// rests on an object's absence. If it does not, the key is planned again shortly.
func (p *Plan) CaughtUp(store *cache.Store, namespace string) bool {
	ctx, server := p.Live()
	items, err := server.List(ctx, api.Ref{Resource: store.Resource, Namespace: namespace})
	if err != nil {
		p.Fail(fmt.Errorf("listing %s: %w", store.Resource.GroupResource(), err))
		return false
	}
	for i := range items {
		if !store.Reached(cache.Revision(items[i].ResourceVersion)) {
			p.After(200 * time.Millisecond)
			return false
		}
	}
	return true
}
