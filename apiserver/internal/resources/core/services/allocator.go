package services

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/rest"
)

// Allocator hands out cluster IPs and node ports.
type Allocator struct {
	registry *rest.Registry
	families []corev1.IPFamily
	ports    nodePorts
	log      *zap.Logger
	// What the last repair found taken and unused.
	idlePorts     sightings[int32]
	idleAddresses sightings[types.UID]
}

// NewAllocator returns an allocator for a cluster with the given ranges, the primary one first. They decide
// only the families: addresses come from the ServiceCIDR objects.
func NewAllocator(registry *rest.Registry, ranges []netip.Prefix, ports utilnet.PortRange, log *zap.Logger) *Allocator {
	a := &Allocator{registry: registry, ports: nodePorts{registry: registry, span: ports, turn: make(chan struct{}, 1)}, log: log}
	for _, r := range ranges {
		a.families = append(a.families, familyOf(r.Addr().String()))
	}
	return a
}

// holdings are what a Service keeps from all others.
type holdings struct {
	ips   []string
	ports []int32
}

func holdingsOf(svc *corev1.Service) (h holdings) {
	spec := &svc.Spec
	if hasClusterIP(spec) && !isHeadless(spec) {
		h.ips = spec.ClusterIPs
	}
	if canHaveNodePorts(spec) {
		h.ports = nodePortsOf(spec)
	}
	if hasHealthCheck(spec) && spec.HealthCheckNodePort != 0 {
		h.ports = append(h.ports, spec.HealthCheckNodePort)
	}
	return h
}

func nodePortsOf(spec *corev1.ServiceSpec) (ports []int32) {
	for _, port := range spec.Ports {
		if port.NodePort != 0 {
			ports = append(ports, port.NodePort)
		}
	}
	return ports
}

func without[T comparable](list, others []T) []T {
	return slices.DeleteFunc(slices.Clone(list), func(item T) bool { return slices.Contains(others, item) })
}

// reserve gives a Service what it lacks, and settles with the pools once the write's outcome is known.
func (a *Allocator) reserve(c *rest.Call, svc, old *corev1.Service) error {
	spec := &svc.Spec
	if old == nil {
		old = &corev1.Service{}
	} else {
		carryOver(spec, &old.Spec)
	}
	if len(spec.ClusterIPs) == 0 && spec.ClusterIP != "" {
		spec.ClusterIPs = []string{spec.ClusterIP}
	}
	if hasClusterIP(spec) {
		found := check.Run(func(f check.Field) { chooseFamilies(f.At("spec"), spec, &old.Spec, a.families) })
		if len(found.Errors) > 0 {
			return invalid(svc, found.Errors...)
		}
	}

	held, taken := holdingsOf(old), new(holdings)
	c.OnDone(func(outcome rest.Outcome) {
		switch {
		case c.DryRun, outcome == rest.Unknown:
		case outcome == rest.Aborted, outcome == rest.Removed: // AfterDelete releases what a removed one held
			a.release(c, svc, *taken)
		default:
			kept := holdingsOf(svc)
			a.release(c, svc, holdings{without(held.ips, kept.ips), without(held.ports, kept.ports)})
		}
	})
	// A name that validation is about to refuse cannot stand in an IPAddress either.
	if hasClusterIP(spec) && !isHeadless(spec) && !isHeadless(&old.Spec) && len(check.Label(svc.Name)) == 0 {
		if err := a.assignIPs(c, svc, len(held.ips), taken); err != nil {
			return err
		}
	}
	if canHaveNodePorts(spec) && !movesHealthCheck(spec, &old.Spec) {
		if fault := healthCheckClash(spec, &old.Spec); fault != nil {
			return invalid(svc, fault)
		}
		return a.ports.assign(c, svc, held.ports, taken)
	}
	return nil
}

// release returns holdings to the pools. What it cannot return is left for Repair.
func (a *Allocator) release(c *rest.Call, svc *corev1.Service, h holdings) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(c.Context), 10*time.Second)
	defer cancel()
	err := a.ports.release(ctx, h.ports)
	for _, ip := range h.ips {
		err = errors.Join(err, a.releaseIP(ctx, svc, ip))
	}
	if err != nil {
		a.log.Warn("A Service's addresses or node ports stay taken until the next repair",
			zap.String("namespace", svc.Namespace), zap.String("name", svc.Name), zap.Error(err))
	}
}

func invalid(svc *corev1.Service, errs ...*field.Error) error {
	return apierrors.NewInvalid(corev1.SchemeGroupVersion.WithKind("Service").GroupKind(), svc.Name, errs)
}
