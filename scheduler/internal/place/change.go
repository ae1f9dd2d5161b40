package place

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/scheduler/internal/volumes"
)

type changeKind uint8

const (
	placementChanged changeKind = iota // of nodes or the pods on them
	namespaceChanged
	selectorChanged
	storageChanged
)

// A Change is something that happened to the cluster and may let a waiting pod fit.
type Change struct {
	kind       changeKind
	node       *node  // that may take more than before
	topology   bool   // the node came, went, or changed its labels or taints
	left, came *Shape // of a pod that left or came to some node

	namespace, claim string
}

// An Audience is a class of shapes. Most changes can help only the pods of a small one.
type Audience uint8

// The audiences.
const (
	Everyone  Audience = iota
	Followers          // may be let in by another pod's arrival: they have required affinity or a hard spread
	Claimants          // use volume claims
	AudienceCount
)

// Audience returns the audience outside which the change helps no pod.
func (change Change) Audience() Audience {
	switch {
	case change.kind == storageChanged:
		return Claimants
	case change.kind == selectorChanged, change.kind == placementChanged && change.node == nil && change.left == nil:
		return Followers
	}
	return Everyone
}

// In reports whether a shape that has a profile belongs to an audience.
func (s *Shape) In(audience Audience) bool {
	switch spec := &s.pod.Spec; audience {
	case Followers:
		return slices.ContainsFunc(spec.TopologySpreadConstraints, isHard) || slices.ContainsFunc(s.profile.DefaultSpread, isHard) ||
			spec.Affinity != nil && spec.Affinity.PodAffinity != nil && len(spec.Affinity.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution) > 0
	case Claimants:
		return len(s.claims) > 0
	default:
		return true
	}
}

func isHard(t corev1.TopologySpreadConstraint) bool {
	return t.WhenUnsatisfiable == corev1.DoNotSchedule
}

func (c *Cluster) record(change Change) {
	c.generation++
	c.changes = append(c.changes, change)
}

// TakeChanges returns the changes since the last call. They are good until the cluster next changes.
func (c *Cluster) TakeChanges() []Change {
	changes := c.changes
	c.changes = c.changes[:0]
	return changes
}

// Helps reports whether a change could let a pod fit, or preempt, that could do neither before. The
// answer is the same for all pods of a shape that are not nominated.
//
// A change that reaches one node is simply tried out there. One that reaches whole domains helps
// if a rule of the pod is about it.
func (c *Cluster) Helps(change Change, p *Pod) bool {
	s := p.shape
	switch change.kind {
	case storageChanged:
		return slices.ContainsFunc(s.claims, func(claim volumes.Claim) bool {
			return change.claim == "" || claim.Namespace == change.namespace && claim.Name == change.claim
		})
	case selectorChanged:
		return change.namespace == p.Namespace && len(s.pod.Spec.TopologySpreadConstraints) == 0 &&
			slices.ContainsFunc(s.profile.DefaultSpread, isHard)
	case namespaceChanged:
		for _, t := range c.terms {
			if t.kind != prefers && t.target.readsNamespaceLabels() {
				return true
			}
		}
		return false
	}
	if change.came != nil && c.isDrawnBy(s, change.came) || change.left != nil && c.isHeldOffBy(s, change.left) {
		return true
	}
	n := change.node
	if n == nil {
		return false
	}
	a := c.newAttempt(p)
	switch {
	case a.obstacle != "":
		return false
	case n == p.nominated, change.topology && len(a.hardSpread)+len(a.bonds.join)+len(a.bonds.avoid)+len(a.bonds.avoidedBy) > 0:
		return true
	}
	return a.fits(n, nil) || a.mayPreempt() && a.evictionOn(n) != nil
}

// isDrawnBy reports whether a pod of the other shape may open a domain: by being the partner that
// s needs, or by raising the emptiest domain of a spread.
func (c *Cluster) isDrawnBy(s, other *Shape) bool {
	if partners := c.demandsOf(s).partners; partners != nil && c.matches(partners, other) {
		return true
	}
	return slices.ContainsFunc(c.spreadRules(s), func(rule spreadRule) bool { return rule.hard && c.matches(rule.target, other) })
}

// isHeldOffBy reports whether a pod of the other shape may close nodes other than its own to s.
func (c *Cluster) isHeldOffBy(s, other *Shape) bool {
	avoids := func(x, y *Shape) bool {
		return slices.ContainsFunc(x.terms, func(t *term) bool { return t.kind == mustAvoid && c.matches(t.target, y) })
	}
	sharesClaim := slices.ContainsFunc(s.claims, func(claim volumes.Claim) bool { return slices.Contains(other.claims, claim) })
	return sharesClaim || avoids(s, other) || avoids(other, s) || c.isDrawnBy(s, other)
}
