package space

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"kermo.dev/etcd-ops/internal/cluster"
)

// DefaultQuota is etcd's.
const DefaultQuota = 2 << 30

// A Recovery is what Recover did.
type Recovery struct {
	CompactedTo   int64    `json:"compactedTo"`
	Defragmented  []Shrink `json:"defragmented"`
	AlarmsCleared int      `json:"alarmsCleared"`
}

// ErrFull says that the objects themselves fill the quota.
var ErrFull = errors.New("etcd is full of live data")

// Recover drops all history, defragments, and clears the NOSPACE alarm if that made room. It writes no key, and
// may be run again after an interruption. quota stands in for members that do not tell theirs.
func Recover(ctx context.Context, c *cluster.Cluster, quota int64) (r Recovery, err error) {
	state, err := c.Survey(ctx)
	if err != nil {
		return r, err
	}
	leader, err := state.Leader()
	if err != nil {
		return r, err
	}
	serving := leaderLast(state.Select(func(m *cluster.Member) bool { return m.Healthy && !m.Learner }))
	r.CompactedTo = leader.Revision
	c.Say("compacting to revision %d", r.CompactedTo)
	for _, m := range serving {
		// Each call returns once that member has freed its pages, also when it says "already compacted".
		_, err := cluster.AskWithin(ctx, workLimit, m.Conn.Compact, &pb.CompactionRequest{Revision: r.CompactedTo, Physical: true})
		if err != nil && !errors.Is(err, rpctypes.ErrGRPCCompacted) {
			return r, fmt.Errorf("compacting %s: %w", m, err)
		}
	}
	if !state.OutOfSpace() {
		r.Defragmented, err = Defragment(ctx, c, func(*cluster.State, *cluster.Member) bool { return true })
		return r, err
	}

	// No write succeeds anyway, so a member that is down must not keep the others from being mended.
	var full error
	for _, m := range serving {
		shrink, err := rewrite(ctx, c, m)
		if err != nil {
			return r, err
		}
		r.Defragmented = append(r.Defragmented, shrink)
		// With less room than this, the alarm would be back in moments.
		if limit := cmp.Or(m.Quota, quota); limit > 0 && shrink.After > limit/100*95 {
			full = fmt.Errorf("%w: %s holds %s of its quota of %s", ErrFull, m, Size(shrink.After), Size(limit))
		}
	}
	if full != nil {
		return r, explain(ctx, full, leader)
	}
	r.AlarmsCleared, err = disarm(ctx, c, leader)
	return r, err
}

func explain(ctx context.Context, full error, from *cluster.Member) error {
	uses, err := Usage(ctx, from)
	if err != nil {
		return errors.Join(full, err)
	}
	var largest []string
	for _, use := range uses[:min(len(uses), 3)] {
		largest = append(largest, fmt.Sprintf("%s (%d objects, %s)", use.Type, use.Objects, Size(use.Bytes)))
	}
	return fmt.Errorf("%w. The largest types are %s: delete objects, or raise etcd's --quota-backend-bytes", full, strings.Join(largest, ", "))
}

func disarm(ctx context.Context, c *cluster.Cluster, via *cluster.Member) (cleared int, err error) {
	raised, err := cluster.Ask(ctx, c, via.Conn.Alarm, &pb.AlarmRequest{Action: pb.AlarmRequest_GET, Alarm: pb.AlarmType_NOSPACE})
	if err != nil {
		return 0, fmt.Errorf("listing the alarms: %w", err)
	}
	for _, alarm := range raised.Alarms {
		request := &pb.AlarmRequest{Action: pb.AlarmRequest_DEACTIVATE, MemberID: alarm.MemberID, Alarm: pb.AlarmType_NOSPACE}
		if _, err := cluster.Ask(ctx, c, via.Conn.Alarm, request); err != nil {
			return cleared, fmt.Errorf("clearing the NOSPACE alarm: %w", err)
		}
		cleared++
	}
	return cleared, nil
}
