package flowcontrol

import (
	"time"

	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	"k8s.io/apiserver/pkg/apis/flowcontrol/bootstrap"
	"k8s.io/apiserver/pkg/util/shufflesharding"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

type (
	level   = flowcontrolv1.PriorityLevelConfiguration
	queuing = flowcontrolv1.QueuingConfiguration
)

// Levels declares the shares of a server's capacity.
var Levels = rest.Resource[level]{
	Names:       declare.ClusterWide(flowcontrolv1.SchemeGroupVersion, "prioritylevelconfigurations"),
	Default:     defaultLevel,
	SpecChanged: func(l, old *level) bool { return !check.Equal(&l.Spec, &old.Spec) },
	Validate:    declare.Always(checkLevel),
	Status: &rest.Part[*level]{
		Prepare: declare.KeepMetadata[*level],
		Validate: declare.Always(func(f check.Field, l *level) {
			checkConditions(f, column.Map(l.Status.Conditions, func(c flowcontrolv1.PriorityLevelConfigurationCondition) string { return string(c.Type) }))
		}),
		Ignored: [][]string{{"spec"}, {"metadata"}},
	},
	Columns: column.Table(
		column.Text("Type", "Limited, or Exempt.", func(l *level) string { return string(l.Spec.Type) }),
		rest.Column[*level]{Name: "NominalConcurrencyShares", Description: "Its share of the seats.", Value: func(l *level, _ time.Time) any {
			if l.Spec.Limited == nil {
				return column.None
			}
			return int64(*l.Spec.Limited.NominalConcurrencyShares)
		}},
		queueColumn("Queues", "The number of its queues.", func(q *queuing) int32 { return q.Queues }),
		queueColumn("HandSize", "The queues that one flow can use.", func(q *queuing) int32 { return q.HandSize }),
		queueColumn("QueueLengthLimit", "The requests that one queue holds.", func(q *queuing) int32 { return q.QueueLengthLimit }),
	),
}

func queueColumn(name, description string, cell func(*queuing) int32) rest.Column[*level] {
	return rest.Column[*level]{Name: name, Description: description, Value: func(l *level, _ time.Time) any {
		if l.Spec.Limited == nil || l.Spec.Limited.LimitResponse.Queuing == nil {
			return column.None
		}
		return int64(cell(l.Spec.Limited.LimitResponse.Queuing))
	}}
}

func defaultLevel(l *level) {
	if exempt := l.Spec.Exempt; exempt != nil {
		check.DefaultPtr(&exempt.NominalConcurrencyShares, 0)
		check.DefaultPtr(&exempt.LendablePercent, 0)
	}
	if limited := l.Spec.Limited; limited != nil {
		check.DefaultPtr(&limited.NominalConcurrencyShares, 30)
		check.DefaultPtr(&limited.LendablePercent, 0)
		if q := limited.LimitResponse.Queuing; q != nil {
			check.Default(&q.Queues, 64)
			check.Default(&q.HandSize, 8)
			check.Default(&q.QueueLengthLimit, 50)
		}
	}
}

func checkLevel(f check.Field, l *level) {
	f, spec := f.At("spec"), &l.Spec
	if fixed := bootstrap.MandatoryPriorityLevelConfigurationCatchAll; l.Name == fixed.Name && !check.Equal(spec, &fixed.Spec) {
		f.Invalid(l.Name, "the spec of this built-in level cannot change")
	}
	if (l.Name == flowcontrolv1.PriorityLevelConfigurationNameExempt) != (spec.Type == flowcontrolv1.PriorityLevelEnablementExempt) {
		f.At("type").Invalid(spec.Type, "the level called exempt, and no other, has the type Exempt")
	}
	switch {
	case !check.OneOf(f.At("type"), spec.Type, "Exempt", "Limited"):
	case spec.Type == flowcontrolv1.PriorityLevelEnablementExempt:
		if f.At("limited").ForbidIf(spec.Limited != nil, "needs the type Limited"); spec.Exempt != nil {
			check.MaybeNonNegative(f.At("exempt.nominalConcurrencyShares"), spec.Exempt.NominalConcurrencyShares)
			check.MaybeBetween(f.At("exempt.lendablePercent"), spec.Exempt.LendablePercent, 0, 100)
		}
	default:
		if f.At("exempt").ForbidIf(spec.Exempt != nil, "needs the type Exempt"); f.At("limited").NeedIf(spec.Limited == nil) {
			checkLimits(f.At("limited"), spec.Limited)
		}
	}
}

func checkLimits(f check.Field, limited *flowcontrolv1.LimitedPriorityLevelConfiguration) {
	check.MaybeNonNegative(f.At("nominalConcurrencyShares"), limited.NominalConcurrencyShares)
	check.MaybeBetween(f.At("lendablePercent"), limited.LendablePercent, 0, 100)
	check.MaybeNonNegative(f.At("borrowingLimitPercent"), limited.BorrowingLimitPercent)
	response := limited.LimitResponse
	if !check.OneOf(f.At("limitResponse.type"), response.Type, "Queue", "Reject") {
		return
	}
	f, q := f.At("limitResponse.queuing"), response.Queuing
	if response.Type == flowcontrolv1.LimitResponseTypeReject {
		f.ForbidIf(q != nil, "needs the type Queue")
	} else if f.NeedIf(q == nil) {
		check.AtLeast(f.At("queueLengthLimit"), q.QueueLengthLimit, 1)
		check.Between(f.At("queues"), q.Queues, 1, 10_000_000)
		check.Between(f.At("handSize"), q.HandSize, 1, q.Queues)
		if q.Queues > 0 && shufflesharding.RequiredEntropyBits(int(q.Queues), int(q.HandSize)) > shufflesharding.MaxHashBits {
			f.At("handSize").Invalid(q.HandSize, "is too large to be dealt from one hash, for this many queues")
		}
	}
}
