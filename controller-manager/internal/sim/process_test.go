package sim

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	appsv1 "k8s.io/api/apps/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/controllers"
	"kermo.dev/controller-manager/internal/loop"
)

// fate is what becomes of a write.
type fate int

const (
	done       fate = iota
	forbidden       // refused for good reason
	dropped         // not made, and not answered
	unanswered      // made, but not answered
	fatal           // made, and then the process dies
)

// world is a model apiserver with one controller-manager.
type world struct {
	*server
	t       *testing.T
	config  controllers.Config
	entries []controllers.Entry

	// The test's hooks.
	fateOf  func(api.Write) fate
	onWrite func(controller string, w api.Write, before, after api.Object, err error)
	onEvent func(controller string, about corev1.ObjectReference, kind, reason, message string)
	// dead is an API group that does not answer, and answers are the metrics APIs' by path.
	dead      string
	answers   map[string]string
	names     int
	lastWrite string

	// What a restart loses.
	ctx     context.Context
	kill    context.CancelFunc
	caches  *cache.Set
	cursors map[*cache.Store]int
	loops   []*running
}

// running is one controller. It is also that controller's queue and its view of the apiserver.
type running struct {
	*world
	*loop.Controller
	name   string
	queued map[api.Ref]bool
	timers map[api.Ref]time.Time
}

func newWorld(t *testing.T, names ...string) *world {
	entries, _, err := controllers.Select(names)
	must(err)
	w := &world{
		server: &server{now: time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC), objects: map[api.Ref]api.Object{}, history: map[*api.Resource][]change{}},
		t:      t, config: testConfig(), entries: entries, dead: "none", answers: map[string]string{},
	}
	w.restart()
	return w
}

func (w *world) restart() {
	w.ctx, w.kill = context.WithCancel(w.t.Context())
	w.caches, w.cursors, w.loops = cache.NewSet(), map[*cache.Store]int{}, nil
	for _, entry := range w.entries {
		r := &running{world: w, name: entry.Name, queued: map[api.Ref]bool{}, timers: map[api.Ref]time.Time{}}
		r.Controller = loop.New(loop.Env{
			Caches: w.caches, Server: r, Queue: r, Parallel: 1, Now: func() time.Time { return w.now },
			Log: zap.NewNop().WithOptions(zap.Development()), // in which a controller's panic is not recovered
			Suffix: func() string {
				w.names++
				return fmt.Sprint("x", w.names)
			},
			Record: func(about corev1.ObjectReference, kind, reason, message string) {
				w.onEvent(entry.Name, about, kind, reason, message)
			},
		})
		entry.Setup(r.Controller, &w.config)
		w.loops = append(w.loops, r)
	}
	w.discover()
}

func (w *world) discover() {
	w.caches.Serve(w.catalog())
	for _, store := range w.caches.Stores() {
		if !store.IsSynced() {
			w.relist(store)
		}
	}
}

func (w *world) catalog() api.Catalog {
	catalog := api.Catalog{Failed: map[string]error{}}
	for _, resource := range resources {
		if resource.Group == w.dead {
			catalog.Failed[w.dead] = errDead
		} else {
			catalog.Resources = append(catalog.Resources, api.Served{Resource: resource, Verbs: []string{"list", "watch", "delete", "deletecollection"}})
		}
	}
	return catalog
}

func (w *world) relist(store *cache.Store) {
	objects := w.find(api.Ref{Resource: store.Resource})
	for i := range objects {
		objects[i] = clone(objects[i])
		cache.Trim(objects[i])
	}
	w.cursors[store] = len(w.history[store.Resource])
	store.Replace(objects, fmt.Sprint(w.revision))
}

// deliver hands a store its next change, and reports whether there was one.
func (w *world) deliver(store *cache.Store) bool {
	waiting := w.history[store.Resource][w.cursors[store]:]
	if len(waiting) > 0 {
		w.cursors[store]++
		store.Apply(clone(waiting[0].obj), waiting[0].deleted)
	}
	return len(waiting) > 0
}

func (r *running) Add(key api.Ref) { r.queued[key] = true }

