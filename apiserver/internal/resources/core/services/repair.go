package services

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/apiserver/internal/rest"
)

// A value that is recorded but unused may belong to a write that is still under way. It counts as leaked only
// when that write must long have ended.
const leakAge = 2 * time.Minute

// sightings says since when every repair has found a value unused. Only this server's clock counts: a record's
// own time may come from one that is wrong, and says nothing of when its Service let it go.
type sightings[K comparable] map[K]time.Time

// leaked notes that key is unused now, given the sightings of the last repair, and reports whether it is a leak.
func (s sightings[K]) leaked(key K, before sightings[K], now time.Time) bool {
	first, seen := before[key]
	if !seen {
		first = now
	}
	if now.Sub(first) >= leakAge {
		return true
	}
	s[key] = first
	return false
}

// Repair makes the records agree with the Services: it adds what is missing, and frees what has leaked. Calls
// must not overlap.
func (a *Allocator) Repair(ctx context.Context) error {
	// Records are read before Services, so a Service that was stored meanwhile is seen.
	addresses, err := rest.ClientFor[networkingv1.IPAddress](a.registry).List(ctx, "", nil)
	if err != nil {
		return err
	}
	var services []*corev1.Service
	var idle sightings[int32]
	err = a.ports.modify(ctx, false, func(set *portSet) (err error) {
		if services, err = rest.ClientFor[corev1.Service](a.registry).List(ctx, "", nil); err == nil {
			idle = a.repairPorts(set, services, time.Now())
		}
		return err
	})
	if err != nil {
		return err
	}
	a.idlePorts = idle
	return a.repairAddresses(ctx, addresses, services, time.Now())
}

func (a *Allocator) repairPorts(set *portSet, services []*corev1.Service, now time.Time) sightings[int32] {
	var used portSet
	used.addAllOf(services)
	idle, span := sightings[int32]{}, a.ports.span
	for port := int32(span.Base); span.Contains(int(port)); port++ {
		if used.has(port) {
			set.add(port)
		} else if set.has(port) && idle.leaked(port, a.idlePorts, now) {
			a.log.Info("Freeing a node port that no Service uses", zap.Int32("port", port))
			set.remove(port)
		}
	}
	return idle
}

func (a *Allocator) repairAddresses(ctx context.Context, addresses []*networkingv1.IPAddress, services []*corev1.Service, now time.Time) (err error) {
	unrecorded := map[string]*corev1.Service{}
	used := map[networkingv1.ParentReference]map[string]bool{}
	for _, svc := range services {
		used[parentOf(svc)] = map[string]bool{}
		for _, ip := range holdingsOf(svc).ips {
			name := parseIP(ip).String()
			unrecorded[name], used[parentOf(svc)][name] = svc, true
		}
	}
	before := a.idleAddresses
	a.idleAddresses = sightings[types.UID]{}
	for _, address := range addresses {
		leaked := address.Labels[networkingv1.LabelManagedBy] == managedByAllocator &&
			!used[*address.Spec.ParentRef][address.Name] && a.idleAddresses.leaked(address.UID, before, now)
		if leaked {
			a.log.Info("Freeing a cluster IP that its Service does not use", zap.String("ip", address.Name))
			err = errors.Join(err, a.forget(ctx, address))
		} else {
			delete(unrecorded, address.Name)
		}
	}
	for ip, svc := range unrecorded {
		if failed := a.record(ctx, svc, parseIP(ip), false); !apierrors.IsAlreadyExists(failed) {
			err = errors.Join(err, failed)
		}
	}
	return err
}
