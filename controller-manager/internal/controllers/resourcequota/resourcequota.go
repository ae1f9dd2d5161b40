// Package resourcequota keeps each quota's record of what its namespace uses.
//
// Admission charges a quota just before it stores an object. A recount in that moment would undo the
// charge and let too much in. So usage is raised at once, but lowered only when the caches are known to be
// complete, and no further than what they show plus what was charged in the last moment.
package resourcequota

import (
	"cmp"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
)

type controller struct {
	caches   *cache.Set
	pods     cache.Of[*corev1.Pod]
	services cache.Of[*corev1.Service]
	claims   cache.Of[*corev1.PersistentVolumeClaim]
	ledger   ledger
}

// Setup makes c the controller of quota usage.
func Setup(c *loop.Controller) {
	ctl := &controller{
		caches: c.Caches(), pods: loop.Read[*corev1.Pod](c), services: loop.Read[*corev1.Service](c), claims: loop.Read[*corev1.PersistentVolumeClaim](c),
		ledger: ledger{accounts: map[types.UID]account{}},
	}
	// The ledger hears of a change before the quota is queued for it.
	loop.Read[*corev1.ResourceQuota](c).OnChange(func(before, after *corev1.ResourceQuota) { ctl.ledger.note(before, after, c.Now()) })
	quotas := loop.For(c, ctl.plan)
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
	account, ok := c.ledger.read(quota, p.Now)
	if !ok {
		return // the quota is queued again when the ledger has heard of it
	}
	used, falling := c.recount(p, quota, account.charges)
	if len(falling) > 0 {
		behind := func(store *cache.Store) bool { return !p.CaughtUp(store, quota.Namespace) }
		if p.Due(account.audited.Add(inFlight)) && !slices.ContainsFunc(falling, behind) {
			c.ledger.markAudited(quota, p.Now)
			used, _ = c.recount(p, quota, account.charges)
		} else {
			for name, now := range used {
				if was := quota.Status.Used[name]; now.Cmp(was) < 0 {
					used[name] = was
				}
			}
		}
	}
	next := *quota
	next.Status = corev1.ResourceQuotaStatus{Hard: quota.Spec.Hard, Used: used}
	p.Status(quota, &next)
}

// recount returns the usage to record, and the stores on whose word some of it falls.
func (c *controller) recount(p *loop.Plan, quota *corev1.ResourceQuota, charges []charge) (used corev1.ResourceList, falling []*cache.Store) {
	u, used := c.measure(p, quota), corev1.ResourceList{}
	for _, name := range slices.Sorted(maps.Keys(quota.Spec.Hard)) {
		was, had := quota.Status.Used[name]
		now, store := u.of(name)
		switch {
		case store == nil || !store.IsSynced():
			if had {
				used[name] = was
			}
			if store != nil {
				p.After(time.Second)
			}
		case had && now.Cmp(was) < 0:
			now = now.DeepCopy()
			for _, charge := range charges {
				if amount, ok := charge.amounts[name]; ok {
					now.Add(amount)
					p.After(charge.at.Add(inFlight).Sub(p.Now))
				}
			}
			if used[name] = now; now.Cmp(was) >= 0 {
				used[name] = was
			} else if !slices.Contains(falling, store) {
				falling = append(falling, store)
			}
		default:
			used[name] = now
		}
	}
	return used, falling
}
