package agent

import (
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
)

func TestOnlyAHeldLeaseThatStandsStillIsFreed(t *testing.T) {
	var seen renewals
	now := time.Now()
	for i, look := range []struct {
		after           time.Duration
		version, holder string
		want            bool
	}{
		{0, "1", "cp1", false},
		{beat, "1", "cp1", false},
		{time.Hour, "2", "cp1", false},
		{unrenewedLimit, "2", "cp1", true},
		{0, "3", "", false},
		{time.Hour, "3", "", false},
		{0, "4", "cp2", false},
	} {
		now = now.Add(look.after)
		lease := &coordinationv1.Lease{Spec: coordinationv1.LeaseSpec{HolderIdentity: &look.holder}}
		lease.ResourceVersion = look.version
		if got := seen.stopped(lease, now); got != look.want {
			t.Errorf("look %d, at %+v: stopped is %v", i, look, got)
		}
	}
}
