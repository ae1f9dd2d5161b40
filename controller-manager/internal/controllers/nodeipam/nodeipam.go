// Package nodeipam gives each node a range of pod addresses in every family of the cluster.
//
// It keeps no allocation table: the Nodes are the table. All nodes share one key, so the shell's promise
// that a plan sees the last plan's writes is what keeps a range from being given out twice.
package nodeipam

import (
	"math/big"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/loop"
)

// Pool is the cluster's pod range in one family, and the prefix length of a node's share.
type Pool struct {
	Range    netip.Prefix
	NodeBits int
}

// Setup makes c the allocator of pod ranges. No range that overlaps a reserved one is given out.
func Setup(c *loop.Controller, pools []Pool, reserved []netip.Prefix) {
	nodes := loop.Read[*corev1.Node](c)
	nodes.OnChange(func(_, after *corev1.Node) {
		if after == nil || len(after.Spec.PodCIDRs) == 0 {
			c.Enqueue(api.Named[*corev1.Node]("", ""))
		}
	})
	c.Plan = func(p *loop.Plan, _ api.Ref) { plan(p, nodes.All(), pools, reserved) }
}

func plan(p *loop.Plan, nodes []*corev1.Node, pools []Pool, reserved []netip.Prefix) {
	var given []netip.Prefix
	var waiting []*corev1.Node
	for _, node := range nodes {
		if len(node.Spec.PodCIDRs) == 0 && node.DeletionTimestamp == nil {
			waiting = append(waiting, node)
		}
		for _, cidr := range node.Spec.PodCIDRs {
			if prefix, err := netip.ParsePrefix(cidr); err == nil {
				given = append(given, prefix.Masked())
			}
		}
	}
	// In order of arrival, so that a node whose write is repeated is offered the same range again.
	slices.SortStableFunc(waiting, func(a, b *corev1.Node) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	taken := slices.SortedFunc(slices.Values(slices.Concat(given, reserved)), byAddress)
	for _, node := range waiting {
		next := node.DeepCopy()
		for _, pool := range pools {
			free, ok := pool.free(given, taken)
			if !ok {
				p.WarnAbout(node, "CIDRNotAvailable", "Every /%d of %s is taken: remove unused nodes, or widen --cluster-cidr", pool.NodeBits, pool.Range)
				break
			}
			place, _ := slices.BinarySearchFunc(taken, free, byAddress)
			taken = slices.Insert(taken, place, free)
			given, next.Spec.PodCIDRs = append(given, free), append(next.Spec.PodCIDRs, free.String())
		}
		if len(next.Spec.PodCIDRs) == len(pools) {
			next.Spec.PodCIDR = next.Spec.PodCIDRs[0]
			p.Patch(node, next)
		}
	}
}

func byAddress(a, b netip.Prefix) int { return a.Addr().Compare(b.Addr()) }

// free returns a range that is not among the taken ones, which are sorted. It looks above the highest given range
// first, so that the range of a deleted node, to which routes may linger, is as a rule reused last.
func (pool Pool) free(given, taken []netip.Prefix) (netip.Prefix, bool) {
	highest := pool.Range.Addr()
	for _, prefix := range given {
		if pool.Range.Contains(prefix.Addr()) && highest.Less(prefix.Addr()) {
			highest = prefix.Addr()
		}
	}
	for _, start := range []netip.Addr{highest, pool.Range.Addr()} {
		candidate := netip.PrefixFrom(start, pool.NodeBits).Masked()
		for _, prefix := range taken {
			if prefix.Overlaps(candidate) {
				wider := netip.PrefixFrom(prefix.Addr(), min(prefix.Bits(), pool.NodeBits)).Masked()
				candidate = netip.PrefixFrom(after(wider), pool.NodeBits)
			}
		}
		if pool.Range.Contains(candidate.Addr()) {
			return candidate, true
		}
	}
	return netip.Prefix{}, false
}

// after returns the first address beyond a range, or the invalid address if there is none.
func after(prefix netip.Prefix) netip.Addr {
	bits := prefix.Addr().BitLen()
	n := new(big.Int).Lsh(big.NewInt(1), uint(bits-prefix.Bits()))
	if n.Add(n, new(big.Int).SetBytes(prefix.Addr().AsSlice())).BitLen() > bits {
		return netip.Addr{}
	}
	addr, _ := netip.AddrFromSlice(n.FillBytes(make([]byte, bits/8)))
	return addr
}
