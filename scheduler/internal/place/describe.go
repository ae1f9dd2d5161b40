package place

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1helpers "k8s.io/component-helpers/scheduling/corev1"
)

// The functions of this file put a Finding into words.

func describeCordon(x *Finding, n *node) {
	x.Detail, x.Remedy = "it is cordoned", "kubectl uncordon "+n.name
}

func describeTaint(x *Finding, taint *corev1.Taint) {
	x.Detail = "it has the taint " + taint.ToString()
	x.Remedy = "tolerate " + taint.ToString() + ", or remove the taint"
}

func describeAddedAffinity(x *Finding, profile *Profile) {
	x.Detail = "it is outside the addedAffinity of the profile " + profile.Name
	x.Remedy = "use another schedulerName, or label the node to match that profile"
}

func describeNodeAffinity(x *Finding, pod *corev1.Pod, n *node) {
	var unmet []string
	for _, key := range slices.Sorted(maps.Keys(pod.Spec.NodeSelector)) {
		if value, has := n.labels[key]; !has || value != pod.Spec.NodeSelector[key] {
			unmet = append(unmet, fmt.Sprintf("%s=%s (%s)", key, pod.Spec.NodeSelector[key], labelState(n, key)))
		}
	}
	if a := pod.Spec.Affinity; a != nil && a.NodeAffinity != nil && a.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution != nil {
		var nearest []string // any one term is enough
		for i, term := range a.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms {
			if missing := unmetRequirements(term, n); i == 0 || len(missing) < len(nearest) {
				nearest = missing
			}
		}
		unmet = append(unmet, nearest...)
	}
	x.Detail = "the pod needs " + strings.Join(unmet, " and ")
	x.Remedy = "label the node to match, or loosen the pod's nodeSelector or node affinity"
}

func unmetRequirements(term corev1.NodeSelectorTerm, n *node) (unmet []string) {
	if len(term.MatchExpressions)+len(term.MatchFields) == 0 {
		return []string{"an empty term, which matches no node"}
	}
	check := func(r corev1.NodeSelectorRequirement, alone corev1.NodeSelectorTerm, state string) {
		selector := &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{alone}}
		if matches, _ := corev1helpers.MatchNodeSelectorTerms(n.asObject(&corev1.Node{}), selector); !matches {
			text := strings.TrimSpace(fmt.Sprintf("%s %s %s", r.Key, r.Operator, strings.Join(r.Values, ",")))
			unmet = append(unmet, fmt.Sprintf("%s (%s)", text, state))
		}
	}
	for _, r := range term.MatchExpressions {
		check(r, corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{r}}, labelState(n, r.Key))
	}
	for _, r := range term.MatchFields {
		check(r, corev1.NodeSelectorTerm{MatchFields: []corev1.NodeSelectorRequirement{r}}, "its "+metav1.ObjectNameField+" is "+n.name)
	}
	return unmet
}

func labelState(n *node, key string) string {
	if value, has := n.labels[key]; has {
		return fmt.Sprintf("the node has %q", value)
	}
	return "the node lacks that label"
}

func describePort(x *Finding, port hostPort, holder *Pod) {
	x.Detail = fmt.Sprintf("host port %d/%s is taken by pod %s/%s", port.port, port.protocol, holder.Namespace, holder.Name)
	x.Remedy = "use another hostPort, or move that pod"
}

