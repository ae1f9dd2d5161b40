package plugins

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/maphash"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/rest"
)

const (
	reservationsAnnotation = "kermo.dev/reservations.v1"
	// A reservation outlives its request by this much, for a write that etcd takes late and for clocks that differ.
	reservationMargin = 15 * time.Second
	refundTimeout     = 5 * time.Second
)

// A reservation is room that was granted to a write which may not have reached etcd yet.
type reservation struct {
	Resource string              `json:"resource"`
	Name     string              `json:"name"`
	UID      types.UID           `json:"uid"`
	From     string              `json:"from,omitempty"` // the resourceVersion that an update replaces
	Usage    corev1.ResourceList `json:"usage"`
	Expires  metav1.Time         `json:"expires"`
}

// reservationsOf returns those that have not expired. An annotation that does not parse holds none.
func reservationsOf(quota *corev1.ResourceQuota, now time.Time) (open []reservation) {
	if json.Unmarshal([]byte(quota.Annotations[reservationsAnnotation]), &open) != nil {
		return nil
	}
	return slices.DeleteFunc(open, func(r reservation) bool { return now.After(r.Expires.Time) })
}

func setReservations(quota *corev1.ResourceQuota, open []reservation) error {
	encoded, err := json.Marshal(append([]reservation{}, open...))
	metav1.SetMetaDataAnnotation(&quota.ObjectMeta, reservationsAnnotation, string(encoded))
	return err
}

// quotas admits a write only if there is room for it.
//
// Invariant: every write that was admitted is either stored or reserved in the quota's annotation.
// Room is granted by a compare-and-swap on the quota, after a count of the stored objects that is at
// least as new as the quota. So apiservers cannot grant the same room twice, and a controller that
// writes a stale status.used cannot make room appear. An attempt that is known to have stored
// nothing gives its room back before the next one asks for it.
type quotas struct {
	registry *rest.Registry
	mirror   *rest.Mirror[corev1.ResourceQuota]
	client   rest.Client[*corev1.ResourceQuota]

	mu       sync.Mutex
	censuses map[*rest.Kind]*census

	// Requests for one namespace take turns, which only saves them lost swaps.
	seed  maphash.Seed
	turns [64]sync.Mutex
}

func resourceQuota(env *environment) (admission.Plugin, error) {
	q := &quotas{
		registry: env.registry, censuses: map[*rest.Kind]*census{}, seed: maphash.MakeSeed(),
		mirror: rest.MirrorOf[corev1.ResourceQuota](env.registry), client: rest.ClientFor[corev1.ResourceQuota](env.registry),
	}
	return admission.Plugin{Validate: q.validate}, nil
}

// A demand is one write, as quotas see it.
type demand struct {
	*admission.Request
	object        metav1.Object
	after, before charge
	census        *census
}

func (q *quotas) validate(ctx context.Context, r *admission.Request) error {
	obj, ok := r.Object.(metav1.Object)
	if !ok || r.Namespace == "" || isNamespace(r) || r.Subresource != "" && r.Subresource != "resize" {
		return nil
	}
	all, err := list(ctx, q.mirror, r.Namespace)
	if len(all) == 0 {
		return err
	}
	resource := r.Resource.GroupResource()
	d := &demand{Request: r, object: obj, after: chargeOf(resource, r.Object)}
	if r.Old != nil {
		d.before = chargeOf(resource, r.Old)
	}
	var concerned []string
	for _, quota := range all {
		if pod, isPod := obj.(*corev1.Pod); isPod && r.Old == nil && d.after.inScope(quota) {
			if missing := unstated(pod, quota); len(missing) > 0 {
				return forbidden(r, "failed quota: %s: must specify %s", quota.Name, strings.Join(missing, "; "))
			}
		}
		if len(d.need(quota, time.Now())) > 0 {
			concerned = append(concerned, quota.Name)
		}
	}
	if len(concerned) == 0 {
		return nil
	}
	kind := kindOf(q.registry, resource)
	if kind == nil || !kind.Stored() || kind.Uncached { // reviews are not stored, and events are not limited
		return nil
	}
	d.census = q.censusOf(kind)
	return q.reserveAll(ctx, d, concerned)
}

func (d *demand) need(quota *corev1.ResourceQuota, now time.Time) corev1.ResourceList {
	return growth(d.after.under(quota, now), d.before.under(quota, now))
}

func (q *quotas) censusOf(kind *rest.Kind) *census {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.censuses[kind] == nil {
		for known := range q.censuses {
			if q.registry.Lookup(known.GVR()) != known { // its definition was changed or deleted
				delete(q.censuses, known)
			}
		}
		q.censuses[kind] = startCensus(kind)
	}
	return q.censuses[kind]
}

