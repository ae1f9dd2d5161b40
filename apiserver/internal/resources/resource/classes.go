// Package resource declares the kinds of dynamic resource allocation: device classes, the slices in which
// drivers offer devices, and the claims on them.
package resource

import (
	"encoding/json"
	"strings"

	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/rest"
)

var (
	v1 = resourcev1.SchemeGroupVersion
	// Of the older versions only v1beta2 has the protobuf of v1, and for a DeviceClass v1beta1 too.
	alphas   = []string{"resource.k8s.io/v1alpha1", "resource.k8s.io/v1alpha2", "resource.k8s.io/v1alpha3"}
	unlikeV1 = append([]string{"resource.k8s.io/v1beta1"}, alphas...)
	policy   = rest.Policy{ReturnDeleted: true, Incompatible: unlikeV1}
)

// maxList bounds most lists of this group.
const maxList = 32

type class = resourcev1.DeviceClass

// DeviceClasses declares the kinds of device that can be claimed.
var DeviceClasses = rest.Resource[class]{
	Names:  declare.ClusterWide(v1, "deviceclasses"),
	Policy: rest.Policy{ReturnDeleted: true, Incompatible: alphas},
	Prepare: gate.Off[class]{{Name: "DRAExtendedResource", Fields: "spec.extendedResourceName", Sweep: func(s *gate.Sweep, c *class) {
		gate.Value(s, &c.Spec.ExtendedResourceName)
	}}}.Drop,
	SpecChanged: func(c, old *class) bool { return !check.Equal(&c.Spec, &old.Spec) },
	Validate: declare.Always(func(f check.Field, c *class) {
		checkSelectors(f.At("spec.selectors"), c.Spec.Selectors)
		f.At("spec.config").MaxItems(len(c.Spec.Config), maxList)
		for f, config := range check.Each(f.At("spec.config"), c.Spec.Config) {
			checkConfig(f, config.DeviceConfiguration)
		}
	}),
	Columns: column.Table[*class](),
}

func checkSelectors(f check.Field, selectors []resourcev1.DeviceSelector) {
	if !f.MaxItems(len(selectors), maxList) {
		return
	}
	for f, s := range check.Each(f, selectors) {
		if f.At("cel").NeedIf(s.CEL == nil) && f.At("cel.expression").MaxBytes(len(s.CEL.Expression), 10<<10) {
			f.At("cel.expression").Is(s.CEL.Expression, isExpression)
		}
	}
}

func checkConfig(f check.Field, config resourcev1.DeviceConfiguration) {
	if f = f.At("opaque"); f.NeedIf(config.Opaque == nil) {
		f.At("driver").DriverName(config.Opaque.Driver)
		checkDocument(f.At("parameters"), config.Opaque.Parameters.Raw)
	}
}

// checkDocument checks what only a driver understands.
func checkDocument(f check.Field, raw []byte) {
	var object map[string]json.RawMessage
	if f.NeedIf(len(raw) == 0) && f.MaxBytes(len(raw), 10<<10) && json.Unmarshal(raw, &object) != nil {
		f.Invalid("<not shown>", "must be a JSON object")
	}
}

func checkPoolName(f check.Field, name string) {
	if !f.Need(name) {
		return
	}
	f.MaxBytes(len(name), 253)
	for part := range strings.SplitSeq(name, "/") {
		f.Is(part, check.Subdomain)
	}
}

// checkAttributeName checks IDENTIFIER or DOMAIN/IDENTIFIER.
func checkAttributeName(f check.Field, name string) {
	if !f.Need(name) || strings.Count(name, "/") > 1 {
		return
	}
	domain, id, qualified := strings.Cut(name, "/")
	if qualified {
		f.DriverName(domain)
	} else {
		id = name
	}
	f.MaxBytes(len(id), 32)
	f.NeedIs(id, content.IsCIdentifier)
}