func (a *attempt) describeShortage(x *Finding, need *need, n *node) {
	name, capacity := string(a.resources[need.id]), n.allocatable.of(need.id)
	free := capacity - n.requested.of(need.id)
	text := func(amount int64) string { return formatAmount(name, amount) }
	x.Shortfall = min(float64(need.amount-free)/float64(need.amount), 1)
	label := name
	if need.id == cpu {
		label = "CPU"
	}
	x.Detail = fmt.Sprintf("needs %s %s, %s free of %s", text(need.amount), label, text(max(free, 0)), text(capacity))
	switch {
	case need.id == podSlots:
		x.Detail = fmt.Sprintf("it has %d pods, and takes %d", n.requested.of(podSlots), capacity)
		x.Remedy = fmt.Sprintf("move %d pod(s) away, or raise the kubelet's maxPods", 1-free)
	case capacity == 0:
		x.Remedy = fmt.Sprintf("drop the request for %s, which the node does not offer", label)
	case free <= 0 && need.amount > capacity:
		x.Remedy = fmt.Sprintf("request less %s and free some: the pod asks for more than the whole node has", label)
	case need.amount > capacity:
		x.Remedy = fmt.Sprintf("request at most %s %s", text(free), label)
	case free <= 0:
		x.Remedy = fmt.Sprintf("free %s %s there", text(need.amount-free), label)
	default:
		x.Remedy = fmt.Sprintf("request at most %s %s, or free %s there", text(free), label, text(need.amount-free))
	}
}

// formatAmount is exact, because a remedy that is rounded may not be enough.
func formatAmount(name string, amount int64) string {
	if name == string(corev1.ResourceCPU) {
		return strconv.FormatFloat(float64(amount)/1000, 'f', -1, 64)
	}
	if name == string(corev1.ResourceMemory) || name == string(corev1.ResourceEphemeralStorage) || strings.HasPrefix(name, corev1.ResourceHugePagesPrefix) {
		return resource.NewQuantity(amount, resource.BinarySI).String()
	}
	return strconv.FormatInt(amount, 10)
}

func (m *matcher) String() string {
	var parts []string
	for _, s := range m.selectors {
		parts = append(parts, selectorText(s.labels))
	}
	return strings.Join(parts, " and ")
}

func whereIs(n *node, t *topology) string { return t.key + "=" + t.of(n).value }

func describeMissingLabel(x *Finding, t *topology) {
	x.Detail, x.Remedy = "it lacks the topology label "+t.key, "give the node the label "+t.key
}

func describeJoin(x *Finding, b bond, n *node) {
	if b.topology.of(n) == nil {
		describeMissingLabel(x, b.topology)
		return
	}
	x.Detail = fmt.Sprintf("the pod must be near one with %s that meets all its affinity terms, and %s has none", b.term.target, whereIs(n, b.topology))
	x.Remedy = "run such a pod there, or make the affinity preferred"
}

func describeAvoid(x *Finding, b bond, n *node) {
	x.Detail = fmt.Sprintf("the pod must avoid those with %s, and %s has %d", b.term.target, whereIs(n, b.topology), b.around(n))
	x.Remedy = "move those pods, add a node elsewhere, or make the anti-affinity preferred"
}

func describeAvoidedBy(x *Finding, b bond, n *node) {
	var holders []string
	for _, near := range b.topology.of(n).nodes {
		for _, p := range near.pods {
			if slices.Contains(p.shape.terms, b.term) {
				holders = append(holders, p.Namespace+"/"+p.Name)
			}
		}
		if len(holders) > 0 {
			break
		}
	}
	x.Detail = fmt.Sprintf("%d pod(s) in %s, such as %s, keep away those with %s", b.around(n), whereIs(n, b.topology), slices.Min(holders), b.term.target)
	x.Remedy = "move those pods, or change this pod's labels"
}

func describeSkew(x *Finding, s spread, n *node) {
	skew := s.counter.around(n) + s.self - s.floor()
	against := fmt.Sprintf("%d in the emptiest domain", s.floor())
	if domains := len(s.counter.scope.domains); domains < int(s.minDomains) {
		against = fmt.Sprintf("0, as there are %d domains and minDomains is %d", domains, s.minDomains)
	}
	x.Detail = fmt.Sprintf("%s would have %d pods with %s against %s: a skew of %d, and maxSkew is %d",
		whereIs(n, s.topology), s.counter.around(n)+s.self, s.target, against, skew, s.maxSkew)
	x.Remedy = fmt.Sprintf("raise maxSkew to %d, or make room in an emptier domain", skew)
}
