// Package resourcequota keeps each quota's record of what its namespace uses.
//
// Admission charges a quota just before it stores an object. A recount in that moment would undo the
// charge and let too much in. So usage is raised at once, but lowered only when nothing has been charged
// for a while and the caches are known to be complete.
package resourcequota

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
)

const quiet = time.Second

type controller struct {
	caches   *cache.Set
	pods     cache.Of[*corev1.Pod]
	services cache.Of[*corev1.Service]
	claims   cache.Of[*corev1.PersistentVolumeClaim]
	changed  sync.Map // a quota's UID to its version
}

type version struct {
	resourceVersion string
	since           time.Time
}

// Setup makes c the controller of quota usage.
func Setup(c *loop.Controller) {
	ctl := &controller{
		caches: c.Caches(), pods: loop.Read[*corev1.Pod](c), services: loop.Read[*corev1.Service](c), claims: loop.Read[*corev1.PersistentVolumeClaim](c),
	}
	quotas := loop.For(c, ctl.plan)
	quotas.OnChange(func(before, after *corev1.ResourceQuota) {
		if after == nil {
			ctl.changed.Delete(before.UID)
		}
	})
	c.Caches().OnServe(func() { loop.EnqueueAll(c, quotas.All()) })
	c.Caches().Follow(func(store *cache.Store) {
		measured := store == ctl.pods.Store || store == ctl.services.Store || store == ctl.claims.Store
		store.OnChange(func(before, after api.Object) {
			if store.Resource.Namespaced && (measured || before == nil || after == nil) {
				loop.EnqueueAll(c, quotas.In(cmp.Or(after, before).GetNamespace()))
			}
		})
	})
}

func (c *controller) plan(p *loop.Plan, quota *corev1.ResourceQuota) {
	next := *quota
	next.Status = corev1.ResourceQuotaStatus{Hard: quota.Spec.Hard, Used: corev1.ResourceList{}}
	var falling []*cache.Store
	recount := func() {
		u := c.measure(p, quota)
		for _, name := range slices.Sorted(maps.Keys(quota.Spec.Hard)) {
			was, had := quota.Status.Used[name]
			now, store := u.of(name)
			switch {
			case store == nil || !store.IsSynced():
				if had {
					next.Status.Used[name] = was
				}
				if store != nil {
					p.After(time.Second)
				}
			case had && now.Cmp(was) < 0:
				if next.Status.Used[name] = now; !slices.Contains(falling, store) {
					falling = append(falling, store)
				}
			default:
				next.Status.Used[name] = now
			}
		}
	}
	recount()
	quietAt := c.lastChange(quota, p.Now).Add(quiet)
	if len(falling) > 0 {
		if p.Due(quietAt) && !slices.ContainsFunc(falling, func(store *cache.Store) bool { return !p.CaughtUp(store, quota.Namespace) }) {
			recount()
		} else {
			for name, now := range next.Status.Used {
				if was := quota.Status.Used[name]; now.Cmp(was) < 0 {
					next.Status.Used[name] = was
				}
			}
		}
	}
	p.Status(quota, &next)
}

func (c *controller) lastChange(quota *corev1.ResourceQuota, now time.Time) time.Time {
	last, ok := c.changed.Load(quota.UID)
	if !ok || last.(version).resourceVersion != quota.ResourceVersion {
		last = version{quota.ResourceVersion, now}
		c.changed.Store(quota.UID, last)
	}
	return last.(version).since
}
