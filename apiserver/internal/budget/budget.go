// Package budget bounds the memory that request bodies take, while they arrive and while they are decoded.
//
// Each of the two has a pool. Bytes that arrive are held at the client's pace, so a request that finds no room for
// them is refused at once. Decoding ends by itself, so a request waits for room there. It holds nothing of that pool
// while it waits, so waits cannot form a cycle.
//
// No user may hold more of a pool than is left for the others, except with a single request. Small requests and
// system:masters are not counted.
package budget

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/apiserver/pkg/authentication/user"
)

const (
	// DefaultMiB is about the least size at which the largest objects that etcd can store fit.
	DefaultMiB = 128
	// FreeBytes of each body are not counted. The seats of flow control bound their sum.
	FreeBytes = 64 << 10
	// freeCost is what decoding may take without being counted.
	freeCost    = 1 << 20
	longestWait = 15 * time.Second
)

// Budget is the memory for all bodies of one server.
type Budget struct {
	mostCost int64 // of one body

	mu                 sync.Mutex // guards what follows
	arriving, decoding pool
	waiting            []*waiter // for decoding, oldest first
}

// New returns a budget of that many bytes for decoding, and a quarter as many for bodies as they arrive.
func New(bytes int64) *Budget {
	return &Budget{
		mostCost: bytes / 4 * 3,
		arriving: pool{free: bytes / 4, held: map[string]int64{}},
		decoding: pool{free: bytes, held: map[string]int64{}},
	}
}

type pool struct {
	free int64
	held map[string]int64 // by owner
}

func (p *pool) take(owner string, n int64) bool {
	held := p.held[owner]
	if n > p.free || held > 0 && held+n > p.free-n {
		return false
	}
	p.free, p.held[owner] = p.free-n, held+n
	return true
}

func (p *pool) give(owner string, n int64) {
	p.free += n
	if p.held[owner] -= n; p.held[owner] == 0 {
		delete(p.held, owner)
	}
}

type waiter struct {
	owner   string
	cost    int64
	granted chan struct{}
}

// A Claim is what one request holds. It is not for concurrent use. The zero Claim has no budget, and allows everything.
type Claim struct {
	budget      *Budget
	user        user.Info
	bytes, cost int64
}

// Claim begins a request's claim, which must be released. The user may be nil.
func (b *Budget) Claim(u user.Info) Claim { return Claim{budget: b, user: u} }

// Limited reports whether the claim has a budget.
func (c *Claim) Limited() bool { return c.budget != nil }

// owner is whose share the claim counts against. Whoever has a namespace can make any number of service accounts,
// so those of a namespace are one owner.
func (c *Claim) owner() string {
	if c.user == nil {
		return user.Anonymous
	}
	name := c.user.GetName()
	if strings.HasPrefix(name, serviceaccount.ServiceAccountUsernamePrefix) {
		return name[:strings.LastIndexByte(name, ':')] + ":*"
	}
	return name
}

func (c *Claim) exempt() bool {
	return c.budget == nil || c.user != nil && slices.Contains(c.user.GetGroups(), user.SystemPrivilegedGroup)
}

// Hold raises the bytes that the request keeps of its body to total, or refuses with 429.
func (c *Claim) Hold(total int) error {
	more := int64(total) - FreeBytes - c.bytes
	if more <= 0 || c.exempt() {
		return nil
	}
	c.budget.mu.Lock()
	defer c.budget.mu.Unlock()
	if !c.budget.arriving.take(c.owner(), more) {
		return c.noRoom("under way")
	}
	c.bytes += more
	return nil
}

// Decode waits until there is room to decode a body of that cost, along with the stored object that it changes. It
// replaces what an earlier call took. A body that costs too much gets 413, whoever sent it; a stored object is never
// the reason. If ctx has a deadline, the wait ends well before that with 429.
func (c *Claim) Decode(ctx context.Context, body, stored int64) error {
	b := c.budget
	if b == nil || body+stored <= max(freeCost, c.cost) && body <= b.mostCost {
		return nil
	}
	if body > b.mostCost {
		return apierrors.NewRequestEntityTooLargeError(fmt.Sprintf(
			"the body has too many items: decoding it could take %d MiB of memory, and the limit is %d MiB (3/4 of --body-memory-mib)", body>>20, b.mostCost>>20))
	}
	if c.exempt() {
		return nil
	}
	c.Decoded()
	w := &waiter{owner: c.owner(), cost: min(body+stored, b.mostCost), granted: make(chan struct{})}
	b.mu.Lock()
	b.waiting = append(b.waiting, w)
	b.grant("")
	b.mu.Unlock()

	var givenUp <-chan time.Time
	if deadline, ok := ctx.Deadline(); ok {
		givenUp = time.After(min(longestWait, time.Until(deadline)/2))
	}
	select {
	case <-w.granted:
	case <-givenUp:
	case <-ctx.Done():
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if at := slices.Index(b.waiting, w); at >= 0 {
		b.waiting = slices.Delete(b.waiting, at, at+1)
		return c.noRoom("being decoded")
	}
	c.cost = w.cost
	return nil
}

// grant starts the waiters for which there is room. Those of the owner who has just had a turn come last.
func (b *Budget) grant(last string) {
	for _, late := range []bool{false, true} {
		b.waiting = slices.DeleteFunc(b.waiting, func(w *waiter) bool {
			if (w.owner == last) != late || !b.decoding.take(w.owner, w.cost) {
				return false
			}
			close(w.granted)
			return true
		})
	}
}

func (c *Claim) noRoom(doing string) error {
	return apierrors.NewTooManyRequests(fmt.Sprintf(
		"too many large request bodies are %s, and %q has no more memory for this one (--body-memory-mib): try again later", doing, c.owner()), 1)
}

// Decoded gives back what Decode took.
func (c *Claim) Decoded() {
	if c.cost == 0 {
		return
	}
	c.budget.mu.Lock()
	defer c.budget.mu.Unlock()
	c.budget.decoding.give(c.owner(), c.cost)
	c.cost = 0
	c.budget.grant(c.owner())
}

// Release gives back everything.
func (c *Claim) Release() {
	if c.Decoded(); c.bytes == 0 {
		return
	}
	c.budget.mu.Lock()
	defer c.budget.mu.Unlock()
	c.budget.arriving.give(c.owner(), c.bytes)
	c.bytes = 0
}
