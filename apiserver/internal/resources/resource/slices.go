package resource

import (
	"strings"

	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/rest"
)

type slice = resourcev1.ResourceSlice

// Slices declares the devices that drivers offer.
var Slices = rest.Resource[slice]{
	Names:       declare.ClusterWide(v1, "resourceslices"),
	Policy:      rest.Policy{ReturnDeleted: true, IndexField: "spec.nodeName", Incompatible: unlikeV1},
	Prepare:     sliceGates.Drop,
	SpecChanged: func(s, old *slice) bool { return !check.Equal(&s.Spec, &old.Spec) },
	Validate: declare.Rules[slice]{Always: checkSlice, OnUpdate: func(f check.Field, s, old *slice) {
		check.Immutable(f.At("spec.pool.name"), s.Spec.Pool.Name, old.Spec.Pool.Name)
		check.Immutable(f.At("spec.driver"), s.Spec.Driver, old.Spec.Driver)
		check.Immutable(f.At("spec.nodeName"), s.Spec.NodeName, old.Spec.NodeName)
	}}.Validate,
	Fields: map[string]func(*slice) string{"spec.nodeName": nodeOf, "spec.driver": driverOf},
	Columns: column.Table(
		column.Text("Node", "The node that has the devices.", nodeOf),
		column.Text("Driver", "The driver that offers them.", driverOf),
		column.Text("Pool", "The pool that they belong to.", func(s *slice) string { return s.Spec.Pool.Name }),
	),
}

func nodeOf(s *slice) string   { return ptr.Deref(s.Spec.NodeName, "") }
func driverOf(s *slice) string { return s.Spec.Driver }

func inDevices(sweep func(*gate.Sweep, *resourcev1.Device)) func(*gate.Sweep, *slice) {
	return func(s *gate.Sweep, slice *slice) {
		for i := range slice.Spec.Devices {
			sweep(s, &slice.Spec.Devices[i])
		}
	}
}

var sliceGates = gate.Off[slice]{
	{Name: "DRADeviceTaints", Fields: "devices' taints", Sweep: inDevices(func(s *gate.Sweep, d *resourcev1.Device) { gate.List(s, &d.Taints) })},
	{Name: "DRAPartitionableDevices", Fields: "counters and per-device node selection", Sweep: func(s *gate.Sweep, slice *slice) {
		gate.List(s, &slice.Spec.SharedCounters)
		gate.Value(s, &slice.Spec.PerDeviceNodeSelection)
		inDevices(func(s *gate.Sweep, d *resourcev1.Device) {
			gate.List(s, &d.ConsumesCounters)
			gate.Value(s, &d.NodeName)
			gate.Value(s, &d.NodeSelector)
			gate.Value(s, &d.AllNodes)
		})(s, slice)
	}},
	{Name: "DRADeviceBindingConditions", Fields: "devices' binding fields", Sweep: inDevices(func(s *gate.Sweep, d *resourcev1.Device) {
		gate.Value(s, &d.BindsToNode)
		gate.List(s, &d.BindingConditions)
		gate.List(s, &d.BindingFailureConditions)
	})},
	{Name: "DRAConsumableCapacity", Fields: "allowMultipleAllocations and requestPolicy", Sweep: inDevices(func(s *gate.Sweep, d *resourcev1.Device) {
		gate.Value(s, &d.AllowMultipleAllocations)
		for name, capacity := range d.Capacity {
			if s.Found(capacity.RequestPolicy != nil) {
				d.Capacity[name] = resourcev1.DeviceCapacity{Value: capacity.Value}
			}
		}
	})},
}

func checkSlice(f check.Field, s *slice) {
	f, spec := f.At("spec"), &s.Spec
	f.At("driver").DriverName(spec.Driver)
	checkPoolName(f.At("pool.name"), spec.Pool.Name)
	check.AtLeast(f.At("pool.resourceSliceCount"), spec.Pool.ResourceSliceCount, 1)
	check.NonNegative(f.At("pool.generation"), spec.Pool.Generation)

	f.At("nodeName").NilOr(spec.NodeName, check.Subdomain)
	f.At("nodeSelector").NodeSelector(spec.NodeSelector)
	if selector := spec.NodeSelector; selector != nil && len(selector.NodeSelectorTerms) != 1 {
		f.At("nodeSelector.nodeSelectorTerms").Invalid(selector.NodeSelectorTerms, "must have exactly one term")
	}
	if spec.AllNodes != nil && !*spec.AllNodes {
		f.At("allNodes").Invalid(false, "must be true, or left out")
	}
	switch check.Count(nodeOf(s) != "", spec.NodeSelector != nil, ptr.Deref(spec.AllNodes, false), ptr.Deref(spec.PerDeviceNodeSelection, false)) {
	case 0:
		f.Required("needs nodeName, nodeSelector or allNodes")
	case 1:
	default:
		f.Invalid(nil, "takes only one of nodeName, nodeSelector and allNodes")
	}

	f.At("devices").MaxItems(len(spec.Devices), 128)
	var names check.Seen[string]
	for f, d := range check.Each(f.At("devices"), spec.Devices) {
		f.At("name").Is(d.Name, check.Label)
		names.Unique(f.At("name"), d.Name)
		if n := len(d.Attributes) + len(d.Capacity); n > maxList {
			f.Invalidf(n, "a device can have at most %d attributes and capacities", maxList)
		}
		for name, attribute := range d.Attributes {
			checkAttribute(f.At("attributes").Key(shortened(name)), name, attribute)
		}
		for name := range d.Capacity {
			checkAttributeName(f.At("capacity").Key(shortened(name)), string(name))
		}
	}
}

// shortened keeps an overlong key from filling the path of its error.
func shortened(name resourcev1.QualifiedName) string {
	const longest, gap = 63 + 1 + 32, "..."
	if kept := longest - len(gap); len(name) > longest {
		return string(name[:(kept+1)/2] + gap + name[len(name)-kept/2:])
	}
	return string(name)
}

func checkAttribute(f check.Field, name resourcev1.QualifiedName, a resourcev1.DeviceAttribute) {
	checkAttributeName(f, string(name))
	f.At("string").MaxBytes(len(ptr.Deref(a.StringValue, "")), 64)
	if text := a.VersionValue; text != nil {
		f.At("version").MaxBytes(len(*text), 64)
		if _, err := version.ParseSemantic(*text); err != nil || strings.TrimLeft(*text, "v \t\n") != *text {
			f.At("version").Invalid(*text, "must be a semantic version, as in 1.2.3")
		}
	}
	switch check.Count(a.BoolValue != nil, a.IntValue != nil, a.StringValue != nil, a.VersionValue != nil) {
	case 0:
		f.Required("needs a bool, int, string or version")
	case 1:
	default:
		f.Invalid(a, "takes only one of bool, int, string and version")
	}
}
