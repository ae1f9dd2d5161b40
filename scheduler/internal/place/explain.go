package place

// A Judgement is what the rules say about one node for one pod.
type Judgement struct {
	Node     string    `json:"node"`
	Fits     bool      `json:"fits"`
	Findings []Finding `json:"findings,omitempty"`
	// Scores are by plugin, and weighted. Total is their sum. Only a node that fits has them.
	Scores map[string]int64 `json:"scores,omitempty"`
	Total  int64            `json:"total"`
}

// Explain judges every node for a pod that has a profile and no node, by every rule and not only
// the first that fails. If the pod cannot go anywhere whatever the node, obstacle says why.
func (c *Cluster) Explain(p *Pod) (judgements []Judgement, obstacle string) {
	a := c.newAttempt(p)
	var candidates []candidate
	for _, n := range c.nodes {
		f := findings{thorough: true}
		if a.fits(n, &f) {
			candidates = append(candidates, candidate{node: n, standsFor: 1})
		} else if n.exists {
			judgements = append(judgements, Judgement{Node: n.name, Findings: f.list})
		}
	}
	scale := a.measure(candidates)
	for i := range candidates {
		s := a.scores(&candidates[i], &scale)
		j := Judgement{Node: candidates[i].node.name, Fits: true, Scores: map[string]int64{}, Total: s.total()}
		for plugin, score := range map[Plugin]int64{
			TaintToleration: s.taints, NodeAffinity: s.nodeAffinity, NodeResourcesFit: s.fit, PodTopologySpread: s.spread,
			InterPodAffinity: s.podAffinity, NodeResourcesBalancedAllocation: s.balance, ImageLocality: s.images,
		} {
			if a.profile.Weights[plugin] > 0 {
				j.Scores[plugin.String()] = score
			}
		}
		judgements = append(judgements, j)
	}
	return judgements, a.obstacle
}
