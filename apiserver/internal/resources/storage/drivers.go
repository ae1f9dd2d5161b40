package storage

import (
	"cmp"
	"slices"
	"strings"

	storagev1 "k8s.io/api/storage/v1"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/rest"
)

type driver = storagev1.CSIDriver

// Drivers declares how each CSI driver wants to be treated.
var Drivers = rest.Resource[driver]{
	Names:   declare.ClusterWide(v1, "csidrivers"),
	Policy:  rest.Policy{ReturnDeleted: true, RequireResourceVersion: true},
	Default: defaultDriver,
	Prepare: func(c *rest.Call, d, old *driver) {
		driverGates.Drop(c, d, old)
		if old != nil && !check.Equal(&d.Spec, &old.Spec) {
			d.Generation++ // this kind counts from 0
		}
	},
	Validate: declare.Rules[driver]{Always: checkDriver, OnUpdate: func(f check.Field, d, old *driver) {
		check.Immutable(f.At("spec.attachedRequired"), d.Spec.AttachRequired, old.Spec.AttachRequired)
		check.Immutable(f.At("spec.volumeLifecycleModes"), d.Spec.VolumeLifecycleModes, old.Spec.VolumeLifecycleModes)
	}}.Validate,
	Columns: column.Table(
		column.Flag("AttachRequired", "Whether its volumes are attached first.", func(d *driver) bool { return *d.Spec.AttachRequired }),
		column.Flag("PodInfoOnMount", "Whether it is told of the pod.", func(d *driver) bool { return *d.Spec.PodInfoOnMount }),
		column.Flag("StorageCapacity", "Whether it reports its free space.", func(d *driver) bool { return *d.Spec.StorageCapacity }),
		column.Text("TokenRequests", "The audiences of the tokens that it gets.", func(d *driver) string {
			if len(d.Spec.TokenRequests) == 0 {
				return column.Unset
			}
			return column.Join(d.Spec.TokenRequests, func(r storagev1.TokenRequest) string { return r.Audience })
		}),
		column.Flag("RequiresRepublish", "Whether its mounts are repeated.", func(d *driver) bool { return *d.Spec.RequiresRepublish }),
		column.Text("Modes", "The kinds of volume that it serves.", func(d *driver) string {
			return cmp.Or(column.Join(d.Spec.VolumeLifecycleModes, func(m storagev1.VolumeLifecycleMode) string { return string(m) }), column.None)
		}),
	),
}

var driverGates = gate.Off[driver]{{
	Name: "MutableCSINodeAllocatableCount", Fields: "spec.nodeAllocatableUpdatePeriodSeconds",
	Sweep: func(s *gate.Sweep, d *driver) { gate.Value(s, &d.Spec.NodeAllocatableUpdatePeriodSeconds) },
}}

func defaultDriver(d *driver) {
	spec := &d.Spec
	check.DefaultPtr(&spec.AttachRequired, true)
	check.DefaultPtr(&spec.PodInfoOnMount, false)
	check.DefaultPtr(&spec.StorageCapacity, false)
	check.DefaultPtr(&spec.RequiresRepublish, false)
	check.DefaultPtr(&spec.SELinuxMount, false)
	check.DefaultPtr(&spec.FSGroupPolicy, storagev1.ReadWriteOnceWithFSTypeFSGroupPolicy)
	if len(spec.VolumeLifecycleModes) == 0 {
		spec.VolumeLifecycleModes = []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent}
	}
}

func checkDriver(f check.Field, d *driver) {
	f = f.At("spec")
	check.MaybeOneOf(f.At("fsGroupPolicy"), d.Spec.FSGroupPolicy, "File", "None", "ReadWriteOnceWithFSType")
	for _, mode := range d.Spec.VolumeLifecycleModes {
		check.OneOf(f.At("volumeLifecycleModes"), mode, "Persistent", "Ephemeral")
	}
	var audiences check.Seen[string]
	for f, r := range check.Each(f.At("tokenRequests"), d.Spec.TokenRequests) {
		if audiences.Unique(f.At("audience"), r.Audience) {
			check.MaybeBetween(f.At("expirationSeconds"), r.ExpirationSeconds, 600, 1<<32)
		}
	}
}

type csiNode = storagev1.CSINode

// Nodes declares which CSI drivers each node has.
var Nodes = rest.Resource[csiNode]{
	Names:  declare.ClusterWide(v1, "csinodes"),
	Policy: rest.Policy{ReturnDeleted: true, RequireResourceVersion: true},
	Validate: declare.Rules[csiNode]{Always: checkNode, OnUpdate: func(f check.Field, n, old *csiNode) {
		for _, d := range n.Spec.Drivers {
			if slices.ContainsFunc(old.Spec.Drivers, func(was storagev1.CSINodeDriver) bool { return was.Name == d.Name && !check.Equal(was, d) }) {
				f.At("spec.drivers").Invalid(d, fixed)
			}
		}
	}}.Validate,
	Columns: column.Table(column.Number("Drivers", "The number of drivers on the node.", func(n *csiNode) int { return len(n.Spec.Drivers) })),
}

func checkNode(f check.Field, n *csiNode) {
	var names check.Seen[string]
	for f, d := range check.Each(f.At("spec.drivers"), n.Spec.Drivers) {
		f.At("name").DriverName(d.Name)
		names.Unique(f.At("name"), d.Name)
		if f.At("nodeID").Need(d.NodeID) && len(d.NodeID) > 256 {
			f.At("nodeID").Invalid(d.NodeID, "can have at most 256 characters")
		}
		if d.Allocatable != nil {
			check.MaybeNonNegative(f.At("allocatable.count"), d.Allocatable.Count)
		}
		var keys check.Seen[string]
		for _, key := range d.TopologyKeys {
			f.Need(key)
			keys.Unique(f, key)
			f.Is(strings.ToLower(key), check.QualifiedName)
		}
	}
}
