package resource

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/rest"
)

type (
	claim    = resourcev1.ResourceClaim
	template = resourcev1.ResourceClaimTemplate
	devices  = resourcev1.DeviceClaim
)

// Claims declares the requests for devices, and what was allocated to them.
var Claims = rest.Resource[claim]{
	Names:    declare.Namespaced(v1, "resourceclaims"),
	Policy:   policy,
	Default:  func(c *claim) { defaultDevices(&c.Spec.Devices) },
	Prepare:  gate.Within(claimGates, devicesOfClaim).Drop,
	Validate: validator("spec", devicesOfClaim, func(check.Field, *claim) {}),
	Status: &rest.Part[*claim]{
		Prepare: prepareStatus,
		Validate: func(c *rest.Call, obj, old *claim) field.ErrorList {
			return append(statusRules.Validate(c, obj, old), adminResults(c, obj, old)...)
		},
		Ignored: [][]string{{"spec"}, {"metadata"}},
	},
	Columns: column.Table(column.Text("State", "How far the claim has come.", stateCell)),
}

// ClaimTemplates declares the templates from which each pod gets a claim of its own.
var ClaimTemplates = rest.Resource[template]{
	Names:    declare.Namespaced(v1, "resourceclaimtemplates"),
	Policy:   policy,
	Default:  func(t *template) { defaultDevices(&t.Spec.Spec.Devices) },
	Prepare:  gate.Within(claimGates, devicesOfTemplate).Drop,
	Validate: validator("spec.spec", devicesOfTemplate, func(f check.Field, t *template) { f.At("spec.metadata").TemplateMeta(&t.Spec.ObjectMeta) }),
	Columns:  column.Table[*template](),
}

func devicesOfClaim(c *claim) *devices       { return &c.Spec.Devices }
func devicesOfTemplate(t *template) *devices { return &t.Spec.Spec.Devices }

// validator checks an object whose claim's spec is at path, and whose own spec never changes.
func validator[T any](path string, devicesOf func(*T) *devices, more func(check.Field, *T)) func(*rest.Call, *T, *T) field.ErrorList {
	return func(c *rest.Call, obj, old *T) field.ErrorList {
		return declare.Rules[T]{
			Always: func(f check.Field, obj *T) {
				more(f, obj)
				checkDevices(f.At(path).At("devices"), devicesOf(obj))
			},
			OnCreate: func(f check.Field, obj *T) {
				for f, r := range check.Each(f.At("spec.devices.requests"), devicesOf(obj).Requests) {
					if r.Exactly != nil && ptr.Deref(r.Exactly.AdminAccess, false) {
						needAdminNamespace(c, f.At("adminAccess"))
					}
				}
			},
			OnUpdate: func(f check.Field, obj, old *T) { check.Immutable(f.At("spec"), specOf(obj), specOf(old)) },
		}.Validate(c, obj, old)
	}
}

func specOf(obj any) any {
	if t, ok := obj.(*template); ok {
		return t.Spec
	}
	return obj.(*claim).Spec
}

// needAdminNamespace keeps access to devices that others are using to namespaces that are marked for it.
func needAdminNamespace(c *rest.Call, f check.Field) {
	switch ns, err := rest.ClientFor[corev1.Namespace](c.Registry).Get(c.Context, "", c.Namespace); {
	case err != nil:
		f.Add(field.InternalError(f.Path(), err))
	case ns.Labels[resourcev1.DRAAdminNamespaceLabelKey] != "true":
		f.Forbidden("needs the label " + resourcev1.DRAAdminNamespaceLabelKey + "=true on the namespace")
	}
}

func stateCell(c *claim) string {
	var states []string
	if c.DeletionTimestamp != nil {
		states = append(states, "deleted")
	}
	if c.Status.Allocation != nil {
		if states = append(states, "allocated"); len(c.Status.ReservedFor) > 0 {
			states = append(states, "reserved")
		}
	}
	if len(states) == 0 {
		return "pending"
	}
	return strings.Join(states, ",")
}

// Tolerations and distinctAttribute belong to gates that are off too, but 1.34 keeps them.
var claimGates = gate.Off[devices]{
	{Name: "DRAConsumableCapacity", Fields: "requests' capacity", Sweep: func(s *gate.Sweep, d *devices) {
		eachRequest(d, func(r *resourcev1.ExactDeviceRequest) { gate.Value(s, &r.Capacity) }, func(r *resourcev1.DeviceSubRequest) { gate.Value(s, &r.Capacity) })
	}},
}

func eachRequest(d *devices, exact func(*resourcev1.ExactDeviceRequest), alternative func(*resourcev1.DeviceSubRequest)) {
	for _, r := range d.Requests {
		if r.Exactly != nil {
			exact(r.Exactly)
		}
		for i := range r.FirstAvailable {
			alternative(&r.FirstAvailable[i])
		}
	}
}

