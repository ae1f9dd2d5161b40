package core_test

import (
	"maps"
	"math"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	resourcehelper "k8s.io/component-helpers/resource"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"kermo.dev/scheduler/internal/place"
	"kermo.dev/scheduler/randomcluster"
)

// A reference states the scheduling rules plainly: it works on API objects, keeps nothing from one
// question to the next, and loops over everything. This file has its filters.
type reference struct {
	profile    *place.Profile
	nodes      map[string]*corev1.Node
	pods       []*corev1.Pod // those on a node
	nominees   []*corev1.Pod // each with the node that is kept for it as its nodeName
	services   map[string]*corev1.Service
	namespaces map[string]map[string]string
}

func (r reference) feasible(pod *corev1.Pod) (nodes []*corev1.Node) {
	for _, n := range r.nodes {
		if r.fits(pod, n) {
			nodes = append(nodes, n)
		}
	}
	return nodes
}

func (r reference) fits(pod *corev1.Pod, n *corev1.Node) bool {
	crowded := r
	for _, other := range r.nominees {
		if other.Spec.NodeName == n.Name && other.UID != pod.UID && *other.Spec.Priority >= *pod.Spec.Priority {
			crowded.pods = append(slices.Clip(crowded.pods), other)
		}
	}
	return r.passes(pod, n) && (len(crowded.pods) == len(r.pods) || crowded.passes(pod, n))
}

func (r reference) passes(pod *corev1.Pod, n *corev1.Node) bool {
	cordon := corev1.Taint{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule}
	return (!n.Spec.Unschedulable || tolerates(pod, cordon)) &&
		(!r.profile.Filters[place.TaintToleration] || toleratesNode(pod, n)) &&
		wantsNode(pod, n) && (r.profile.AddedRequired == nil || r.profile.AddedRequired.Match(n)) &&
		r.portsFree(pod, n) && r.hasRoom(pod, n) && r.spreads(pod, n) && r.joins(pod, n) && r.avoids(pod, n)
}

func tolerates(pod *corev1.Pod, taint corev1.Taint) bool {
	return slices.ContainsFunc(pod.Spec.Tolerations, func(t corev1.Toleration) bool { return t.ToleratesTaint(klog.Logger{}, &taint, false) })
}

func toleratesNode(pod *corev1.Pod, n *corev1.Node) bool {
	return !slices.ContainsFunc(n.Spec.Taints, func(t corev1.Taint) bool { return t.Effect != corev1.TaintEffectPreferNoSchedule && !tolerates(pod, t) })
}

func wantsNode(pod *corev1.Pod, n *corev1.Node) bool {
	matches, err := nodeaffinity.GetRequiredNodeAffinity(pod).Match(n)
	return matches && err == nil
}

func (r reference) on(n *corev1.Node) []*corev1.Pod {
	return slices.DeleteFunc(slices.Clone(r.pods), func(p *corev1.Pod) bool { return p.Spec.NodeName != n.Name })
}

func hostPorts(pod *corev1.Pod) (ports []corev1.ContainerPort) {
	for i, c := range slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers) {
		if i < len(pod.Spec.Containers) || c.RestartPolicy != nil {
			ports = append(ports, c.Ports...)
		}
	}
	return ports
}

func (r reference) portsFree(pod *corev1.Pod, n *corev1.Node) bool {
	for _, mine := range hostPorts(pod) {
		for _, other := range r.on(n) {
			for _, theirs := range hostPorts(other) {
				if mine.HostPort == theirs.HostPort && mine.Protocol == theirs.Protocol && (mine.HostIP == theirs.HostIP || mine.HostIP == "" || theirs.HostIP == "") {
					return false
				}
			}
		}
	}
	return true
}

func amount(list corev1.ResourceList, name corev1.ResourceName) int64 {
	q := list[name]
	if name == corev1.ResourceCPU {
		return q.MilliValue()
	}
	return q.Value()
}

// requests sums the pods' requests. assumed stands in for those that a container leaves out.
func requests(pods []*corev1.Pod, assumed corev1.ResourceList) corev1.ResourceList {
	sum := corev1.ResourceList{}
	for _, p := range pods {
		for name, q := range resourcehelper.PodRequests(p, resourcehelper.PodResourcesOptions{NonMissingContainerRequests: assumed}) {
			total := sum[name]
			total.Add(q)
			sum[name] = total
		}
	}
	return sum
}

func (r reference) hasRoom(pod *corev1.Pod, n *corev1.Node) bool {
	all := append(r.on(n), pod)
	total := requests(all, nil)
	for name, q := range requests([]*corev1.Pod{pod}, nil) {
		group, _, _ := strings.Cut(string(name), "/")
		if !q.IsZero() && !slices.Contains(r.profile.IgnoredGroups, group) && amount(total, name) > amount(n.Status.Allocatable, name) {
			return false
		}
	}
	return int64(len(all)) <= amount(n.Status.Allocatable, corev1.ResourcePods)
}

func selects(selector *metav1.LabelSelector, set map[string]string) bool {
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	return err == nil && parsed.Matches(labels.Set(set))
}

// together reports whether two nodes have the same value for a label.
func together(a, b *corev1.Node, key string) bool {
	return a != nil && b != nil && metav1.HasLabel(a.ObjectMeta, key) && metav1.HasLabel(b.ObjectMeta, key) && a.Labels[key] == b.Labels[key]
}

