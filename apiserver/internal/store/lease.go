package store

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// A lease serves many keys, since granting one is a write of its own. It serves a bounded number,
// since etcd deletes all of them in one transaction.
const (
	maxLeaseReuse = time.Minute
	maxLeaseKeys  = 1000
)

type sharedLease struct {
	id         clientv3.LeaseID
	reuseUntil time.Time
	keys       int
}

// lease returns a lease that ends no sooner than ttl from now, and at most a twentieth later.
func (s *Store) lease(ctx context.Context, ttl time.Duration) (clientv3.LeaseID, error) {
	if ttl <= 0 {
		return clientv3.NoLease, nil
	}
	s.leaseMu.Lock()
	defer s.leaseMu.Unlock()
	now := time.Now()
	if held := s.leases[ttl]; held != nil && now.Before(held.reuseUntil) && held.keys < maxLeaseKeys {
		held.keys++
		return held.id, nil
	}
	reuse := min(ttl/20, maxLeaseReuse).Truncate(time.Second)
	granted, err := s.client.Grant(ctx, int64((ttl+reuse+time.Second-1)/time.Second))
	if err != nil {
		return clientv3.NoLease, err
	}
	s.leases[ttl] = &sharedLease{id: granted.ID, reuseUntil: now.Add(reuse), keys: 1}
	return granted.ID, nil
}

func (s *Store) forgetLease(ttl time.Duration) {
	if ttl <= 0 {
		return
	}
	s.leaseMu.Lock()
	defer s.leaseMu.Unlock()
	delete(s.leases, ttl)
}