func defaultDevices(d *devices) {
	complete := func(mode *resourcev1.DeviceAllocationMode, count *int64, tolerations []resourcev1.DeviceToleration) {
		for i := range tolerations {
			check.Default(&tolerations[i].Operator, resourcev1.DeviceTolerationOpEqual)
		}
		if check.Default(mode, resourcev1.DeviceAllocationModeExactCount); *mode == resourcev1.DeviceAllocationModeExactCount {
			check.Default(count, 1)
		}
	}
	eachRequest(d, func(r *resourcev1.ExactDeviceRequest) { complete(&r.AllocationMode, &r.Count, r.Tolerations) },
		func(r *resourcev1.DeviceSubRequest) { complete(&r.AllocationMode, &r.Count, r.Tolerations) })
}

func checkDevices(f check.Field, d *devices) {
	f.At("requests").MaxItems(len(d.Requests), maxList)
	var names check.Seen[string]
	for f, r := range check.Each(f.At("requests"), d.Requests) {
		f.At("name").Is(r.Name, check.Label)
		names.Unique(f.At("name"), r.Name)
		checkRequest(f, r)
	}
	f.At("constraints").MaxItems(len(d.Constraints), maxList)
	for constraint, c := range check.Each(f.At("constraints"), d.Constraints) {
		checkRequestNames(constraint.At("requests"), c.Requests, d)
		f, name := constraint.At("matchAttribute"), string(ptr.Deref(c.MatchAttribute, ""))
		if c.MatchAttribute == nil && c.DistinctAttribute != nil {
			f, name = constraint.At("distinctAttribute"), string(*c.DistinctAttribute)
		}
		if checkAttributeName(f, name); name != "" && !strings.Contains(name, "/") {
			f.Invalid(name, "needs the attribute's domain")
		}
	}
	f.At("config").MaxItems(len(d.Config), maxList)
	for f, c := range check.Each(f.At("config"), d.Config) {
		checkRequestNames(f.At("requests"), c.Requests, d)
		checkConfig(f, c.DeviceConfiguration)
	}
}

func checkRequest(f check.Field, r *resourcev1.DeviceRequest) {
	if e := r.Exactly; e != nil {
		checkWish(f.At("exactly"), e.DeviceClassName, e.Selectors, e.AllocationMode, e.Count)
		checkTolerations(f.At("exactly.tolerations"), e.Tolerations)
		if len(r.FirstAvailable) > 0 {
			f.Invalid(nil, "takes exactly or firstAvailable, not both")
		}
	} else if len(r.FirstAvailable) == 0 {
		f.Required("needs exactly or firstAvailable")
	}
	f.At("firstAvailable").MaxItems(len(r.FirstAvailable), 8)
	var names check.Seen[string]
	for f, s := range check.Each(f.At("firstAvailable"), r.FirstAvailable) {
		f.At("name").Is(s.Name, check.Label)
		names.Unique(f.At("name"), s.Name)
		checkWish(f, s.DeviceClassName, s.Selectors, s.AllocationMode, s.Count)
		checkTolerations(f.At("tolerations"), s.Tolerations)
	}
}

func checkTolerations(f check.Field, tolerations []resourcev1.DeviceToleration) {
	for f, t := range check.Each(f, tolerations) {
		f.At("key").EmptyOr(t.Key, check.QualifiedName)
		check.OneOf(f.At("operator"), t.Operator, "Equal", "Exists")
		if f.At("value").Is(t.Value, check.LabelValue); t.Operator == resourcev1.DeviceTolerationOpExists && t.Value != "" {
			f.At("value").Invalid(t.Value, "Exists takes no value")
		}
		check.OneOf(f.At("effect"), t.Effect, "", "NoExecute", "NoSchedule")
	}
}

func checkWish(f check.Field, class string, selectors []resourcev1.DeviceSelector, mode resourcev1.DeviceAllocationMode, count int64) {
	f.At("deviceClassName").NeedIs(class, check.Subdomain)
	checkSelectors(f.At("selectors"), selectors)
	switch {
	case !check.OneOf(f.At("allocationMode"), mode, "All", "ExactCount"):
	case mode == resourcev1.DeviceAllocationModeExactCount:
		check.AtLeast(f.At("count"), count, 1)
	case count != 0:
		f.At("count").Invalid(count, "cannot be set when all devices are asked for")
	}
}

func checkRequestNames(f check.Field, names []string, d *devices) {
	f.MaxItems(len(names), maxList)
	var seen check.Seen[string]
	for f, name := range check.Each(f, names) {
		checkRequestName(f, *name, d)
		seen.Unique(f, *name)
	}
}

func checkRequestName(f check.Field, name string, d *devices) {
	request, alternative, nested := strings.Cut(name, "/")
	if !slices.ContainsFunc(d.Requests, func(r resourcev1.DeviceRequest) bool {
		return r.Name == request && (!nested || slices.ContainsFunc(r.FirstAvailable, func(s resourcev1.DeviceSubRequest) bool { return s.Name == alternative }))
	}) {
		f.Invalid(name, "must be a request of the claim, as NAME or NAME/ALTERNATIVE")
	}
}
