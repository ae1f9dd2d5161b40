// Package backend says what the proxy asks of a packet filter.
package backend

import (
	"context"
	"hash/fnv"
	"net/netip"

	"kermo.dev/proxy/internal/service"
)

// A Backend renders the front ends of one address family. Its first Commit replaces at once whatever an
// earlier proxy left, and its rules outlive the process.
type Backend interface {
	// Update notes a change. It does not touch the kernel.
	Update(service.Change)
	// Commit applies what was noted. After an error, the next Commit writes everything.
	Commit(context.Context) error
	// Verify returns an error if the kernel's rules were tampered with, and then the next Commit writes
	// everything. It is called every second, and with thorough set once a sync period.
	Verify(ctx context.Context, thorough bool) error
}

// Host holds the settings that all front ends of a family share.
type Host struct {
	IPv6 bool
	// Mark is the packet mark that asks for masquerading.
	Mark uint32
	// Pods' packets are known by their source, or by the interface that they arrive on, or not at all.
	PodRange        netip.Prefix
	PodInterface    string
	InterfacePrefix bool // PodInterface is the start of the interfaces' names
	// NodePortRanges holds those of the node's addresses that serve node ports.
	NodePortRanges     []netip.Prefix
	LocalhostNodePorts bool
}

// AffinityID identifies a target of a Service's port. It is the same for all front ends of that port, and
// after a restart, so that a client keeps its target over both.
func AffinityID(f *service.Frontend, target service.Target) uint64 {
	return Hash(f.Service.String() + ":" + f.PortName + "@" + target.String())
}

// Hash gives objects in the kernel short names that stay the same from run to run.
func Hash(text string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(text))
	return h.Sum64()
}
