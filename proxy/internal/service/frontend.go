// Package service turns Services and EndpointSlices into front ends with targets. It alone knows traffic
// policy, topology and termination: a back end renders a Frontend and decides nothing.
package service

import (
	"fmt"
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// A Key is where clients send packets. For a node port, Addr is its family's unspecified address.
type Key struct {
	Addr     netip.Addr
	Protocol corev1.Protocol
	Port     uint16
}

// IsNodePort reports whether the key stands for the node's own addresses.
func (k Key) IsNodePort() bool { return k.Addr.IsUnspecified() }

// Transport returns the protocol as packet filters spell it.
func (k Key) Transport() string { return strings.ToLower(string(k.Protocol)) }

func (k Key) String() string {
	return fmt.Sprintf("%s/%s", netip.AddrPortFrom(k.Addr, k.Port), k.Protocol)
}

// Kind says why a front end exists. Where two claim one key, the lower kind wins.
type Kind uint8

// The kinds of front end.
const (
	ClusterIP Kind = iota
	NodePort
	LoadBalancer
	ExternalIP
)

// Masquerade says which connections get the node's address as their source, so that replies come back through it.
type Masquerade uint8

// The choices for Frontend.Masquerade.
const (
	Never Masquerade = iota
	UnlessFromPod
	Always
)

// A Target is an endpoint that takes new connections.
type Target struct {
	netip.AddrPort
	// Hairpin is set if the endpoint may be on this node: it may then reach itself, and must be masqueraded.
	Hairpin bool
}

// A Frontend is everything that a back end needs to know about one key. It is immutable.
type Frontend struct {
	Key
	Kind     Kind
	Service  types.NamespacedName
	PortName string

	// Targets share new connections evenly. They are sorted. With none, connections are refused.
	Targets []Target
	// Drop replaces that refusal with silence: there are endpoints, but policy hides them from this node.
	Drop       bool
	Masquerade Masquerade
	// Inside, unless empty, replaces Targets for clients that are pods or the node itself. The node's own
	// connections to them are masqueraded.
	Inside []Target

	// Affinity, unless zero, is how many seconds after its last connection a client keeps its target.
	Affinity int32
	// If Restricted is set, only clients in Sources are served, and the others are dropped.
	Restricted bool
	Sources    []netip.Prefix

	// Serving lists, for UDP only, the endpoints that flows may stay with: the targets and those that drain.
	Serving []netip.AddrPort
}

// A Change replaces Old with New at one key. One of them may be nil.
type Change struct{ Old, New *Frontend }

// A HealthCheck tells a load balancer whether this node has endpoints of a Service.
type HealthCheck struct {
	Port           uint16
	LocalEndpoints int
}

// Node is what resolving needs to know about the node and the operator's settings.
type Node struct {
	Name, Zone    string
	Addresses     []netip.Addr
	MasqueradeAll bool
}
