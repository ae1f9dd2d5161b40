package place

import (
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A budget is a PodDisruptionBudget's selector and status.
type budget struct {
	matcher          *matcher
	allowed, healthy int32
	disrupted        map[string]metav1.Time // pods that allowed already accounts for
}

// SetBudget records a PodDisruptionBudget, nil if it is gone.
func (c *Cluster) SetBudget(namespace, name string, pdb *policyv1.PodDisruptionBudget) {
	drop(c.budgets, namespace, name)
	if pdb == nil {
		return
	}
	if selector, err := metav1.LabelSelectorAsSelector(pdb.Spec.Selector); err == nil {
		put(c.budgets, namespace, name, &budget{
			matcher: newMatcher(true, podSelector{labels: selector, namespaces: []string{namespace}}),
			allowed: pdb.Status.DisruptionsAllowed, healthy: pdb.Status.CurrentHealthy, disrupted: pdb.Status.DisruptedPods,
		})
	}
}

// allowance returns how many more pods a budget lets go. Its status trails the evictions, by many in
// a burst of preemptors, so every healthy pod that it counts and that is here known to be lost is
// taken off.
func (a *attempt) allowance(b *budget) int32 {
	if left, known := a.allowances[b]; known {
		return left
	}
	lost := b.healthy
	for _, anchor := range a.anchors(b.matcher) {
		for s := range a.shapesByLabel[anchor] {
			if a.matches(b.matcher, s) {
				lost -= s.healthy
			}
		}
	}
	if a.allowances == nil {
		a.allowances = map[*budget]int32{}
	}
	a.allowances[b] = b.allowed - max(lost, 0)
	return a.allowances[b]
}

// splitByBudget finds the pods whose eviction would exceed a budget, if all were evicted in order.
func (a *attempt) splitByBudget(pods []*Pod) (protected, others []*Pod) {
	spent := map[*budget]int32{}
	for _, p := range pods {
		exceeds := false
		for _, b := range a.budgets[p.Namespace] {
			if _, counted := b.disrupted[p.Name]; !counted && !p.leaving() && a.matches(b.matcher, p.shape) {
				spent[b]++
				exceeds = exceeds || spent[b] > a.allowance(b)
			}
		}
		if exceeds {
			protected = append(protected, p)
		} else {
			others = append(others, p)
		}
	}
	return protected, others
}
