// Package place decides where a pod goes. A Cluster holds nodes and pods in a form that is kept up
// change by change, and answers which node is best, whom to preempt, and why a node will not do.
// It has no clock, no goroutines and no client, and is not safe for concurrent use.
//
// Every node is considered, yet few are looked at:
//
//   - Pods that are alike in all that matters here share one Shape (shape.go).
//   - What depends on other pods (affinity, spread) is read from counters per topology domain, which
//     follow pods as they come and go (topology.go, counter.go).
//   - What depends on the node alone is kept in a ranking that all shapes with the same demands share,
//     and that is repaired only for the nodes that changed. It yields a few candidates that stand for
//     all nodes (ranking.go).
//
// The filters and scores (filter.go, score.go) are the same whether they run on those candidates or
// on every node. The tests of package core state the rules without any of this, and compare the two.
package place
