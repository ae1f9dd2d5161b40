package resourcequota

import (
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// inFlight is how long after a charge its object may still be on its way into the store.
const inFlight = time.Second

// ledger remembers the recent charges of every quota.
type ledger struct {
	mu       sync.Mutex
	accounts map[types.UID]account
}

type account struct {
	resourceVersion string
	charges         []charge // oldest first
	// audited is when the caches were last found complete. That takes a list, so it is not done for every change.
	audited time.Time
}

type charge struct {
	at      time.Time
	amounts corev1.ResourceList
}

func recent(charges []charge, now time.Time) []charge {
	if i := slices.IndexFunc(charges, func(c charge) bool { return now.Sub(c.at) < inFlight }); i >= 0 {
		return charges[i:]
	}
	return nil
}

// note takes every rise in a quota's usage for a charge, and so all of it when the quota is first seen.
func (l *ledger) note(before, after *corev1.ResourceQuota, now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if after == nil {
		delete(l.accounts, before.UID)
		return
	}
	rises := corev1.ResourceList{}
	for name, used := range after.Status.Used {
		rise := used.DeepCopy()
		if before != nil {
			rise.Sub(before.Status.Used[name])
		}
		if rise.Sign() > 0 {
			rises[name] = rise
		}
	}
	a := l.accounts[after.UID]
	if a.resourceVersion, a.charges = after.ResourceVersion, recent(a.charges, now); len(rises) > 0 {
		a.charges = append(a.charges, charge{now, rises})
	}
	l.accounts[after.UID] = a
}

// read returns a quota's account as of now. Ok is false if the ledger is not at this version of the quota.
func (l *ledger) read(quota *corev1.ResourceQuota, now time.Time) (a account, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a = l.accounts[quota.UID]
	a.charges = recent(a.charges, now)
	return a, a.resourceVersion == quota.ResourceVersion
}

func (l *ledger) markAudited(quota *corev1.ResourceQuota, now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if a, ok := l.accounts[quota.UID]; ok {
		a.audited = now
		l.accounts[quota.UID] = a
	}
}
