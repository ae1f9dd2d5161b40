// Package node declares runtime classes.
package node

import (
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/rest"
)

type class = nodev1.RuntimeClass

// RuntimeClasses declares the container runtimes that a pod can choose from.
var RuntimeClasses = rest.Resource[class]{
	Names:  declare.ClusterWide(nodev1.SchemeGroupVersion, "runtimeclasses"),
	Policy: rest.Policy{CreateOnUpdate: true, RequireResourceVersion: true, Incompatible: []string{"node.k8s.io/v1alpha1"}},
	Validate: declare.Rules[class]{
		Always: checkClass, AnyFinalizer: true,
		OnUpdate: func(f check.Field, c, old *class) { check.Immutable(f.At("handler"), c.Handler, old.Handler) },
	}.Validate,
	Columns: column.Table(column.Text("Handler", "The runtime's name in the CRI.", func(c *class) string { return c.Handler })),
}

func checkClass(f check.Field, c *class) {
	f.At("handler").Is(c.Handler, check.Label)
	if c.Overhead != nil {
		podrules.Overhead(f.At("overhead"), c.Overhead.PodFixed)
	}
	if c.Scheduling == nil {
		return
	}
	f.At("scheduling.nodeSelector").Labels(c.Scheduling.NodeSelector)
	f = f.At("scheduling.tolerations")
	podrules.Tolerations(f.At("tolerations"), c.Scheduling.Tolerations)
	var seen check.Seen[corev1.Toleration]
	for i, t := range c.Scheduling.Tolerations {
		t.TolerationSeconds = nil
		seen.Unique(f.Index(i), t)
	}
}
