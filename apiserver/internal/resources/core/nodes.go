package core

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/podspec"
)

// Nodes declares nodes, with the proxy to their kubelets.
func Nodes(proxy rest.Subresource) rest.Resource[corev1.Node] {
	rules := declare.Rules[corev1.Node]{Always: checkNode, OnUpdate: checkNodeUpdate}
	status := &rest.Part[*corev1.Node]{Prepare: nodeGates.Drop, Validate: rules.Validate}
	rules.Warnings = warnNode
	return rest.Resource[corev1.Node]{
		Names:        declare.ClusterWide(v1, "nodes", "no"),
		Policy:       rest.Policy{StoragePrefix: "minions", KeepStatusOnCreate: true},
		Default:      defaultNode,
		Prepare:      nodeGates.Drop,
		Validate:     rules.Validate,
		Status:       status,
		Subresources: []rest.Subresource{proxy},
		Fields: map[string]func(*corev1.Node) string{
			"spec.unschedulable": func(n *corev1.Node) string { return strconv.FormatBool(n.Spec.Unschedulable) },
		},
		Columns: nodeColumns,
	}
}

var nodeGates = gate.Off[corev1.Node]{
	{Name: "DynamicKubeletConfig", Fields: "spec.configSource and status.config", Sweep: func(s *gate.Sweep, n *corev1.Node) {
		gate.Value(s, &n.Spec.ConfigSource) //nolint:staticcheck // dropped because it is deprecated
		gate.Value(s, &n.Status.Config)
	}},
}

func defaultNode(n *corev1.Node) {
	// Old clients write only podCIDR, so it wins where the two disagree.
	switch spec := &n.Spec; {
	case spec.PodCIDR != "" && (len(spec.PodCIDRs) == 0 || spec.PodCIDRs[0] != spec.PodCIDR):
		spec.PodCIDRs = []string{spec.PodCIDR}
	case len(spec.PodCIDRs) > 0:
		spec.PodCIDR = spec.PodCIDRs[0]
	}
	if n.Status.Allocatable == nil {
		n.Status.Allocatable = n.Status.Capacity.DeepCopy()
	}
	podspec.RoundResources(n.Status.Capacity)
	podspec.RoundResources(n.Status.Allocatable)
}

func checkNode(f check.Field, n *corev1.Node) {
	var taints check.Seen[corev1.Taint]
	for f, taint := range check.Each(f.At("metadata.taints"), n.Spec.Taints) { // upstream's path for spec.taints
		f.At("key").Is(taint.Key, check.QualifiedName)
		f.At("value").Is(taint.Value, check.LabelValue)
		podrules.TaintEffect(f.At("effect"), taint.Effect)
		if taints.Again(corev1.Taint{Key: taint.Key, Effect: taint.Effect}) {
			f.Duplicate(taint.ToString())
		}
	}
	for name, amount := range n.Status.Capacity {
		f.At("status.capacity").At(string(name)).ResourceAmount(name, amount)
	}
	for name, amount := range n.Status.Allocatable {
		f.At("status.allocatable").At(string(name)).ResourceAmount(name, amount)
	}
	for f, cidr := range check.Each(f.At("spec.podCIDRs"), n.Spec.PodCIDRs) {
		f.CIDR(*cidr)
	}
	f.At("spec.podCIDRs").OnePerFamily(n.Spec.PodCIDRs)
}

func checkNodeUpdate(f check.Field, n, old *corev1.Node) {
	check.Ratchet(f, n, old, func(f check.Field, n *corev1.Node) {
		var addresses check.Seen[corev1.NodeAddress]
		for f, address := range check.Each(f.At("status.addresses"), n.Status.Addresses) {
			addresses.Unique(f, *address)
		}
	})
	const why = "cannot change once it is set"
	f.At("spec.podCIDRs").ForbidIf(len(old.Spec.PodCIDRs) > 0 && !slices.Equal(n.Spec.PodCIDRs, old.Spec.PodCIDRs), why)
	f.At("spec.providerID").ForbidIf(old.Spec.ProviderID != "" && n.Spec.ProviderID != old.Spec.ProviderID, why)
	f.At("spec.externalID").ForbidIf(n.Spec.DoNotUseExternalID != old.Spec.DoNotUseExternalID, "cannot change")
}

func warnNode(f check.Field, n *corev1.Node) {
	if n.Spec.DoNotUseExternalID != "" {
		f.At("spec.externalID").Warn("nothing reads this field")
	}
	for f, cidr := range check.Each(f.At("spec.podCIDRs"), n.Spec.PodCIDRs) {
		f.WarnCIDR(*cidr)
	}
}

var nodeColumns = []rest.Column[*corev1.Node]{
	column.Name[*corev1.Node](),
	column.Text("Status", "Whether the node is ready, and takes new pods.", nodeStatus),
	column.Text("Roles", "The roles in the node's labels.", nodeRoles),
	column.Age[*corev1.Node](),
	column.Text("Version", "The kubelet's version.", func(n *corev1.Node) string { return n.Status.NodeInfo.KubeletVersion }),
	addressColumn("Internal-IP", corev1.NodeInternalIP),
	addressColumn("External-IP", corev1.NodeExternalIP),
	infoColumn("OS-Image", "The node's operating system.", func(i *corev1.NodeSystemInfo) string { return i.OSImage }),
	infoColumn("Kernel-Version", "The node's kernel.", func(i *corev1.NodeSystemInfo) string { return i.KernelVersion }),
	infoColumn("Container-Runtime", "The node's container runtime.", func(i *corev1.NodeSystemInfo) string { return i.ContainerRuntimeVersion }),
}

func addressColumn(name string, kind corev1.NodeAddressType) rest.Column[*corev1.Node] {
	return column.Wide(column.Text(name, "The node's first address of this type.", func(n *corev1.Node) string {
		for _, address := range n.Status.Addresses {
			if address.Type == kind {
				return address.Address
			}
		}
		return column.None
	}))
}

func infoColumn(name, description string, cell func(*corev1.NodeSystemInfo) string) rest.Column[*corev1.Node] {
	return column.Wide(column.Text(name, description, func(n *corev1.Node) string { return cmp.Or(cell(&n.Status.NodeInfo), column.Unknown) }))
}

func nodeStatus(n *corev1.Node) string {
	status := "Unknown"
	for _, c := range n.Status.Conditions {
		if c.Type == corev1.NodeReady {
			if status = "NotReady"; c.Status == corev1.ConditionTrue {
				status = "Ready"
			}
		}
	}
	if n.Spec.Unschedulable {
		status += ",SchedulingDisabled"
	}
	return status
}

func nodeRoles(n *corev1.Node) string {
	roles := map[string]bool{n.Labels["kubernetes.io/role"]: true}
	for key := range n.Labels {
		if role, ok := strings.CutPrefix(key, "node-role.kubernetes.io/"); ok {
			roles[role] = true
		}
	}
	delete(roles, "")
	return column.OrNone(strings.Join(slices.Sorted(maps.Keys(roles)), ","))
}
