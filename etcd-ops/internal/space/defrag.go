package space

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"kermo.dev/etcd-ops/internal/cluster"
)

const (
	workLimit   = 30 * time.Minute // for one member's compaction or defragmentation
	settleLimit = time.Minute      // for a member to serve again afterwards
)

// A Shrink is one member's defragmentation.
type Shrink struct {
	Member string `json:"member"`
	Before int64  `json:"beforeBytes"`
	After  int64  `json:"afterBytes"`
}

// Defragment rewrites the files of the members that wanted accepts, and returns those that it did.
//
// A member serves nothing while it is rewritten. So one goes at a time, only while all voters are healthy, and
// the leader goes last, after handing over. wanted is asked again just before each member's turn.
func Defragment(ctx context.Context, c *cluster.Cluster, wanted func(*cluster.State, *cluster.Member) bool) ([]Shrink, error) {
	done, shrinks := map[cluster.ID]bool{}, []Shrink{}
	for patience := time.Duration(0); ; patience = settleLimit {
		var next *cluster.Member
		err := c.Until(ctx, patience, func(state *cluster.State) error {
			if slices.ContainsFunc(state.Voters(), func(m *cluster.Member) bool { return !m.Healthy }) {
				return fmt.Errorf("not defragmenting while a member is unhealthy: %s", state.Problems())
			}
			waiting := leaderLast(state.Select(func(m *cluster.Member) bool { return !m.Learner && !done[m.ID] && wanted(state, m) }))
			if next = nil; len(waiting) == 0 {
				return nil
			}
			if next = waiting[0]; next.Leader && len(state.Voters()) > 1 {
				return errors.Join(c.HandOver(ctx, state, next), errStillLeads)
			}
			return nil
		})
		if errors.Is(err, errStillLeads) && patience == 0 {
			continue
		}
		if err != nil || next == nil {
			return shrinks, err
		}
		shrink, err := rewrite(ctx, c, next)
		if err != nil {
			return shrinks, err
		}
		done[next.ID], shrinks = true, append(shrinks, shrink)
	}
}

var errStillLeads = errors.New("the last member has not given up the leadership")

func leaderLast(members []*cluster.Member) []*cluster.Member {
	if i := slices.IndexFunc(members, func(m *cluster.Member) bool { return m.Leader }); i >= 0 {
		return slices.Concat(members[:i], members[i+1:], members[i:i+1])
	}
	return members
}

func rewrite(ctx context.Context, c *cluster.Cluster, m *cluster.Member) (Shrink, error) {
	c.Say("defragmenting %s, which has %s", m, Size(m.Size))
	if _, err := cluster.AskWithin(ctx, workLimit, m.Conn.Defragment, &pb.DefragmentRequest{}); err != nil {
		return Shrink{}, fmt.Errorf("defragmenting %s, which needs %s of free disk: %w", m, Size(m.SizeInUse), err)
	}
	status, err := cluster.AskWithin(ctx, settleLimit, m.Conn.Status, &pb.StatusRequest{})
	if err != nil {
		return Shrink{}, fmt.Errorf("%s does not answer after its defragmentation: %w", m, err)
	}
	return Shrink{m.String(), m.Size, status.DbSize}, nil
}