func (q *quotas) reserveAll(ctx context.Context, d *demand, names []string) error {
	defer q.takeTurn(d.Namespace).Unlock()
	// A rehearsal first, so that a refusal by one quota leaves nothing reserved in another.
	passes := []bool{d.DryRun}
	if len(names) > 1 && !d.DryRun {
		passes = []bool{true, false}
	}
	for _, rehearsal := range passes {
		for _, name := range names {
			options := rest.WriteOptions{Subresource: "status", Unchecked: true, DryRun: rehearsal}
			var own reservation
			_, err := q.client.Update(ctx, d.Namespace, name, options, func(quota *corev1.ResourceQuota) error {
				return d.reserve(ctx, quota, &own)
			})
			if err != nil && !apierrors.IsNotFound(err) {
				return err
			}
			if err == nil && !rehearsal {
				d.Attempt.OnAbort(func() { q.refund(ctx, d, name, own) })
			}
		}
	}
	return nil
}

func (q *quotas) takeTurn(namespace string) *sync.Mutex {
	turn := &q.turns[maphash.String(q.seed, namespace)%uint64(len(q.turns))]
	turn.Lock()
	return turn
}

// refund takes a reservation back. If that fails it expires, and the controller corrects status.used.
func (q *quotas) refund(ctx context.Context, d *demand, name string, own reservation) {
	defer q.takeTurn(d.Namespace).Unlock()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), refundTimeout)
	defer cancel()
	options := rest.WriteOptions{Subresource: "status", Unchecked: true}
	_, _ = q.client.Update(ctx, d.Namespace, name, options, func(quota *corev1.ResourceQuota) error {
		if err := d.census.client.CatchUp(ctx); err != nil {
			return err
		}
		now := time.Now()
		open := reservationsOf(quota, now)
		// A rival's request may have swept it away as settled, but has then left it in status.used.
		if i := slices.IndexFunc(open, func(r reservation) bool { return equality.Semantic.DeepEqual(r, own) }); i >= 0 {
			open = slices.Delete(open, i, i+1)
		}
		// The controller may have taken it out of status.used already, so that never falls below the count.
		used, open := d.count(quota, open, growth(quota.Status.Used, own.Usage), now)
		setUsed(quota, used, own.Usage)
		return setReservations(quota, open)
	})
}

// count returns what is stored and reserved, or what the quota's status reports if that is more: it may know
// of a write that upstream's apiserver has under way. It also returns the reservations that are still open.
func (d *demand) count(quota *corev1.ResourceQuota, open []reservation, reported corev1.ResourceList, now time.Time) (corev1.ResourceList, []reservation) {
	used, open := d.census.tally(quota, d.Resource.GroupResource().String(), open, now)
	for _, r := range open {
		addTo(used, r.Usage)
	}
	addTo(used, growth(reported, used))
	return used, open
}

// setUsed reports the amounts of used that a write changes.
func setUsed(quota *corev1.ResourceQuota, used, changed corev1.ResourceList) {
	if quota.Status.Used == nil {
		quota.Status.Used = corev1.ResourceList{}
	}
	for name := range changed {
		quota.Status.Used[name] = used[name]
	}
}

// reserve enters the demand into quota as own, or refuses it.
func (d *demand) reserve(ctx context.Context, quota *corev1.ResourceQuota, own *reservation) error {
	if err := d.census.client.CatchUp(ctx); err != nil {
		return err
	}
	now, resource := time.Now(), d.Resource.GroupResource()
	*own = reservation{Resource: resource.String(), Name: d.object.GetName(), UID: d.object.GetUID(), Usage: d.need(quota, now)}
	if old, updating := d.Old.(metav1.Object); updating {
		own.From = old.GetResourceVersion()
	} else if d.census.has(d.Namespace, own.Name) { // it would fail, and leave room reserved for nothing
		return apierrors.NewAlreadyExists(resource, own.Name)
	}
	deadline, bounded := ctx.Deadline()
	if !bounded {
		return errors.New("a write without a deadline cannot reserve quota")
	}
	own.Expires = metav1.NewTime(deadline.Add(reservationMargin)).Rfc3339Copy()

	used, open := d.count(quota, reservationsOf(quota, now), quota.Status.Used, now)
	if err := d.fits(quota, own.Usage, used); err != nil {
		return err
	}
	addTo(used, own.Usage)
	setUsed(quota, used, own.Usage)
	return setReservations(quota, append(open, *own))
}

func (d *demand) fits(quota *corev1.ResourceQuota, need, used corev1.ResourceList) error {
	var requested, inUse, limited []string
	for _, name := range sortedNames(need) {
		asked, taken, limit := need[name], used[name], quota.Spec.Hard[name]
		total := taken.DeepCopy()
		if total.Add(asked); total.Cmp(limit) > 0 {
			requested = append(requested, fmt.Sprintf("%s=%s", name, &asked))
			inUse = append(inUse, fmt.Sprintf("%s=%s", name, &taken))
			limited = append(limited, fmt.Sprintf("%s=%s", name, &limit))
		}
	}
	if len(requested) == 0 {
		return nil
	}
	// Controllers and dashboards parse this message.
	return forbidden(d.Request, "exceeded quota: %s, requested: %s, used: %s, limited: %s",
		quota.Name, strings.Join(requested, ","), strings.Join(inUse, ","), strings.Join(limited, ","))
}
