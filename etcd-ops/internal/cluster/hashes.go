package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// ErrCompacting says that hashes cannot be compared just now.
var ErrCompacting = errors.New("a compaction is under way")

// Outvoted returns those of the compared members that no majority of them agrees with.
func Outvoted(byHash map[uint32][]*Member) (members []*Member) {
	compared := 0
	for _, group := range byHash {
		compared += len(group)
	}
	for _, group := range byHash {
		if len(group) <= compared/2 {
			members = append(members, group...)
		}
	}
	return members
}

// CompareHashes groups the healthy voters by their hash of the keys up to one revision. There must be one group.
func (c *Cluster) CompareHashes(ctx context.Context, state *State) (byHash map[uint32][]*Member, err error) {
	leader, err := state.Leader()
	if err != nil {
		return nil, err
	}
	byHash = map[uint32][]*Member{}
	var first *pb.HashKVResponse
	for _, m := range state.Select(func(m *Member) bool { return m.Healthy && !m.Learner }) {
		// A linearizable read returns once the member has caught up with the leader's revision.
		if _, err := Ask(ctx, c, m.Conn.Range, &pb.RangeRequest{Key: []byte("health")}); err != nil {
			return nil, fmt.Errorf("waiting for %s: %w", m, err)
		}
		answer, err := AskWithin(ctx, 5*time.Minute, m.Conn.HashKV, &pb.HashKVRequest{Revision: leader.Revision})
		if errors.Is(err, rpctypes.ErrGRPCCompacted) {
			return nil, ErrCompacting
		} else if err != nil {
			return nil, fmt.Errorf("hashing %s: %w", m, err)
		}
		if first = cmp.Or(first, answer); first.CompactRevision != answer.CompactRevision {
			return nil, ErrCompacting
		}
		byHash[answer.Hash] = append(byHash[answer.Hash], m)
	}
	return byHash, nil
}
