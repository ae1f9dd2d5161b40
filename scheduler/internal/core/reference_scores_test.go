package core_test

import (
	"maps"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	configv1 "k8s.io/kube-scheduler/config/v1"

	"kermo.dev/scheduler/internal/place"
)

type byNode = map[string]int64

func each(nodes []*corev1.Node, value func(*corev1.Node) int64) byNode {
	values := byNode{}
	for _, n := range nodes {
		values[n.Name] = value(n)
	}
	return values
}

func bounds(values byNode) (least, most int64) {
	all := slices.Collect(maps.Values(values))
	return slices.Min(all), slices.Max(all)
}

// scores returns the total of each of the nodes, all of which fit.
func (r reference) scores(pod *corev1.Pod, nodes []*corev1.Node) byNode {
	taints := each(nodes, func(n *corev1.Node) int64 { return softTaints(pod, n) })
	preference := each(nodes, func(n *corev1.Node) int64 { return r.preference(pod, n) })
	attraction := each(nodes, func(n *corev1.Node) int64 { return r.attraction(pod, n) })
	_, mostTaints := bounds(taints)
	_, mostPreference := bounds(preference)
	leastAttraction, mostAttraction := bounds(attraction)
	spread, w := r.spreadScores(pod, nodes), r.profile.Weights
	return each(nodes, func(n *corev1.Node) int64 {
		return w[place.TaintToleration]*(100-100*taints[n.Name]/max(mostTaints, 1)) +
			w[place.NodeAffinity]*(100*preference[n.Name]/max(mostPreference, 1)) +
			w[place.InterPodAffinity]*int64(100*(float64(attraction[n.Name]-leastAttraction)/float64(max(mostAttraction-leastAttraction, 1)))) +
			w[place.PodTopologySpread]*spread[n.Name] +
			w[place.NodeResourcesFit]*r.fitScore(pod, n) +
			w[place.NodeResourcesBalancedAllocation]*r.balanceScore(pod, n) +
			w[place.ImageLocality]*r.imageScore(pod, n)
	})
}

func softTaints(pod *corev1.Pod, n *corev1.Node) (count int64) {
	for _, taint := range n.Spec.Taints {
		if taint.Effect == corev1.TaintEffectPreferNoSchedule && !tolerates(pod, taint) {
			count++
		}
	}
	return count
}

func (r reference) preference(pod *corev1.Pod, n *corev1.Node) (sum int64) {
	own, _ := nodeaffinity.NewPreferredSchedulingTerms(pod.Spec.Affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution)
	if r.profile.AddedPreferred != nil {
		sum = r.profile.AddedPreferred.Score(n)
	}
	return sum + own.Score(n)
}

func (r reference) attraction(pod *corev1.Pod, n *corev1.Node) (sum int64) {
	preferences := func(p *corev1.Pod) []corev1.WeightedPodAffinityTerm {
		terms := slices.Clone(p.Spec.Affinity.PodAffinity.PreferredDuringSchedulingIgnoredDuringExecution)
		for _, term := range p.Spec.Affinity.PodAntiAffinity.PreferredDuringSchedulingIgnoredDuringExecution {
			term.Weight = -term.Weight
			terms = append(terms, term)
		}
		return terms
	}
	if r.profile.IgnoreOthersPreferences && len(preferences(pod)) == 0 {
		return 0
	}
	for _, other := range r.pods {
		add := func(owner *corev1.Pod, term corev1.PodAffinityTerm, target *corev1.Pod, weight int64) {
			if together(n, r.nodes[other.Spec.NodeName], term.TopologyKey) && r.aimsAt(owner, term, target) {
				sum += weight
			}
		}
		for _, term := range preferences(pod) {
			add(pod, term.PodAffinityTerm, other, int64(term.Weight))
		}
		for _, term := range preferences(other) {
			add(other, term.PodAffinityTerm, pod, int64(term.Weight))
		}
		for _, term := range other.Spec.Affinity.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution {
			add(other, term, pod, r.profile.HardAffinityWeight)
		}
	}
	return sum
}

