// Package scheduling declares priority classes.
package scheduling

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/rest"
)

type class = schedulingv1.PriorityClass

// SystemClasses are the values of the classes that every cluster has. No other can come near them.
var SystemClasses = map[string]int32{"system-node-critical": 2_000_001_000, "system-cluster-critical": 2_000_000_000}

const highestUserPriority = 1_000_000_000

// PriorityClasses declares priority classes.
var PriorityClasses = rest.Resource[class]{
	Names:       declare.ClusterWide(schedulingv1.SchemeGroupVersion, "priorityclasses", "pc"),
	Default:     func(c *class) { check.DefaultPtr(&c.PreemptionPolicy, corev1.PreemptLowerPriority) },
	SpecChanged: func(_, _ *class) bool { return false },
	Validate: declare.Rules[class]{OnCreate: checkClass, OnUpdate: func(f check.Field, c, old *class) {
		f.At("value").ForbidIf(c.Value != old.Value, "cannot change, because running pods have copied it")
		check.Immutable(f.At("preemptionPolicy"), c.PreemptionPolicy, old.PreemptionPolicy)
	}}.Validate,
	Columns: append(column.Table(
		column.Number("Value", "The priority of its pods.", func(c *class) int32 { return c.Value }),
		column.Flag("Global-Default", "Whether pods without a class get this one.", func(c *class) bool { return c.GlobalDefault }),
	), column.Text("PreemptionPolicy", "Whether its pods displace others.", func(c *class) string { return string(*c.PreemptionPolicy) })),
}

func checkClass(f check.Field, c *class) {
	if strings.HasPrefix(c.Name, "system-") {
		value, known := SystemClasses[c.Name]
		f.At("metadata.name").ForbidIf(!known || c.Value != value || c.GlobalDefault, `names that start with "system-" are reserved for the built-in classes`)
	} else {
		f.At("value").ForbidIf(c.Value > highestUserPriority, "must not exceed 1000000000")
	}
	podrules.PreemptionPolicy(f.At("preemptionPolicy"), c.PreemptionPolicy)
}
