// Package doctor judges the health of a cluster. It does no I/O: a Snapshot goes in, and a Report comes out.
//
// What could not be looked at is never called healthy: it is a finding or a note.
package doctor

import (
	"time"

	"kermo.dev/bootstrap/internal/why"
)

// The kinds of component, named as their pods are.
const (
	APIServer         = "kube-apiserver"
	Etcd              = "etcd"
	EtcdOps           = "kermo-etcd-ops"
	ControllerManager = "kube-controller-manager"
	Scheduler         = "kube-scheduler"
	Kubelet           = "kubelet"
	Proxy             = "kube-proxy"
	Netd              = "kermo-netd"
)

// ControlPlane lists the kinds that run on each control-plane node, those first that the others need.
var ControlPlane = []string{Etcd, APIServer, ControllerManager, Scheduler, EtcdOps}

// A Snapshot is what was seen of a cluster, and of the host that it was seen from.
type Snapshot struct {
	why.Snapshot
	Server string
	// APIError is why the API gave no list of nodes. Components then holds only this host's.
	APIError error
	// Patience is for how long a pod, a Service or a deletion may be in trouble unreported.
	Patience time.Duration

	Components   []*Component
	Certificates []Certificate
	Notes        []string
}

// A Component is one daemon on one node.
type Component struct {
	Kind, Node string
	Pod        string // in kube-system; empty if it was not found through one
	// Absent says why the daemon is known not to be there at all.
	Absent string
	// Down is the failure of an attempt to reach it. Unseen is one that says nothing about the daemon.
	Down, Unseen string
	// Failing holds the readiness checks that fail, with their reasons.
	Failing []string
	Log     []string
	// Before and After were read some seconds apart. Both are nil if it did not answer.
	Before, After Metrics

	Clients          Clients       // of an apiserver
	SnapshotInterval time.Duration // of kermo-etcd-ops
}

// Clients is an apiserver's /debug/clients.
type Clients struct {
	Seconds float64
	Clients []Client
}

// A Client is one user's recent traffic.
type Client struct {
	User, Verb, Resource, Agent, Address string
	Requests, Rejected                   int
}

// A Certificate is one that was read from a file.
type Certificate struct {
	Name     string
	Expires  time.Time
	Lifetime time.Duration
	// Problem says why it could not be read.
	Problem string
	// Authority and Own tell a CA, and the one in the caller's kubeconfig, from the control plane's leaves.
	Authority, Own bool
}

func (s *Snapshot) all(kind string) (found []*Component) {
	for _, c := range s.Components {
		if c.Kind == kind {
			found = append(found, c)
		}
	}
	return found
}

// measured returns the components of a kind whose metrics were read.
func (s *Snapshot) measured(kind string) (found []*Component) {
	for _, c := range s.all(kind) {
		if c.After != nil {
			found = append(found, c)
		}
	}
	return found
}

func (c *Component) String() string { return c.Kind + " on " + c.Node }

// rise is by how much a counter grew between the two readings.
func (c *Component) rise(name string, labels ...string) float64 {
	return max(c.After.Sum(name, labels...)-c.Before.Sum(name, labels...), 0)
}

// mean is the average of what a histogram of seconds took in between the two readings, or 0.
func (c *Component) mean(name string, labels ...string) time.Duration {
	return seconds(c.rise(name+"_sum", labels...) / max(c.rise(name+"_count", labels...), 1))
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

func unixTime(s float64) time.Time { return time.Unix(int64(s), 0) }
