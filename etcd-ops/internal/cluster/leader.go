package cluster

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// HandOver moves the leadership from the leader to the healthy voter that is furthest ahead.
func (c *Cluster) HandOver(ctx context.Context, state *State, leader *Member) error {
	others := state.Select(func(m *Member) bool { return m.Healthy && !m.Learner && m != leader })
	if len(others) == 0 {
		return fmt.Errorf("no healthy member can take the leadership from %s", leader)
	}
	next := slices.MaxFunc(others, func(a, b *Member) int { return cmp.Compare(a.AppliedIndex, b.AppliedIndex) })
	c.Say("moving the leadership from %s to %s", leader, next)
	if _, err := Ask(ctx, c, leader.Conn.MoveLeader, &pb.MoveLeaderRequest{TargetID: uint64(next.ID)}); err != nil {
		return fmt.Errorf("moving the leadership from %s to %s: %w", leader, next, err)
	}
	return nil
}