func (r *running) AddAfter(key api.Ref, wait time.Duration) {
	if at, ok := r.timers[key]; !ok || r.now.Add(wait).Before(at) {
		r.timers[key] = r.now.Add(wait)
	}
}

// ready returns the keys that wait to be planned.
func (r *running) ready() []api.Ref {
	for key, at := range r.timers {
		if !at.After(r.now) {
			delete(r.timers, key)
			r.Add(key)
		}
	}
	return slices.SortedFunc(maps.Keys(r.queued), compareRefs)
}

func (r *running) step(key api.Ref) {
	delete(r.queued, key)
	if r.Step(r.ctx, key); r.ctx.Err() != nil {
		r.restart()
	}
}

// settle runs until nothing is left to do at the present time. Around is the rest of the cluster, and
// reports whether it did anything. The caches for which lags is true hear nothing.
func (w *world) settle(around func() bool, lags func(*cache.Store) bool) {
	for range 2000 {
		for _, store := range w.caches.Stores() {
			for !lags(store) && w.deliver(store) {
			}
		}
		if i := slices.IndexFunc(w.loops, func(r *running) bool { return len(r.ready()) > 0 }); i >= 0 {
			w.loops[i].step(w.loops[i].ready()[0])
		} else if !around() {
			return
		}
	}
	w.t.Fatalf("the controllers do not come to rest; the last write was %s", w.lastWrite)
}

// pass lets time go by, and calls settle whenever a timer is due.
func (w *world) pass(d time.Duration, settle func()) {
	for end := w.now.Add(d); w.now.Before(end); settle() {
		next := end
		for _, r := range w.loops {
			for _, at := range r.timers {
				if at.Before(next) {
					next = at
				}
			}
		}
		w.now = next
	}
}

var errDead = apierrors.NewServiceUnavailable("the API does not answer")

func (r *running) Do(ctx context.Context, w api.Write) (version string, err error) {
	if ctx.Err() != nil {
		return "", ctx.Err()
	}
	fate := r.fateOf(w)
	var after api.Object
	before := r.objects[w.Ref]
	switch fate {
	case forbidden:
		err = apierrors.NewForbidden(w.Resource.GroupResource(), w.Name, errors.New("not allowed"))
	case dropped:
		err = context.DeadlineExceeded
	default:
		after, err = r.write(w)
	}
	r.lastWrite = fmt.Sprint(r.name, ": ", w.Verb, " ", w.Ref)
	r.onWrite(r.name, w, before, after, err)
	if fate == fatal {
		r.kill()
	}
	if fate == unanswered || fate == fatal {
		return "", context.DeadlineExceeded
	}
	if err == nil && w.Verb != api.Delete {
		version = after.GetResourceVersion()
	}
	return version, err
}

func (r *running) List(_ context.Context, ref api.Ref) (items []metav1.PartialObjectMetadata, _ error) {
	if ref.Resource.Group == r.dead {
		return nil, errDead
	}
	for _, obj := range r.find(ref) {
		items = append(items, *meta.AsPartialObjectMetadata(obj))
	}
	return items, nil
}

func (r *running) Read(_ context.Context, path string, into any) error {
	path, _, _ = strings.Cut(path, "?")
	answer, ok := r.answers[path]
	for _, d := range all[*appsv1.Deployment](r.server) {
		if path == api.RefOf(d).Path()+"/scale" {
			answer, ok = fmt.Sprintf(`{"spec": {"replicas": %d}, "status": {"selector": "app=%s"}}`, *d.Spec.Replicas, d.Name), true
		}
	}
	if !ok {
		return errDead
	}
	return json.Unmarshal([]byte(answer), into)
}

// Allowed lets bootstrappers ask for any node's certificate, and nodes for their own.
func (r *running) Allowed(_ context.Context, spec authorizationv1.SubjectAccessReviewSpec) (bool, error) {
	group := map[string]string{"nodeclient": "system:bootstrappers", "selfnodeclient": "system:nodes"}[spec.ResourceAttributes.Subresource]
	return slices.Contains(spec.Groups, group), nil
}

func (r *running) Discover(context.Context) (api.Catalog, error) { return r.catalog(), nil }
