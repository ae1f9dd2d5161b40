package agent

import (
	"context"
	"time"

	"go.uber.org/zap"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/staging/kube"
)

// A leader announces the address, and renews its Lease, at every beat.
const (
	unheardLimit   = 4 * beat
	unrenewedLimit = 2 * beat
)

// unseatSilent frees the Lease of a leader that has stopped doing both, until ctx ends.
//
// Waiting for the Lease to expire is too slow when that host led etcd too, since its last renewal may be
// seen only after etcd's election. A client with an open connection retransmits after 6.5 seconds and then
// not before 13, so the address must have moved by the first. Should the leader be alive after all, it
// gives the address up as soon as it hears the next.
func (c candidate) unseatSilent(ctx context.Context, conn *kube.Conn) {
	leases := kube.For[coordinationv1.Lease](conn).In(metav1.NamespaceSystem)
	var renewals renewals
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(beat / 2):
		}
		if time.Since(*c.heard.Load()) < unheardLimit {
			continue
		}
		asking, cancel := context.WithTimeout(ctx, unrenewedLimit)
		// A failure only leaves the Lease to expire, and the election reports it.
		if lease, err := leases.Get(asking, leaseName); err == nil && renewals.stopped(lease, time.Now()) {
			silent := *lease.Spec.HolderIdentity
			lease.Spec.HolderIdentity = new("")
			if _, err := leases.Update(asking, lease); err == nil {
				c.log.Info("freed the lease of a silent leader", zap.String("leader", silent))
			}
		}
		cancel()
	}
}

// renewals remembers when a Lease was first seen as it is now.
type renewals struct {
	version string
	since   time.Time
}

func (r *renewals) stopped(lease *coordinationv1.Lease, now time.Time) bool {
	if lease.ResourceVersion != r.version {
		r.version, r.since = lease.ResourceVersion, now
	}
	holder := lease.Spec.HolderIdentity
	return holder != nil && *holder != "" && now.Sub(r.since) >= unrenewedLimit
}
