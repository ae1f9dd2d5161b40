package place

import (
	"math"

	corev1 "k8s.io/api/core/v1"
	configv1 "k8s.io/kube-scheduler/config/v1"
)

// Each plugin scores a node from 0 to this, and its weight multiplies that.
const maxScore = 100

// A candidate is a node on which the pod fits, with the measures that become scores only in
// comparison with the other candidates.
type candidate struct {
	node      *node
	standsFor int // itself and the nodes that differ from it only by a worse load score

	taints, preference, crowding, attraction int64
}

// A scale is the range of each measure over all candidates.
type scale struct {
	mostTaints, mostPreference      int64
	leastCrowding, mostCrowding     int64
	leastAttraction, mostAttraction int64
}

// scores are weighted.
type scores struct{ taints, nodeAffinity, fit, spread, podAffinity, balance, images int64 }

func (s scores) total() int64 {
	return s.taints + s.nodeAffinity + s.fit + s.spread + s.podAffinity + s.balance + s.images
}

func (a *attempt) measure(candidates []candidate) scale {
	a.setCrowding(candidates)
	s := scale{leastCrowding: math.MaxInt64, leastAttraction: math.MaxInt64, mostAttraction: math.MinInt64}
	for i := range candidates {
		x := &candidates[i]
		x.taints, x.preference, x.attraction = a.softTaints(x.node), a.preference(x.node), a.bonds.score(x.node)
		s.mostTaints, s.mostPreference = max(s.mostTaints, x.taints), max(s.mostPreference, x.preference)
		s.leastAttraction, s.mostAttraction = min(s.leastAttraction, x.attraction), max(s.mostAttraction, x.attraction)
		if x.crowding != unspread {
			s.leastCrowding, s.mostCrowding = min(s.leastCrowding, x.crowding), max(s.mostCrowding, x.crowding)
		}
	}
	return s
}

// scores rounds as upstream does at every step, so that both rank nodes alike.
func (a *attempt) scores(x *candidate, s *scale) (out scores) {
	w := &a.profile.Weights
	out.fit, out.balance = a.loadScores(x.node)
	out.images = w[ImageLocality] * a.imageScore(x.node)
	out.taints = w[TaintToleration] * (maxScore - share(x.taints, s.mostTaints))
	out.nodeAffinity = w[NodeAffinity] * share(x.preference, s.mostPreference)
	switch {
	case len(a.soft) == 0, x.crowding == unspread:
	case s.mostCrowding == 0:
		out.spread = w[PodTopologySpread] * maxScore
	default:
		out.spread = w[PodTopologySpread] * share(s.mostCrowding+s.leastCrowding-x.crowding, s.mostCrowding)
	}
	if span := s.mostAttraction - s.leastAttraction; span > 0 {
		out.podAffinity = w[InterPodAffinity] * int64(maxScore*(float64(x.attraction-s.leastAttraction)/float64(span)))
	}
	return out
}

// share is part as a percentage of whole, and 0 of nothing.
func share(part, whole int64) int64 {
	if whole == 0 {
		return 0
	}
	return maxScore * part / whole
}

func (a *attempt) softTaints(n *node) (untolerated int64) {
	for i := range n.taints {
		if t := &n.taints[i]; t.Effect == corev1.TaintEffectPreferNoSchedule && !tolerated(t, a.shape.pod.Spec.Tolerations) {
			untolerated++
		}
	}
	return untolerated
}

func (a *attempt) preference(n *node) (weight int64) {
	if a.preferred != nil {
		weight += a.preferred.Score(n.asObject(&a.probe))
	}
	if added := a.profile.AddedPreferred; added != nil {
		weight += added.Score(n.asObject(&a.probe))
	}
	return weight
}

// imageScore grows with the bytes that need no pull. An image that few nodes have counts for less,
// or its pods would all crowd onto those.
func (a *attempt) imageScore(n *node) int64 {
	if len(a.present) == 0 {
		return 0
	}
	const least, mostPerContainer = 23 << 20, 1000 << 20
	most := mostPerContainer * int64(len(a.demands.images))
	var bytes int64
	for _, i := range a.present {
		if _, has := n.images[i]; has {
			bytes += int64(float64(i.size) * (float64(i.nodes) / float64(a.nodeCount)))
		}
	}
	return share(min(max(bytes, least), most)-least, most-least)
}

