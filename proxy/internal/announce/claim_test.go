package announce

import (
	"math/rand/v2"
	"net"
	"testing"
	"time"
)

// A peer is a host on a simulated link. Its kernel answers for the address whether or not netd runs.
type peer struct {
	claim
	mac                 net.HardwareAddr
	cut, stopped, unfit bool
}

type segment []*peer

func newSegment(random *rand.Rand) (s segment) {
	for _, i := range random.Perm(2 + random.IntN(5)) {
		s = append(s, &peer{claim: newClaim(false, random.IntN(staggers)), mac: net.HardwareAddr{byte(i)}})
	}
	return s
}

func (s segment) run(ticks int) {
	for range ticks {
		for _, p := range s {
			if p.stopped {
				continue
			}
			step := p.next(!p.unfit)
			for _, other := range s {
				switch {
				case other == p || other.cut || p.cut:
				case step == ask && other.held:
					p.heard(other.mac, p.mac)
				case other.stopped:
				case step == take || step == announce:
					other.heard(p.mac, other.mac)
				case step == release:
					other.left()
				}
			}
		}
	}
}

func (s segment) holder(t *testing.T, when string) *peer {
	t.Helper()
	var holders []*peer
	for _, p := range s {
		if p.held && !p.cut {
			holders = append(holders, p)
		}
	}
	if len(holders) != 1 {
		t.Fatalf("%s, %d of %d nodes hold the address", when, len(holders), len(s))
	}
	return holders[0]
}

func TestOneNodeHoldsTheAddress(t *testing.T) {
	const second = int(time.Second / tick)
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		s := newSegment(random)
		s.run(3 * second)
		first := s.holder(t, "at the start")

		first.stopped = true
		s.run(30 * second)
		first.claim, first.stopped = newClaim(true, first.stagger), false
		s.run(random.IntN(30 * second))
		if s.holder(t, "after a restart of netd") != first {
			t.Fatal("a restart of netd moved the address")
		}

		first.cut = true
		s.run(6 * second)
		s.holder(t, "after a cut")
		first.cut, first.stopped = false, random.IntN(2) == 0
		s.run(20 * second)
		s.holder(t, "after the holder has come back")

		first.stopped = false
		s.holder(t, "before a hand-over").unfit = true
		s.run(3 * second)
		if s.holder(t, "after a hand-over").unfit {
			t.Fatal("a node that is unfit holds the address")
		}
	}
}
