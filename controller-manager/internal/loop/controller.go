// Package loop is the shell that every controller runs in. A controller says what wakes it and plans
// the writes for one key; the shell does the rest, and keeps these promises:
//
//  1. A key is planned by one worker at a time, and only from caches that have had their first list.
//  2. A key is not planned again until the caches show every write of its last plan. When a write got no
//     answer, the shell first asks the apiserver what became of it.
//  3. A key is planned again after its writes, so a plan need only take the next step.
//  4. A key that fails is reported in an Event and retried with back-off, and holds up no other key.
//
// Step does all this without a goroutine or clock of its own, so the simulation can drive it. Run adds
// the work queue and the workers.
package loop

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
)

const (
	firstRetry = 20 * time.Millisecond
	lastRetry  = 2 * time.Minute
	// hiccups is how many timeouts or server errors in a row are kept out of an object's conditions,
	// on which deployment tools give up.
	hiccups = 3
)

// Queue holds the keys that wait to be planned, each once.
type Queue interface {
	Add(key api.Ref)
	AddAfter(key api.Ref, wait time.Duration)
}

// Env is the world around one controller.
type Env struct {
	Caches *cache.Set
	Server api.Server
	Queue  Queue
	Log    *zap.Logger
	// Record publishes an Event about an object.
	Record func(about corev1.ObjectReference, kind, reason, message string)
	Now    func() time.Time
	// Suffix draws the random end of a generated name.
	Suffix func() string
	// Parallel is how many writes of one plan may be under way at once.
	Parallel int
}

// Controller is one control loop.
type Controller struct {
	// Plan decides what to do about one key.
	Plan func(p *Plan, key api.Ref)
	// AnnouncePods has the shell record an Event for the pods that a plan creates and deletes.
	AnnouncePods bool

	env   Env
	reads []*cache.Store

	mu   sync.Mutex
	keys map[api.Ref]*keyState
}

// keyState is what the shell remembers of a key. Only the key's worker touches it.
type keyState struct {
	pending  []*expectation
	failures int
	refused  *Refusal
}

// New returns a controller that has yet to be given its triggers and its Plan.
func New(env Env) *Controller { return &Controller{env: env, keys: map[api.Ref]*keyState{}} }

// Read returns the cache of T, and makes the controller wait for it at the start.
func Read[T api.Object](c *Controller) cache.Of[T] {
	of := cache.For[T](c.env.Caches)
	c.reads = append(c.reads, of.Store)
	return of
}

// Watch is Read, and queues each object of T that changes.
func Watch[T api.Object](c *Controller) cache.Of[T] {
	of := Read[T](c)
	of.OnEither(func(obj T) { c.Enqueue(of.Store.Resource.Ref(obj)) })
	return of
}

// For makes the objects of T the controller's keys, and plans each of them for as long as it exists.
func For[T api.Object](c *Controller, plan func(*Plan, T)) cache.Of[T] {
	of := Watch[T](c)
	c.Plan = func(p *Plan, key api.Ref) {
		if obj := of.Store.Get(key.Namespace, key.Name); obj != nil {
			plan(p, obj.(T))
		}
	}
	return of
}

// Owned is Read for T, and queues the controller of each object that changes, if that is an Owner.
func Owned[Owner, T api.Object](c *Controller) cache.Of[T] {
	of, resource := Read[T](c), api.ResourceFor[Owner]()
	of.OnEither(func(obj T) {
		if owner := metav1.GetControllerOfNoCopy(obj); resource.Owns(owner) {
			c.Enqueue(api.Ref{Resource: resource, Namespace: obj.GetNamespace(), Name: owner.Name})
		}
	})
	return of
}

// Enqueue has a key planned.
func (c *Controller) Enqueue(key api.Ref) { c.env.Queue.Add(key) }

// EnqueueAll has each of the objects planned.
func EnqueueAll[T api.Object](c *Controller, objects []T) {
	for _, obj := range objects {
		c.Enqueue(api.RefOf(obj))
	}
}

// Caches returns all stores, for the controllers that deal with any type.
func (c *Controller) Caches() *cache.Set { return c.env.Caches }

// Now is the time, for triggers. A plan has its own.
func (c *Controller) Now() time.Time { return c.env.Now() }

// Log returns the controller's logger.
func (c *Controller) Log() *zap.Logger { return c.env.Log }