type scoredResource struct {
	id             resourceID
	amount, weight int64
}

// scoredResources returns what the two load scores look at. An extended resource counts only for
// pods that use it, and balance only for pods that request anything.
func (c *Cluster) scoredResources(s *Shape) (scored, balanced []scoredResource) {
	collect := func(specs []configv1.ResourceSpec, cpuID, memoryID resourceID) (list []scoredResource, requested bool) {
		for _, spec := range specs {
			id := c.resources.id(corev1.ResourceName(spec.Name))
			switch id {
			case cpu:
				id = cpuID
			case memory:
				id = memoryID
			}
			if amount := s.requests.of(id); id != podSlots && (amount > 0 || id < firstScalar) {
				list, requested = append(list, scoredResource{id, amount, spec.Weight}), requested || amount > 0
			}
		}
		return list, requested
	}
	scored, _ = collect(s.profile.Scored, scoredCPU, scoredMemory)
	if list, requested := collect(s.profile.Balanced, cpu, memory); requested {
		balanced = list
	}
	return scored, balanced
}

// loadScores are the scores that change with every pod that a node gains or loses.
func (a *attempt) loadScores(n *node) (fit, balance int64) {
	return a.profile.Weights[NodeResourcesFit] * a.fitScore(n), a.profile.Weights[NodeResourcesBalancedAllocation] * a.balanceScore(n)
}

func (a *attempt) fitScore(n *node) int64 {
	var sum, weights int64
	strategy := a.profile.Strategy
	byCurve, packs := strategy == configv1.RequestedToCapacityRatio, strategy == configv1.MostAllocated
	for _, r := range a.scored {
		capacity := n.allocatable.of(r.id)
		if capacity == 0 {
			continue
		}
		used := min(n.requested.of(r.id)+r.amount, capacity)
		var score int64
		switch {
		case byCurve:
			if score = onCurve(a.profile.Curve, share(used, capacity)); score == 0 {
				continue
			}
		case packs:
			score = share(used, capacity)
		default:
			score = share(capacity-used, capacity)
		}
		sum, weights = sum+score*r.weight, weights+r.weight
	}
	switch {
	case weights == 0:
		return 0
	case byCurve:
		return int64(math.Round(float64(sum) / float64(weights)))
	}
	return sum / weights
}

// onCurve interpolates between points whose scores run from 0 to 10.
func onCurve(curve []configv1.UtilizationShapePoint, percent int64) int64 {
	point := func(i int) (x, y int64) { return int64(curve[i].Utilization), int64(curve[i].Score) * maxScore / 10 }
	x0, y0 := point(0)
	for i := 1; i < len(curve) && percent > x0; i++ {
		x1, y1 := point(i)
		if percent <= x1 {
			return y0 + (y1-y0)*(percent-x0)/(x1-x0)
		}
		x0, y0 = x1, y1
	}
	return y0
}

// balanceScore falls with the standard deviation of how full the node's resources would be.
func (a *attempt) balanceScore(n *node) int64 {
	if a.balanced == nil {
		return 0
	}
	fills, sum := make([]float64, 0, 4), 0.0
	for _, r := range a.balanced {
		if capacity := n.allocatable.of(r.id); capacity > 0 {
			fill := min(float64(n.requested.of(r.id)+r.amount)/float64(capacity), 1)
			fills, sum = append(fills, fill), sum+fill
		}
	}
	deviation := 0.0
	if len(fills) == 2 {
		deviation = math.Abs(fills[0]-fills[1]) / 2
	} else if len(fills) > 2 {
		mean, squares := sum/float64(len(fills)), 0.0
		for _, fill := range fills {
			squares += (fill - mean) * (fill - mean)
		}
		deviation = math.Sqrt(squares / float64(len(fills)))
	}
	return int64((1 - deviation) * maxScore)
}
