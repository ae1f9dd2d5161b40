package services

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/big"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"kermo.dev/apiserver/internal/resources/rawkey"
	"kermo.dev/apiserver/internal/rest"
)

const nodePortsKey = "ranges/servicenodeports"

// nodePorts is the pool of node ports.
type nodePorts struct {
	registry *rest.Registry
	span     utilnet.PortRange
	// turn keeps this server's own requests from racing each other for the one key.
	turn chan struct{}
}

// portSet has a bit for each port number.
type portSet struct{ bits big.Int }

func (s *portSet) has(port int32) bool { return s.bits.Bit(int(port)) == 1 }
func (s *portSet) add(port int32)      { s.bits.SetBit(&s.bits, int(port), 1) }
func (s *portSet) remove(port int32)   { s.bits.SetBit(&s.bits, int(port), 0) }

func (s *portSet) addAllOf(services []*corev1.Service) {
	for _, svc := range services {
		for _, port := range holdingsOf(svc).ports {
			if port > 0 { // etcd may hold anything
				s.add(port)
			}
		}
	}
}

// inUse reads the bitmap. One that is missing, or was written for another range, says nothing of some ports,
// so then the Services are asked too.
func (p *nodePorts) inUse(ctx context.Context, value []byte) (*portSet, error) {
	set, span := new(portSet), new(utilnet.PortRange)
	if len(value) > 0 {
		var record corev1.RangeAllocation
		if err := errors.Join(rawkey.Decode(value, &record), span.Set(record.Range)); err != nil {
			return nil, fmt.Errorf("reading the node ports in use from etcd's key %s (delete it to have it rebuilt): %w", nodePortsKey, err)
		}
		set.bits.Lsh(set.bits.SetBytes(record.Data), uint(span.Base))
	}
	if *span == p.span {
		return set, nil
	}
	services, err := rest.ClientFor[corev1.Service](p.registry).List(ctx, "", nil)
	set.addAllOf(services)
	return set, err
}

func (p *nodePorts) encode(set *portSet) ([]byte, error) {
	bits := new(big.Int).Rsh(&set.bits, uint(p.span.Base))
	bits.Mod(bits, new(big.Int).Lsh(big.NewInt(1), uint(p.span.Size)))
	return rawkey.Encode("RangeAllocation", &corev1.RangeAllocation{Range: p.span.String(), Data: bits.Bytes()})
}

// modify applies change to the ports in use, again and again until no other apiserver comes between.
func (p *nodePorts) modify(ctx context.Context, dryRun bool, change func(*portSet) error) error {
	select {
	case p.turn <- struct{}{}:
		defer func() { <-p.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	record, _, err := p.registry.Store().Get(ctx, nodePortsKey)
	if err != nil {
		return err
	}
	for {
		set, err := p.inUse(ctx, record.Value)
		if err != nil {
			return err
		}
		if err := change(set); err != nil || dryRun {
			return err
		}
		value, err := p.encode(set)
		if err != nil || bytes.Equal(value, record.Value) {
			return err
		}
		result, err := p.registry.Store().Put(ctx, nodePortsKey, value, record.Revision, 0)
		if err != nil || result.Committed {
			return err
		}
		record = result.Current
	}
}

func (p *nodePorts) release(ctx context.Context, ports []int32) error {
	if len(ports) == 0 {
		return nil
	}
	return p.modify(ctx, false, func(set *portSet) error {
		for _, port := range ports {
			set.remove(port)
		}
		return nil
	})
}

// assign takes all the node ports that a Service needs beyond those that it holds, in one write.
func (p *nodePorts) assign(c *rest.Call, svc *corev1.Service, held []int32, taken *holdings) error {
	spec := &svc.Spec
	lacksOne := hasHealthCheck(spec) && spec.HealthCheckNodePort == 0 ||
		getsNodePorts(spec) && len(nodePortsOf(spec)) < len(spec.Ports)
	if !lacksOne && len(without(holdingsOf(svc).ports, held)) == 0 {
		return nil
	}
	var filled *corev1.Service
	err := p.modify(c.Context, c.DryRun, func(set *portSet) error {
		filled = svc.DeepCopy()
		return p.fill(filled, held, set)
	})
	if err != nil {
		return err
	}
	*spec = filled.Spec
	taken.ports = without(holdingsOf(svc).ports, held)
	return nil
}

// healthCheckClash refuses one node port for both the health check and a port. To the pool that would look
// like a port which the Service holds already.
func healthCheckClash(spec, was *corev1.ServiceSpec) *field.Error {
	clash := func(spec *corev1.ServiceSpec) int {
		return slices.IndexFunc(spec.Ports, func(p corev1.ServicePort) bool {
			return hasHealthCheck(spec) && p.NodePort != 0 && p.NodePort == spec.HealthCheckNodePort
		})
	}
	i := clash(spec)
	if i < 0 || clash(was) >= 0 {
		return nil
	}
	at := field.NewPath("spec", "healthCheckNodePort")
	if hasHealthCheck(was) {
		at = field.NewPath("spec", "ports").Index(i).Child("nodePort")
	}
	return field.Invalid(at, spec.HealthCheckNodePort, "provided port is already allocated: the health check needs a node port of its own")
}

// fill marks in set the ports that the Service names, and then finds it free ones for the rest.
func (p *nodePorts) fill(svc *corev1.Service, held []int32, set *portSet) error {
	spec := &svc.Spec
	mine := slices.Clone(held)
	claim := func(at *field.Path, port int32) error {
		switch {
		case !p.span.Contains(int(port)):
			return invalid(svc, field.Invalid(at, port, "provided port is not in the valid range. The range of valid ports is "+p.span.String()))
		case set.has(port):
			return invalid(svc, field.Invalid(at, port, "provided port is already allocated")) // operators match on these words to retry
		}
		set.add(port)
		mine = append(mine, port)
		return nil
	}
	for i, port := range spec.Ports {
		if port.NodePort != 0 && !slices.Contains(mine, port.NodePort) {
			if err := claim(field.NewPath("spec", "ports").Index(i).Child("nodePort"), port.NodePort); err != nil {
				return err
			}
		}
	}
	var err error
	if hasHealthCheck(spec) {
		if port := spec.HealthCheckNodePort; port == 0 {
			spec.HealthCheckNodePort, err = p.takeAny(set)
		} else if !slices.Contains(held, port) {
			err = claim(field.NewPath("spec", "healthCheckNodePort"), port)
		}
	}
	for i := 0; i < len(spec.Ports) && getsNodePorts(spec) && err == nil; i++ {
		port := &spec.Ports[i]
		if port.NodePort != 0 {
			continue
		}
		// The protocols of one port, such as DNS over UDP and TCP, share a node port.
		if twin := slices.IndexFunc(spec.Ports, func(o corev1.ServicePort) bool { return o.Port == port.Port && o.NodePort != 0 }); twin >= 0 {
			port.NodePort = spec.Ports[twin].NodePort
		} else {
			port.NodePort, err = p.takeAny(set)
		}
	}
	return err
}

func (p *nodePorts) takeAny(set *portSet) (int32, error) {
	size := uint64(p.span.Size)
	for n := range spread(size, min(max(size/32, 16), 128)) {
		if port := int32(p.span.Base) + int32(n); !set.has(port) {
			set.add(port)
			return port, nil
		}
	}
	return 0, apierrors.NewInternalError(fmt.Errorf("no node port is free: the range %s is full; widen --service-node-port-range or delete a Service", &p.span))
}
