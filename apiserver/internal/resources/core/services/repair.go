package services

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"kermo.dev/apiserver/internal/rest"
)

// A value that is recorded but unused may belong to a write that is still under way. It counts as leaked only
// when that write must long have ended.
const (
	leakedAddressAge = 2 * time.Minute
	leakedPortRounds = 3
)

// Repair makes the records agree with the Services: it adds what is missing, and frees what has leaked. Calls
// must not overlap, and should be half a minute or more apart.
func (a *Allocator) Repair(ctx context.Context) error {
	// Records are read before Services, so a Service that was stored meanwhile is seen.
	addresses, err := rest.ClientFor[networkingv1.IPAddress](a.registry).List(ctx, "", nil)
	if err != nil {
		return err
	}
	var services []*corev1.Service
	var suspects map[int32]int
	err = a.ports.modify(ctx, false, func(set *portSet) (err error) {
		if services, err = rest.ClientFor[corev1.Service](a.registry).List(ctx, "", nil); err == nil {
			suspects = a.repairPorts(set, services)
		}
		return err
	})
	if err != nil {
		return err
	}
	a.suspects = suspects
	return a.repairAddresses(ctx, addresses, services)
}

func (a *Allocator) repairPorts(set *portSet, services []*corev1.Service) (suspects map[int32]int) {
	var used portSet
	for _, svc := range services {
		for _, port := range holdingsOf(svc).ports {
			used.add(port)
		}
	}
	suspects = map[int32]int{}
	span := a.ports.span
	for port := int32(span.Base); span.Contains(int(port)); port++ {
		switch {
		case used.has(port):
			set.add(port)
		case !set.has(port):
		case a.suspects[port]+1 < leakedPortRounds:
			suspects[port] = a.suspects[port] + 1
		default:
			a.log.Info("Freeing a node port that no Service uses", zap.Int32("port", port))
			set.remove(port)
		}
	}
	return suspects
}

func (a *Allocator) repairAddresses(ctx context.Context, addresses []*networkingv1.IPAddress, services []*corev1.Service) (err error) {
	unrecorded := map[string]*corev1.Service{}
	used := map[networkingv1.ParentReference]map[string]bool{}
	for _, svc := range services {
		used[parentOf(svc)] = map[string]bool{}
		for _, ip := range holdingsOf(svc).ips {
			name := parseIP(ip).String()
			unrecorded[name], used[parentOf(svc)][name] = svc, true
		}
	}
	for _, address := range addresses {
		leaked := address.Labels[networkingv1.LabelManagedBy] == managedByAllocator &&
			!used[*address.Spec.ParentRef][address.Name] && time.Since(address.CreationTimestamp.Time) > leakedAddressAge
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
