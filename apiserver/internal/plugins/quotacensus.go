package plugins

import (
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/apiserver/internal/rest"
)

// departedMemory outlasts every reservation. If it did not, one would only be released later.
const departedMemory = 2 * time.Minute

// A census keeps the charge of every object of one resource, so that a quota can be summed without
// decoding anything. It starts when a quota first limits that resource.
type census struct {
	client rest.Client[rest.Object]

	mu       sync.Mutex
	objects  map[string]map[string]counted // by namespace and name
	departed map[types.UID]time.Time
	swept    time.Time
}

type counted struct {
	uid      types.UID
	revision string
	charge
}

func startCensus(kind *rest.Kind) *census {
	c := &census{client: kind.Client(), objects: map[string]map[string]counted{}, departed: map[types.UID]time.Time{}}
	resource := kind.GVR().GroupResource()
	c.client.Observe(func(namespace, name string, obj rest.Object) {
		var now counted
		if obj != nil {
			now = counted{obj.GetUID(), obj.GetResourceVersion(), chargeOf(resource, obj)}
		}
		c.set(namespace, name, now)
	})
	return c
}

func (c *census) set(namespace, name string, now counted) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if before, ok := c.objects[namespace][name]; ok && before.uid != now.uid {
		c.noteDeparture(before.uid)
	}
	if now.uid == "" {
		if delete(c.objects[namespace], name); len(c.objects[namespace]) == 0 {
			delete(c.objects, namespace)
		}
		return
	}
	if c.objects[namespace] == nil {
		c.objects[namespace] = map[string]counted{}
	}
	c.objects[namespace][name] = now
}

func (c *census) noteDeparture(uid types.UID) {
	now := time.Now()
	c.departed[uid] = now
	if now.Sub(c.swept) < departedMemory {
		return
	}
	c.swept = now
	for uid, when := range c.departed {
		if now.Sub(when) > departedMemory {
			delete(c.departed, uid)
		}
	}
}

// tally returns, from one view, what the objects cost under a quota, and the reservations without
// those of this resource whose writes can no longer add to that.
func (c *census) tally(quota *corev1.ResourceQuota, resource string, reservations []reservation, now time.Time) (corev1.ResourceList, []reservation) {
	c.mu.Lock()
	defer c.mu.Unlock()
	objects, used := c.objects[quota.Namespace], corev1.ResourceList{}
	for _, obj := range objects {
		addTo(used, obj.under(quota, now))
	}
	return used, slices.DeleteFunc(reservations, func(r reservation) bool {
		obj := objects[r.Name]
		_, departed := c.departed[r.UID]
		// A write is conditional on the revision that it started from, so any other revision settles it.
		return r.Resource == resource && (departed || obj.uid == r.UID && obj.revision != r.From)
	})
}

func (c *census) has(namespace, name string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, ok := c.objects[namespace][name]
	return ok
}
