package endpoint

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/loop"
)

// Slices wakes a key of type T when an EndpointSlice of that name and manager changes, and returns the
// function that lists them.
func Slices[T api.Object](c *loop.Controller, manager string) func(namespace, name string) []*discoveryv1.EndpointSlice {
	all := loop.Read[*discoveryv1.EndpointSlice](c)
	all.OnEither(func(slice *discoveryv1.EndpointSlice) {
		if slice.Labels[discoveryv1.LabelManagedBy] == manager {
			c.Enqueue(api.Named[T](slice.Namespace, slice.Labels[discoveryv1.LabelServiceName]))
		}
	})
	index := all.Index("service", func(slice *discoveryv1.EndpointSlice) []string {
		if slice.DeletionTimestamp != nil {
			return nil
		}
		return []string{slice.Labels[discoveryv1.LabelManagedBy] + " " + slice.Namespace + "/" + slice.Labels[discoveryv1.LabelServiceName]}
	})
	return func(namespace, name string) []*discoveryv1.EndpointSlice {
		return index.Get(manager + " " + namespace + "/" + name)
	}
}

// Wanted collects endpoints by family and ports: only those that agree in both can share a slice.
type Wanted map[string]*group

type group struct {
	family    discoveryv1.AddressType
	ports     []discoveryv1.EndpointPort
	endpoints map[string]discoveryv1.Endpoint
}

// Add puts endpoints in. Without any, it asks for an empty slice, which tells proxies that there are none.
func (w Wanted) Add(family discoveryv1.AddressType, ports []corev1.EndpointPort, endpoints ...discoveryv1.Endpoint) {
	converted := make([]discoveryv1.EndpointPort, len(ports))
	for i, port := range ports {
		converted[i] = discoveryv1.EndpointPort{Name: &port.Name, Port: &port.Port, Protocol: &port.Protocol, AppProtocol: port.AppProtocol}
	}
	key := groupKey(family, converted)
	if w[key] == nil {
		w[key] = &group{family, converted, map[string]discoveryv1.Endpoint{}}
	}
	for _, e := range endpoints {
		w[key].endpoints[identity(e)] = e
	}
}

func groupKey(family discoveryv1.AddressType, ports []discoveryv1.EndpointPort) string {
	parts := make([]string, len(ports))
	for i, p := range ports {
		parts[i] = fmt.Sprint(ptr.Deref(p.Name, ""), "/", ptr.Deref(p.Port, 0), "/", ptr.Deref(p.Protocol, ""), "/", ptr.Deref(p.AppProtocol, ""))
	}
	slices.Sort(parts)
	return string(family) + " " + strings.Join(parts, " ")
}

func identity(e discoveryv1.Endpoint) string {
	if e.TargetRef != nil {
		return e.TargetRef.Name + " " + strings.Join(e.Addresses, ",")
	}
	return strings.Join(e.Addresses, ",")
}

// draft is a slice as it will be. Seen is nil for one that is yet to be created.
type draft struct {
	seen, next *discoveryv1.EndpointSlice
	changed    bool
}

// Pack plans the fewest writes that turn the existing slices into the wanted ones, since every write goes to
// every node: endpoints stay where they are, and new ones fill the slices that are written anyway.
// Meta holds the labels, annotations and owner that each slice is to have. Trigger, unless it is zero,
// is when the cause of the change happened: proxies measure their latency from it.
func (w Wanted) Pack(p *loop.Plan, existing []*discoveryv1.EndpointSlice, meta metav1.ObjectMeta, limit int, trigger time.Time) {
	byGroup := map[string][]*discoveryv1.EndpointSlice{}
	for _, slice := range existing {
		key := groupKey(slice.AddressType, slice.Ports)
		byGroup[key] = append(byGroup[key], slice)
	}
	var drafts []*draft
	for _, key := range slices.Sorted(maps.Keys(w)) {
		drafts = append(drafts, w[key].pack(byGroup[key], limit)...)
	}
	spare := slices.DeleteFunc(slices.Clone(existing), func(slice *discoveryv1.EndpointSlice) bool {
		return slices.ContainsFunc(drafts, func(d *draft) bool { return d.seen == slice })
	})

	for _, d := range drafts {
		sameFamily := func(slice *discoveryv1.EndpointSlice) bool { return slice.AddressType == d.next.AddressType }
		if i := slices.IndexFunc(spare, sameFamily); d.seen == nil && i >= 0 {
			d.seen = spare[i]
			spare = slices.Delete(spare, i, i+1)
		}
		if d.seen == nil {
			d.next.ObjectMeta = meta
			stamp(d.next, trigger)
			p.Create(d.next)
			continue
		}
		d.next.ObjectMeta = d.seen.ObjectMeta
		d.next.Labels, d.next.OwnerReferences = meta.Labels, meta.OwnerReferences
		if meta.Annotations != nil {
			d.next.Annotations = meta.Annotations
		} else if d.changed {
			stamp(d.next, trigger)
		}
		p.Update(d.seen, d.next)
	}
	p.Then() // an endpoint that moves is never absent in between
	for _, slice := range spare {
		p.Delete(slice)
	}
}

func stamp(slice *discoveryv1.EndpointSlice, trigger time.Time) {
	slice.Annotations = maps.Clone(slice.Annotations)
	if trigger.IsZero() {
		delete(slice.Annotations, corev1.EndpointsLastChangeTriggerTime)
	} else {
		metav1.SetMetaDataAnnotation(&slice.ObjectMeta, corev1.EndpointsLastChangeTriggerTime, trigger.UTC().Format(time.RFC3339Nano))
	}
}

func (g *group) pack(existing []*discoveryv1.EndpointSlice, limit int) (drafts []*draft) {
	unplaced := maps.Clone(g.endpoints)
	for _, slice := range existing {
		d := &draft{seen: slice, next: &discoveryv1.EndpointSlice{TypeMeta: slice.TypeMeta, AddressType: g.family, Ports: slice.Ports}}
		for _, old := range slice.Endpoints {
			if e, ok := unplaced[identity(old)]; ok && len(d.next.Endpoints) < limit {
				d.next.Endpoints = append(d.next.Endpoints, e)
				delete(unplaced, identity(old))
			}
		}
		if len(d.next.Endpoints) > 0 {
			d.changed = !equality.Semantic.DeepEqual(slice.Endpoints, d.next.Endpoints)
			drafts = append(drafts, d)
		}
	}

	rest := slices.Sorted(maps.Keys(unplaced))
	fill := func(d *draft) {
		for ; len(rest) > 0 && len(d.next.Endpoints) < limit; rest = rest[1:] {
			d.next.Endpoints, d.changed = append(d.next.Endpoints, unplaced[rest[0]]), true
		}
	}
	slices.SortStableFunc(drafts, func(a, b *draft) int { return cmp.Compare(len(b.next.Endpoints), len(a.next.Endpoints)) })
	for _, d := range drafts {
		if d.changed {
			fill(d)
		}
	}
	for len(rest) > 0 || len(drafts) == 0 {
		i := slices.IndexFunc(drafts, func(d *draft) bool { return len(d.next.Endpoints)+len(rest) <= limit })
		if i < 0 {
			i = len(drafts)
			drafts = append(drafts, &draft{next: &discoveryv1.EndpointSlice{AddressType: g.family, Ports: g.ports}})
		}
		fill(drafts[i])
	}
	return drafts
}
