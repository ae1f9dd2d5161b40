package store

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.uber.org/zap"
)

// compact drops, every interval, the history that is older than one interval, until ctx ends.
//
// It writes no key to agree with other apiservers: compacting twice does no harm, and an etcd that
// is out of space accepts no write just when it needs compaction most.
func (s *Store) compact(ctx context.Context, interval time.Duration) {
	if interval <= 0 {
		return
	}
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	var earlier int64
	for {
		present, err := s.Revision(ctx)
		if err == nil && 0 < earlier && earlier <= present {
			err = s.compactTo(ctx, earlier)
		}
		if err != nil && ctx.Err() == nil {
			s.log.Warn("cannot compact etcd; trying again later", zap.Error(err))
		}
		earlier = present
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
	}
}

func (s *Store) compactTo(ctx context.Context, revision int64) error {
	ctx, done := begin(ctx, "compact", "")
	defer done()
	if _, err := s.client.Compact(ctx, revision); err != nil && !errors.Is(err, rpctypes.ErrCompacted) {
		return err
	}
	return nil
}
