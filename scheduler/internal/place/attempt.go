package place

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"kermo.dev/scheduler/internal/volumes"
)

// An attempt is one pod's view of the cluster. It reads counters live, so it stays true while pods
// are attached and detached.
type attempt struct {
	*Cluster
	*demands
	pod     *Pod
	shape   *Shape
	profile *Profile

	obstacle   string // why no node can do, if the pod alone tells
	storage    *volumes.Request
	bonds      bonds
	hardSpread []spread
	soft       []spread          // see softSpread
	present    []*image          // those of the pod's images that some node has
	allowances map[*budget]int32 // see allowance
}

func (c *Cluster) newAttempt(p *Pod) *attempt {
	c.trimCounters()
	s := p.shape
	a := &attempt{Cluster: c, demands: c.demandsOf(s), pod: p, shape: s, profile: s.profile, bonds: c.bondsOf(s)}
	if a.profile.Filters[PodTopologySpread] {
		a.hardSpread = c.spreadsOf(s, true)
	}
	if len(s.claims) > 0 && a.profile.usesClaims() {
		var err error
		if a.storage, err = c.Storage.Request(s.claims, a.profile.Filters[VolumeBinding]); err != nil {
			a.obstacle = err.Error()
		}
	}
	if len(s.pod.Spec.ResourceClaims) > 0 {
		a.obstacle = "the pod has resourceClaims, and this scheduler does not support dynamic resource allocation"
	}
	if s.invalid != nil {
		a.obstacle = "the pod has a selector that cannot be read: " + s.invalid.Error()
	}
	for _, name := range a.demands.images {
		if i := c.images[name]; i != nil && a.profile.Weights[ImageLocality] > 0 {
			a.present = append(a.present, i)
		}
	}
	return a
}

func (p *Profile) usesClaims() bool {
	return p.Filters[VolumeRestrictions] || p.Filters[NodeVolumeLimits] || p.Filters[VolumeBinding] || p.Filters[VolumeZone]
}

// softSpread is made on demand: a pod that is pinned to one node never needs it.
func (a *attempt) softSpread() []spread {
	if a.soft == nil && a.profile.Weights[PodTopologySpread] > 0 {
		a.soft = a.spreadsOf(a.shape, false)
	}
	return a.soft
}

// A Verdict is the outcome of trying to place a pod.
type Verdict struct {
	// Node is where the pod should go, and Volumes what must be bound first. If it is empty,
	// Message says why, in the form that upstream's FailedScheduling events have.
	Node    string
	Volumes volumes.Plan
	Message string
	// Nominated is the node on which the pod will fit once Victims, or earlier victims, are gone.
	Nominated string
	Victims   []*Pod
	// Outranked are the pods of lower priority that lose their nomination to that node.
	Outranked []*Pod
}

// Choose finds a best node for a pod that has a profile and no node. It changes nothing: the caller
// follows it with Place or Nominate.
func (c *Cluster) Choose(p *Pod) Verdict {
	s := p.shape
	if p.nominated == nil && s.refusal != nil && s.refusedAt == c.generation {
		return *s.refusal
	}
	a := c.newAttempt(p)
	if a.obstacle != "" {
		return Verdict{Message: fmt.Sprintf("0/%d nodes are available: %s.", c.nodeCount, a.obstacle)}
	}
	if n := a.best(); n != nil {
		v := Verdict{Node: n.name}
		if a.storage != nil {
			v.Volumes, _ = a.storage.Bind(n.asObject(&c.probe))
		}
		return v
	}
	v := Verdict{Message: a.diagnose()}
	a.preempt(&v)
	if p.nominated == nil && v.Nominated == "" {
		s.refusal, s.refusedAt = new(v), c.generation
	}
	return v
}

func (a *attempt) best() *node {
	if n := a.pod.nominated; n != nil && a.fits(n, nil) {
		return n
	}
	candidates := a.feasible()
	switch len(candidates) {
	case 0:
		return nil
	case 1:
		return candidates[0].node
	}
	scale := a.measure(candidates)
	var best *node
	var bestRank int64
	for i := range candidates {
		x := &candidates[i]
		if r := rank(a.scores(x, &scale).total(), x.node); best == nil || r > bestRank {
			best, bestRank = x.node, r
		}
	}
	return best
}

// rank orders nodes by score, and those of one score by how few pods they have. Without that, small
// pods would pile up on one large node until its score dropped by a whole point.
func rank(score int64, n *node) int64 { return score<<16 - int64(min(len(n.pods), 1<<16-1)) }

// feasible returns candidates that together stand for exactly the nodes on which the pod fits.
func (a *attempt) feasible() []candidate {
	a.candidates = a.candidates[:0]
	if a.pinned != nil && a.profile.Filters[NodeAffinity] {
		for _, name := range a.pinned {
			if n := a.nodesByName[name]; n != nil {
				a.consider(n, 1)
			}
		}
	} else if r := a.ranking(); r != nil {
		a.considerRanked(r)
	} else {
		for _, n := range a.nodes {
			a.consider(n, 1)
		}
	}
	return a.candidates
}

func (a *attempt) consider(n *node, standsFor int) {
	if a.fits(n, nil) {
		a.candidates = append(a.candidates, candidate{node: n, standsFor: standsFor})
	}
}

// diagnose counts the nodes by the first rule that each fails.
func (a *attempt) diagnose() string {
	if a.nodeCount == 0 {
		return "no nodes available to schedule pods"
	}
	nodes := map[string]int{}
	var f findings
	for _, n := range a.nodes {
		f.list = f.list[:0]
		a.fits(n, &f)
		for _, x := range f.list {
			nodes[x.Summary]++
		}
	}
	var parts []string
	for _, summary := range slices.Sorted(maps.Keys(nodes)) {
		parts = append(parts, fmt.Sprintf("%d %s", nodes[summary], summary))
	}
	return fmt.Sprintf("0/%d nodes are available: %s.", a.nodeCount, strings.Join(parts, ", "))
}
