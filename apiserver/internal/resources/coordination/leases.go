// Package coordination declares leases.
package coordination

import (
	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/rest"
)

type lease = coordinationv1.Lease

// Leases declares the heartbeats of nodes and the locks of leaders.
var Leases = rest.Resource[lease]{
	Names:  declare.Namespaced(coordinationv1.SchemeGroupVersion, "leases"),
	Policy: rest.Policy{CreateOnUpdate: true, RequireResourceVersion: true},
	Prepare: gate.Off[lease]{{Name: "CoordinatedLeaderElection", Fields: "spec.strategy and spec.preferredHolder", Sweep: func(s *gate.Sweep, l *lease) {
		gate.Value(s, &l.Spec.Strategy)
		gate.Value(s, &l.Spec.PreferredHolder)
	}}}.Drop,
	Validate: declare.Rules[lease]{AnyFinalizer: true, Always: func(f check.Field, l *lease) {
		check.MaybeAtLeast(f.At("spec.leaseDurationSeconds"), l.Spec.LeaseDurationSeconds, 1)
		check.MaybeNonNegative(f.At("spec.leaseTransitions"), l.Spec.LeaseTransitions)
	}}.Validate,
	Columns: column.Table(column.Text("Holder", "Who holds the lease.", func(l *lease) string { return ptr.Deref(l.Spec.HolderIdentity, "") })),
}
