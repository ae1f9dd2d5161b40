// Package cloudnode keeps Nodes in line with their machines: it completes those whose kubelet left that to a cloud,
// follows their addresses, marks those whose machine is stopped, and deletes those whose machine is gone.
package cloudnode

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cloud"
	"kermo.dev/controller-manager/internal/loop"
)

// Taints.
const (
	uninitialized = "node.cloudprovider.kubernetes.io/uninitialized"
	shutdown      = "node.cloudprovider.kubernetes.io/shutdown"
)

// Periods say how often the provider is asked about a node.
type Periods struct{ Ready, Unready time.Duration }

// Setup makes c the controller of nodes' machines.
func Setup(c *loop.Controller, provider cloud.Provider, periods Periods) {
	nodes := loop.Read[*corev1.Node](c)
	nodes.OnChange(func(before, after *corev1.Node) { // a heartbeat is no reason to ask a cloud
		if after != nil && (before == nil || tainted(after, uninitialized) || ready(before) != ready(after)) {
			c.Enqueue(api.RefOf(after))
		}
	})
	c.Plan = func(p *loop.Plan, key api.Ref) {
		node := nodes.Get("", key.Name)
		// A node whose kubelet needs no cloud has its own addresses, and is not ours to delete.
		if node == nil || node.Spec.ProviderID == "" && !tainted(node, uninitialized) {
			return
		}
		ctx, _ := p.Live()
		ctx, cancel := context.WithTimeout(ctx, cloud.Timeout)
		defer cancel()
		machine, err := provider.Machine(ctx, node)
		if err != nil {
			p.Fail(err)
			return
		}
		if plan(p, node, machine); ready(node) {
			p.After(periods.Ready)
		} else {
			p.After(periods.Unready)
		}
	}
}

func plan(p *loop.Plan, node *corev1.Node, machine cloud.Machine) {
	// Whatever the provider says, a node that reports is there.
	if machine.State == cloud.Retired && !ready(node) {
		p.Note("DeletingNode", "Deleting the node, because its machine no longer exists")
		p.Then()
		p.Delete(node, loop.Unchanged)
		return
	}
	next := node.DeepCopy()
	// The addresses come first, so that no pod starts without them.
	if len(machine.Addresses) > 0 {
		var err error
		if next.Status.Addresses, err = addresses(node, machine.Addresses); err != nil {
			p.Fail(err)
			return
		}
		if !slices.Equal(next.Status.Addresses, node.Status.Addresses) {
			p.Patch(node, next, "status")
			return
		}
	}
	if tainted(node, uninitialized) && machine.ID != "" {
		if next.Spec.ProviderID == "" {
			next.Spec.ProviderID = machine.ID
		}
		for label, value := range map[string]string{
			corev1.LabelInstanceTypeStable: machine.Type, corev1.LabelTopologyZone: machine.Zone, corev1.LabelTopologyRegion: machine.Region,
		} {
			if value != "" {
				metav1.SetMetaDataLabel(&next.ObjectMeta, label, value)
			}
		}
		untaint(next, uninitialized)
		p.Note("Synced", "The node runs on %s", next.Spec.ProviderID)
	}
	if ready(node) {
		untaint(next, shutdown)
	} else if machine.State == cloud.Stopped && !tainted(node, shutdown) {
		next.Spec.Taints = append(next.Spec.Taints, corev1.Taint{Key: shutdown, Effect: corev1.TaintEffectNoSchedule})
	}
	p.Patch(node, next)
}

// addresses puts first those that the kubelet was told to use, which the machine must have.
func addresses(node *corev1.Node, known []corev1.NodeAddress) (sorted []corev1.NodeAddress, err error) {
	rest := slices.Clone(known)
	for provided := range strings.FieldsFuncSeq(node.Annotations[cloud.ProvidedAddresses], func(r rune) bool { return r == ',' }) {
		if i := slices.IndexFunc(rest, func(a corev1.NodeAddress) bool { return a.Address == provided }); i >= 0 {
			sorted = append(sorted, rest[i])
			rest = slices.Delete(rest, i, i+1)
		} else {
			err = errors.Join(err, fmt.Errorf("the kubelet's --node-ip %s is none of the machine's addresses", provided))
		}
	}
	return append(sorted, rest...), err
}

func ready(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

func tainted(node *corev1.Node, key string) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == key })
}

func untaint(node *corev1.Node, key string) {
	node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == key })
}