// aimsAt reports whether a term of owner matches pod.
func (r reference) aimsAt(owner *corev1.Pod, term corev1.PodAffinityTerm, pod *corev1.Pod) bool {
	inNamespace := slices.Contains(term.Namespaces, pod.Namespace) || selects(term.NamespaceSelector, r.namespaces[pod.Namespace])
	if term.Namespaces == nil && term.NamespaceSelector == nil {
		inNamespace = pod.Namespace == owner.Namespace
	}
	return inNamespace && selects(term.LabelSelector, pod.Labels)
}

func (r reference) joins(pod *corev1.Pod, n *corev1.Node) bool {
	terms := pod.Spec.Affinity.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution
	isPartner := func(other *corev1.Pod) bool {
		return !slices.ContainsFunc(terms, func(t corev1.PodAffinityTerm) bool { return !r.aimsAt(pod, t, other) })
	}
	allMet, partnerAnywhere := true, false
	for _, term := range terms {
		if !metav1.HasLabel(n.ObjectMeta, term.TopologyKey) {
			return false
		}
		met := false
		for _, other := range r.pods {
			if there := r.nodes[other.Spec.NodeName]; together(there, there, term.TopologyKey) && isPartner(other) {
				met, partnerAnywhere = met || together(n, there, term.TopologyKey), true
			}
		}
		allMet = allMet && met
	}
	return allMet || !partnerAnywhere && isPartner(pod)
}

func (r reference) avoids(pod *corev1.Pod, n *corev1.Node) bool {
	for _, other := range r.pods {
		for _, pair := range [][2]*corev1.Pod{{pod, other}, {other, pod}} {
			for _, term := range pair[0].Spec.Affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution {
				if together(n, r.nodes[other.Spec.NodeName], term.TopologyKey) && r.aimsAt(pair[0], term, pair[1]) {
					return false
				}
			}
		}
	}
	return true
}

// constraints returns the pod's own or default spread constraints of one kind, with full selectors.
func (r reference) constraints(pod *corev1.Pod, kind corev1.UnsatisfiableConstraintAction) (list []corev1.TopologySpreadConstraint) {
	all, siblings := pod.Spec.TopologySpreadConstraints, map[string]string{}
	if all == nil {
		for _, service := range r.services {
			if service.Namespace == pod.Namespace && labels.SelectorFromSet(service.Spec.Selector).Matches(labels.Set(pod.Labels)) {
				maps.Copy(siblings, service.Spec.Selector)
			}
		}
		for _, set := range randomcluster.ReplicaSets() {
			if owner := metav1.GetControllerOf(pod); owner != nil && owner.Name == set.Name && pod.Namespace == set.Namespace {
				maps.Copy(siblings, set.Spec.Selector.MatchLabels)
			}
		}
		if len(siblings) > 0 {
			all = r.profile.DefaultSpread
		}
	}
	for _, c := range all {
		c = *c.DeepCopy()
		if len(siblings) > 0 {
			c.LabelSelector = &metav1.LabelSelector{MatchLabels: siblings}
		}
		for _, key := range c.MatchLabelKeys {
			metav1.AddLabelToSelector(c.LabelSelector, key, pod.Labels[key])
		}
		if c.WhenUnsatisfiable == kind {
			list = append(list, c)
		}
	}
	return list
}

func hasKeys(n *corev1.Node, constraints []corev1.TopologySpreadConstraint) bool {
	return !slices.ContainsFunc(constraints, func(c corev1.TopologySpreadConstraint) bool { return !metav1.HasLabel(n.ObjectMeta, c.TopologyKey) })
}

func (r reference) siblingsOn(n *corev1.Node, pod *corev1.Pod, c corev1.TopologySpreadConstraint) (count int) {
	if c.LabelSelector == nil || len(c.LabelSelector.MatchLabels)+len(c.LabelSelector.MatchExpressions) == 0 {
		return 0
	}
	for _, other := range r.on(n) {
		if other.Namespace == pod.Namespace && other.DeletionTimestamp == nil && selects(c.LabelSelector, other.Labels) {
			count++
		}
	}
	return count
}

// domains counts a constraint's pods by domain, over the nodes that have the keys of all of needed.
func (r reference) domains(pod *corev1.Pod, c corev1.TopologySpreadConstraint, needed []corev1.TopologySpreadConstraint) map[string]int {
	counts := map[string]int{}
	for _, n := range r.nodes {
		if hasKeys(n, needed) && (c.NodeAffinityPolicy != nil || wantsNode(pod, n)) && (c.NodeTaintsPolicy == nil || toleratesNode(pod, n)) {
			counts[n.Labels[c.TopologyKey]] += r.siblingsOn(n, pod, c)
		}
	}
	return counts
}

func (r reference) spreads(pod *corev1.Pod, n *corev1.Node) bool {
	constraints := r.constraints(pod, corev1.DoNotSchedule)
	for _, c := range constraints {
		counts, least := r.domains(pod, c, constraints), math.MaxInt
		for _, count := range counts {
			least = min(least, count)
		}
		if len(counts) < int(ptr.Deref(c.MinDomains, 1)) {
			least = 0
		}
		here := counts[n.Labels[c.TopologyKey]]
		if selects(c.LabelSelector, pod.Labels) {
			here++
		}
		if here-least > int(c.MaxSkew) {
			return false
		}
	}
	return hasKeys(n, constraints)
}
