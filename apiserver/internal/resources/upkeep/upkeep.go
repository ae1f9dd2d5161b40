// Package upkeep keeps in place what every cluster has: the system namespaces and priority classes, the default
// ServiceCIDR, and the kubernetes Service with the live apiservers as its endpoints.
//
// Every apiserver does all of it, without a leader: each chore looks at what is there, and writes only what differs.
package upkeep

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"kermo.dev/apiserver/internal/rest"
)

// Cluster says what the kubernetes Service looks like, and where this server is.
type Cluster struct {
	// Ranges are those of Services' addresses, the primary one first.
	Ranges []netip.Prefix
	// Address and Port are this server's endpoint. With the zero Address, the endpoints are left alone.
	Address netip.Addr
	Port    int32
	// NodePort is the Service's node port, or 0.
	NodePort int32
}

// Upkeep runs the chores.
type Upkeep struct {
	registry *rest.Registry
	cluster  Cluster
	log      *zap.Logger
	chores   []*chore
	mismatch sync.Once // the warning that the flags and the default ServiceCIDR differ

	// presence orders the renewals of this server's lease and its withdrawal.
	presence  sync.Mutex
	withdrawn bool
	// listed are the addresses of the servers that held a lease when last read.
	listed atomic.Pointer[[]string]
}

type chore struct {
	name  string
	every time.Duration
	do    func(context.Context) error
	// optional chores can fail for reasons that only the API can mend, so readiness asks only that they were tried.
	optional bool
	// unready is why the chore keeps the server from being ready, until it has once been done.
	unready atomic.Pointer[error]
}

// New returns the upkeep of a cluster. repair mends the records of Services' addresses and ports.
func New(registry *rest.Registry, cluster Cluster, repair func(context.Context) error, log *zap.Logger) *Upkeep {
	u := &Upkeep{registry: registry, cluster: cluster, log: log}
	u.listed.Store(new([]string))
	u.chores = []*chore{
		{name: "creating the system namespaces", every: time.Minute, do: u.namespaces},
		{name: "creating the system priority classes", every: 10 * time.Minute, do: u.priorityClasses},
		{name: "creating the kubernetes Service", every: 10 * time.Second, do: u.service, optional: true},
		{name: "repairing the records of cluster IPs and node ports", every: time.Minute, do: repair},
	}
	if cluster.Address.IsValid() {
		u.chores = append(u.chores, &chore{name: "listing this server in the kubernetes Service", every: leaseRenewal, do: u.announce})
	}
	for _, c := range u.chores {
		c.unready.Store(new(errors.New("not yet done")))
	}
	return u
}

// Run does the chores until ctx ends.
func (u *Upkeep) Run(ctx context.Context) {
	var running sync.WaitGroup
	for _, c := range u.chores {
		running.Go(func() { u.repeat(ctx, c) })
	}
	running.Go(func() { u.watchPeers(ctx) })
	running.Wait()
}

func (u *Upkeep) repeat(ctx context.Context, c *chore) {
	const firstRetry = 50 * time.Millisecond
	retry := firstRetry
	for {
		attempt, cancel := context.WithTimeout(ctx, 30*time.Second)
		err := c.do(attempt)
		cancel()
		pause := c.every
		switch {
		case ctx.Err() != nil:
			return
		case err == nil:
			retry = firstRetry
		default:
			u.log.Warn("Failed at "+c.name, zap.Error(err))
			pause, retry = retry, min(2*retry, 10*time.Second)
		}
		if err == nil || c.optional {
			c.unready.Store(nil)
		} else if c.unready.Load() != nil {
			c.unready.Store(&err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// Ready returns nil once every chore has been done for the first time.
func (u *Upkeep) Ready(context.Context) error {
	for _, c := range u.chores {
		if err := c.unready.Load(); err != nil {
			return fmt.Errorf("%s: %w", c.name, *err)
		}
	}
	return nil
}
