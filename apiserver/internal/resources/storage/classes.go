// Package storage declares the classes of volumes, and what CSI drivers say about themselves.
package storage

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/rest"
)

var v1 = storagev1.SchemeGroupVersion

type class = storagev1.StorageClass

// Classes declares storage classes.
var Classes = rest.Resource[class]{
	Names:  declare.ClusterWide(v1, "storageclasses", "sc"),
	Policy: rest.Policy{ReturnDeleted: true},
	Default: func(c *class) {
		check.DefaultPtr(&c.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
		check.DefaultPtr(&c.VolumeBindingMode, storagev1.VolumeBindingImmediate)
	},
	Validate: declare.Rules[class]{Always: checkClass, OnUpdate: checkClassUpdate, Warnings: func(f check.Field, c *class) {
		for f, term := range check.Each(f.At("allowedTopologies"), c.AllowedTopologies) {
			for f, r := range check.Each(f.At("matchLabelExpressions"), term.MatchLabelExpressions) {
				podrules.WarnNodeLabel(f.At("key"), r.Key)
			}
		}
	}}.Validate,
	Columns: []rest.Column[*class]{
		{Name: "Name", Format: "name", Description: "The class's name, and whether it is the default.", Value: func(c *class, _ time.Time) any {
			if c.Annotations["storageclass.kubernetes.io/is-default-class"] == "true" || c.Annotations["storageclass.beta.kubernetes.io/is-default-class"] == "true" {
				return c.Name + " (default)"
			}
			return c.Name
		}},
		column.Text("Provisioner", "Who makes its volumes.", func(c *class) string { return c.Provisioner }),
		column.Text("ReclaimPolicy", "What happens to a released volume.", func(c *class) string { return string(*c.ReclaimPolicy) }),
		column.Text("VolumeBindingMode", "When a claim gets its volume.", func(c *class) string { return string(*c.VolumeBindingMode) }),
		column.Untyped(column.Flag("AllowVolumeExpansion", "Whether its volumes can grow.", func(c *class) bool { return ptr.Deref(c.AllowVolumeExpansion, false) })),
		column.Age[*class](),
	},
}

// fixed is the reason for a field that existing volumes were made by. Helm and kubectl apply --force react to it.
const fixed = "field is immutable"

func checkClass(f check.Field, c *class) {
	f.At("provisioner").NeedIs(strings.ToLower(c.Provisioner), check.QualifiedName)
	checkParameters(f.At("parameters"), c.Parameters)
	if *c.ReclaimPolicy != "" {
		check.OneOf(f.At("reclaimPolicy"), *c.ReclaimPolicy, "Delete", "Retain")
	}
	check.OneOf(f.At("volumeBindingMode"), *c.VolumeBindingMode, "Immediate", "WaitForFirstConsumer")
	var terms check.Seen[string]
	for f, term := range check.Each(f.At("allowedTopologies"), c.AllowedTopologies) {
		f, meaning := f.At("matchLabelExpressions"), map[string][]string{}
		for f, r := range check.Each(f, term.MatchLabelExpressions) {
			if f.At("key").Is(r.Key, check.QualifiedName); meaning[r.Key] != nil {
				f.At("key").Duplicate(r.Key)
			}
			meaning[r.Key] = append([]string{}, slices.Sorted(slices.Values(r.Values))...)
			f.At("values").NeedIf(len(r.Values) == 0)
			var values check.Seen[string]
			for f, value := range check.Each(f.At("values"), r.Values) {
				values.Unique(f, *value)
			}
		}
		if terms.Again(fmt.Sprintf("%q", meaning)) || len(meaning) == 0 { // an empty term says what having none says
			f.Duplicate(term.MatchLabelExpressions)
		}
	}
}

func checkClassUpdate(f check.Field, c, old *class) {
	f.At("provisioner").ForbidIf(c.Provisioner != old.Provisioner, fixed)
	f.At("parameters").ForbidIf(!check.Equal(c.Parameters, old.Parameters), fixed)
	f.At("reclaimPolicy").ForbidIf(*c.ReclaimPolicy != *old.ReclaimPolicy, fixed)
	check.Immutable(f.At("volumeBindingMode"), c.VolumeBindingMode, old.VolumeBindingMode)
}

func checkParameters(f check.Field, parameters map[string]string) {
	if _, ok := parameters[""]; ok {
		f.Invalid("", "a parameter needs a name")
	}
	if f.MaxBytes(len(parameters), 512) {
		f.MaxBytes(sizeOf(parameters), 256<<10)
	}
}

func sizeOf(m map[string]string) (size int) {
	for key, value := range m {
		size += len(key) + len(value)
	}
	return size
}

type attributesClass = storagev1.VolumeAttributesClass

// AttributesClasses declares the settings of a volume that can change after it is made.
var AttributesClasses = rest.Resource[attributesClass]{
	Names:  declare.ClusterWide(v1, "volumeattributesclasses", "vac"),
	Policy: rest.Policy{ReturnDeleted: true},
	Validate: declare.Rules[attributesClass]{
		Always: func(f check.Field, c *attributesClass) {
			f.At("driverName").NeedIs(strings.ToLower(c.DriverName), check.QualifiedName)
			f.At("parameters").NeedIf(len(c.Parameters) == 0)
			checkParameters(f.At("parameters"), c.Parameters)
		},
		OnUpdate: func(f check.Field, c, old *attributesClass) {
			f.At("driverName").ForbidIf(c.DriverName != old.DriverName, fixed)
			f.At("parameters").ForbidIf(!check.Equal(c.Parameters, old.Parameters), fixed)
		},
	}.Validate,
	Columns: column.Table(column.Text("DriverName", "The CSI driver that it is for.", func(c *attributesClass) string { return c.DriverName })),
}