// Step plans one key and carries the plan out. It returns how long the planning took, or 0 if it waited for the API.
func (c *Controller) Step(ctx context.Context, key api.Ref) time.Duration {
	state := c.take(key)
	defer c.keep(key, state)

	caughtUp, err := c.catchUp(ctx, key, state)
	if err != nil {
		c.retry(key, state, err)
	}
	if !caughtUp {
		return 0
	}
	plan := &Plan{Now: c.env.Now(), Refused: state.refused, key: key, ctx: ctx, server: c.env.Server}
	c.plan(plan, key)
	took := c.env.Now().Sub(plan.Now)
	c.carryOut(ctx, key, plan, state)
	if plan.asked {
		return 0
	}
	return took
}

func (c *Controller) carryOut(ctx context.Context, key api.Ref, plan *Plan, state *keyState) {
	wrote, failed := c.act(ctx, key, plan, state)
	if plan.recheck > 0 {
		c.env.Queue.AddAfter(key, plan.recheck)
	}
	if ctx.Err() != nil {
		return
	}
	if plan.err != nil {
		c.record(event{key, corev1.EventTypeWarning, "FailedSync", plan.err.Error()})
		c.retry(key, state, plan.err)
	}
	switch {
	case failed != nil && stale(failed):
		c.retry(key, state, nil)
	case failed != nil:
		if refused(failed.Err) || state.failures >= hiccups {
			state.refused = failed
		}
		err := fmt.Errorf("%s %s: %w", failed.Verb, failed.Ref, failed.Err)
		if !apierrors.HasStatusCause(failed.Err, corev1.NamespaceTerminatingCause) {
			about := key
			if key.Name == "" {
				about = failed.Ref
			}
			c.record(event{about, corev1.EventTypeWarning, "Failed" + string(failed.Verb), withoutDrawnName(failed, err.Error())})
		}
		c.retry(key, state, err)
	case plan.err == nil:
		if wrote || state.refused != nil {
			c.enqueueWhenShown(key, state)
		}
		state.failures, state.refused = 0, nil
	default: // a plan may fail because of the last refusal, which must not then be kept for ever
		state.refused = nil
	}
}

// withoutDrawnName makes the messages of repeated attempts alike, so that they add up in one Event.
func withoutDrawnName(failed *Refusal, message string) string {
	if !failed.drawn {
		return message
	}
	return strings.ReplaceAll(message, failed.Name, failed.Object.GetGenerateName())
}

// plan turns a panic into a failure of this key, so that one odd object cannot stop the cluster's controllers.
func (c *Controller) plan(p *Plan, key api.Ref) {
	defer func() {
		if cause := recover(); cause != nil {
			c.env.Log.DPanic("a controller panicked", zap.Stringer("key", key), zap.Any("cause", cause), zap.Stack("stack"))
			p.stages = nil
			p.Fail(fmt.Errorf("internal error: %v", cause))
		}
	}()
	c.Plan(p, key)
}

// stale reports whether a write failed only because the cache was behind.
func stale(failed *Refusal) bool {
	return apierrors.IsConflict(failed.Err) || apierrors.IsAlreadyExists(failed.Err) && !failed.shownBefore ||
		apierrors.IsNotFound(failed.Err) && failed.Verb != api.Create
}

func (c *Controller) retry(key api.Ref, state *keyState, err error) {
	wait := min(firstRetry<<min(state.failures, 20), lastRetry)
	state.failures++
	c.env.Queue.AddAfter(key, wait)
	if err != nil && !errors.Is(err, context.Canceled) {
		c.env.Log.Warn("will try again", zap.Stringer("key", key), zap.Duration("in", wait), zap.Error(err))
	}
}

func (c *Controller) take(key api.Ref) *keyState {
	c.mu.Lock()
	defer c.mu.Unlock()
	if state := c.keys[key]; state != nil {
		return state
	}
	return &keyState{}
}

func (c *Controller) keep(key api.Ref, state *keyState) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(state.pending) == 0 && state.failures == 0 {
		delete(c.keys, key)
	} else {
		c.keys[key] = state
	}
}

// record publishes an Event about an object, if it exists.
func (c *Controller) record(e event) {
	key := e.about
	store := c.env.Caches.Store(key.Resource.GroupResource())
	if store == nil {
		return
	}
	if obj := store.Get(key.Namespace, key.Name); obj != nil {
		c.env.Record(corev1.ObjectReference{
			APIVersion: key.Resource.GroupVersion().String(), Kind: key.Resource.Kind,
			Namespace: key.Namespace, Name: key.Name, UID: obj.GetUID(),
		}, e.kind, e.reason, e.message)
	}
}
