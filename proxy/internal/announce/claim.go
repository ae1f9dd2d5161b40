package announce

import (
	"bytes"
	"net"
	"time"
)

// Time is counted in ticks that were served, so a node that stalls does not mistake that for the others' silence.
const (
	tick = 250 * time.Millisecond

	announceEvery = 8  // the holder says so
	checkEvery    = 40 // and asks whether a host that never says so has the address too
	suspectAfter  = 12 // of silence, the others start asking
	leastAsked    = 4  // questions without an answer before a node takes over
	mostStrikes   = 8  // answers of a rival after which it is clear that it will not yield
)

// A step is what a claim wants done.
type step int

const (
	wait step = iota
	ask
	take // and then announce
	announce
	release // and tell the others
)

// A claim is one node's part in deciding who holds one address.
type claim struct {
	held bool
	// stagger is how many more questions this node asks. It differs by node and address, which spreads the addresses.
	stagger int

	quiet   int // ticks since another was heard to hold the address, or since this node took it
	strikes int
	rival   bool // one was heard since the last tick
	beaten  bool
}

// newClaim asks at once: nobody may have held the address yet.
func newClaim(held bool, stagger int) claim {
	if held {
		return claim{held: true, stagger: stagger, quiet: -1}
	}
	return claim{stagger: stagger, quiet: suspectAfter}
}

// heard notes that the host with the hardware address other holds the address. Of two holders, the lower stays.
func (c *claim) heard(other, own net.HardwareAddr) {
	if !c.held {
		c.quiet = 0
		return
	}
	c.rival = true
	c.beaten = c.beaten || bytes.Compare(other, own) < 0
}

// left notes that the holder has let go.
func (c *claim) left() {
	if !c.held {
		c.quiet = max(c.quiet, suspectAfter)
	}
}

// next is called once a tick.
func (c *claim) next(fit bool) step {
	c.quiet++
	if !c.held {
		switch {
		case !fit:
			c.quiet = min(c.quiet, suspectAfter)
		case c.quiet > suspectAfter+leastAsked+c.stagger:
			*c = claim{held: true, stagger: c.stagger}
			return take
		case c.quiet > suspectAfter:
			return ask
		}
		return wait
	}
	rival := c.rival
	if c.rival = false; rival {
		c.strikes++
	} else if c.quiet%checkEvery == checkEvery-2 {
		c.strikes = 0
	}
	switch {
	case !fit || c.beaten || c.strikes >= mostStrikes:
		*c = claim{stagger: c.stagger}
		return release
	case rival:
		c.quiet = checkEvery - 2 // ask again, and then win back the clients that the rival has turned
		return announce
	case c.quiet%checkEvery == checkEvery-1:
		return ask
	case c.quiet%announceEvery == 0:
		return announce
	}
	return wait
}
