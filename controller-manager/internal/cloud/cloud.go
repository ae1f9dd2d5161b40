// Package cloud is what the cloud controller manager asks of the place where the machines stand.
// To support another, implement Provider in a package below this one, and give it a line in that program's providers.
package cloud

import (
	"context"
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// Timeout bounds every call of a Provider.
const Timeout = time.Minute

// A Provider is told the whole wanted state each time, and removes what it made for anything else. So nothing leaks
// when a deletion is missed, and no finalizer is needed.
type Provider interface {
	// Machine describes what a node runs on. An error means that it cannot tell, and then the node is left alone.
	Machine(ctx context.Context, node *corev1.Node) (Machine, error)
	// Route makes the network carry the routes, and returns for each why it does not, or nil.
	// A provider that has no routes returns errors.ErrUnsupported.
	Route(ctx context.Context, routes []Route) ([]error, error)
	// Balance gives each Service, oldest first, a load balancer over the nodes, and returns one outcome for each.
	// It is not called again until the Services show the outcomes, or writing those has failed.
	Balance(ctx context.Context, services []*corev1.Service, nodes []*corev1.Node) ([]Balancer, error)
}

// State says whether a machine can run its node.
type State string

// The states.
const (
	Running State = "running"
	Stopped State = "stopped"
	Retired State = "retired" // it will not come back
)

// A Machine is a node's host. What is empty is not known.
type Machine struct {
	ID                 string // becomes spec.providerID
	State              State
	Type, Zone, Region string
	Addresses          []corev1.NodeAddress
}

// A Route leads to a node's pods.
type Route struct {
	Node string
	To   netip.Prefix
	Via  netip.Addr
}

// A Balancer is the outcome for one Service.
type Balancer struct {
	// Ingress replaces that in the Service's status, also if there is a Problem.
	Ingress []corev1.LoadBalancerIngress
	// ByNodes asks the nodes to answer for the addresses on their links.
	ByNodes bool
	Problem error
}

// AnnouncedByNodes is the type of the Service condition that stands for Balancer.ByNodes. netd reads it.
const AnnouncedByNodes = "kermo.dev/AnnouncedByNodes"

// ProvidedAddresses is the annotation in which a kubelet names its --node-ip.
const ProvidedAddresses = "alpha.kubernetes.io/provided-node-ip"