func (r reference) spreadScores(pod *corev1.Pod, nodes []*corev1.Node) byNode {
	constraints := r.constraints(pod, corev1.ScheduleAnyway)
	needed := constraints
	if r.profile.SystemSpread && pod.Spec.TopologySpreadConstraints == nil {
		needed = nil
	}
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(n *corev1.Node) bool { return !hasKeys(n, needed) })
	if len(constraints) == 0 || len(nodes) == 0 {
		return nil
	}
	sums := map[string]float64{}
	for _, c := range constraints {
		counts, values := r.domains(pod, c, needed), map[string]bool{}
		domainOf := func(n *corev1.Node) string { return n.Labels[c.TopologyKey] }
		if c.TopologyKey == corev1.LabelHostname {
			domainOf = (*corev1.Node).GetName
			for _, n := range nodes {
				counts[n.Name] = r.siblingsOn(n, pod, c)
			}
		}
		for _, n := range nodes {
			values[domainOf(n)] = true
		}
		for _, n := range nodes {
			if metav1.HasLabel(n.ObjectMeta, c.TopologyKey) {
				sums[n.Name] += float64(counts[domainOf(n)])*math.Log(float64(len(values)+2)) + float64(c.MaxSkew-1)
			}
		}
	}
	crowding := each(nodes, func(n *corev1.Node) int64 { return int64(math.Round(sums[n.Name])) })
	least, most := bounds(crowding)
	return each(nodes, func(n *corev1.Node) int64 {
		if most == 0 {
			return 100
		}
		return 100 * (most + least - crowding[n.Name]) / most
	})
}

// loads calls visit for each of the resources that counts on a node.
func (r reference) loads(pod *corev1.Pod, n *corev1.Node, specs []configv1.ResourceSpec, assumed corev1.ResourceList, visit func(used, capacity, weight int64)) {
	total, own := requests(append(r.on(n), pod), assumed), requests([]*corev1.Pod{pod}, nil)
	for _, spec := range specs {
		name := corev1.ResourceName(spec.Name)
		if capacity := amount(n.Status.Allocatable, name); capacity > 0 && (name == "cpu" || name == "memory" || amount(own, name) > 0) {
			visit(min(amount(total, name), capacity), capacity, spec.Weight)
		}
	}
}

func (r reference) fitScore(pod *corev1.Pod, n *corev1.Node) int64 {
	var sum, weights int64
	assumed := corev1.ResourceList{"cpu": resource.MustParse("100m"), "memory": resource.MustParse("200Mi")}
	curved := r.profile.Strategy == configv1.RequestedToCapacityRatio
	r.loads(pod, n, r.profile.Scored, assumed, func(used, capacity, weight int64) {
		score := 100 * used / capacity
		if r.profile.Strategy == configv1.LeastAllocated {
			score = 100 * (capacity - used) / capacity
		} else if curved {
			score = curve(score)
		}
		if !curved || score > 0 {
			sum, weights = sum+score*weight, weights+weight
		}
	})
	if curved {
		return int64(math.Round(float64(sum) / float64(max(weights, 1))))
	}
	return sum / max(weights, 1)
}

// curve is the shape of randomcluster's profile "curved".
func curve(percent int64) int64 {
	if percent <= 60 {
		return 2 * max(percent-10, 0)
	}
	return 100 - 70*(min(percent, 90)-60)/30
}

func (r reference) balanceScore(pod *corev1.Pod, n *corev1.Node) int64 {
	own := requests([]*corev1.Pod{pod}, nil)
	if !slices.ContainsFunc(r.profile.Balanced, func(s configv1.ResourceSpec) bool { return amount(own, corev1.ResourceName(s.Name)) > 0 }) {
		return 0
	}
	var fills []float64
	r.loads(pod, n, r.profile.Balanced, nil, func(used, capacity, _ int64) { fills = append(fills, float64(used)/float64(capacity)) })
	if len(fills) == 2 { // the same in theory, but it rounds differently
		return int64((1 - math.Abs(fills[0]-fills[1])/2) * 100)
	}
	mean := (fills[0] + fills[1] + fills[2]) / 3
	a, b, c := fills[0]-mean, fills[1]-mean, fills[2]-mean
	variance := (a*a + b*b + c*c) / 3
	return int64((1 - math.Sqrt(variance)) * 100)
}

func (r reference) imageScore(pod *corev1.Pod, n *corev1.Node) int64 {
	sizeOn := func(n *corev1.Node, image string) int64 {
		for _, i := range n.Status.Images {
			if i.Names[0] == image || i.Names[0] == image+":latest" {
				return i.SizeBytes
			}
		}
		return 0
	}
	containers := slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
	var sum int64
	for _, c := range containers {
		holders := 0
		for _, other := range r.nodes {
			if sizeOn(other, c.Image) > 0 {
				holders++
			}
		}
		sum += int64(float64(sizeOn(n, c.Image)) * (float64(holders) / float64(len(r.nodes))))
	}
	least, most := int64(23<<20), int64(len(containers))*1000<<20
	return 100 * (min(max(sum, least), most) - least) / (most - least)
}
