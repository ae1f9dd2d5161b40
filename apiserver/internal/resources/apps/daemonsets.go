package apps

import (
	"strconv"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/podspec"
)

type daemonSet = appsv1.DaemonSet

// DaemonSets declares DaemonSets.
func DaemonSets(rules podrules.Rules) rest.Resource[daemonSet] {
	pods := func(ds *daemonSet) *corev1.PodSpec { return &ds.Spec.Template.Spec }
	gates := gate.Within(podrules.Gates, pods)
	return rest.Resource[daemonSet]{
		Names:   declare.InAll(declare.Namespaced(v1, "daemonsets", "ds")),
		Default: defaultDaemonSet,
		Prepare: func(c *rest.Call, ds, old *daemonSet) {
			gates.Drop(c, ds, old)
			countTemplates(ds, old)
		},
		SpecChanged: func(ds, old *daemonSet) bool { return !check.Equal(&ds.Spec, &old.Spec) },
		Validate: declare.Rules[daemonSet]{
			Always: func(f check.Field, ds *daemonSet) { checkDaemonSet(f.At("spec"), &ds.Spec, rules) },
			OnUpdate: func(f check.Field, ds, old *daemonSet) {
				check.Immutable(f.At("spec.selector"), ds.Spec.Selector, old.Spec.Selector)
			},
			Warnings: func(f check.Field, ds *daemonSet) { podrules.WarnTemplate(f.At("spec.template"), &ds.Spec.Template) },
		}.Validate,
		Status: &rest.Part[*daemonSet]{
			Prepare: func(_ *rest.Call, ds, old *daemonSet) { countTemplates(ds, old) },
			Validate: declare.Rules[daemonSet]{
				Always: checkDaemonSetStatus,
				OnUpdate: func(f check.Field, ds, old *daemonSet) {
					neverLower(f, ds.Status.CollisionCount, old.Status.CollisionCount)
				},
			}.Validate,
		},
		Columns: []rest.Column[*daemonSet]{
			column.Name[*daemonSet](),
			column.Number("Desired", "The nodes that should run the pod.", func(ds *daemonSet) int32 { return ds.Status.DesiredNumberScheduled }),
			column.Number("Current", "Those that have it.", func(ds *daemonSet) int32 { return ds.Status.CurrentNumberScheduled }),
			column.Number("Ready", "Those where it is ready.", func(ds *daemonSet) int32 { return ds.Status.NumberReady }),
			column.Number("Up-to-date", "Those with the latest template.", func(ds *daemonSet) int32 { return ds.Status.UpdatedNumberScheduled }),
			column.Number("Available", "Those where it has been ready for long enough.", func(ds *daemonSet) int32 { return ds.Status.NumberAvailable }),
			column.Text("Node Selector", "The labels that a node must have.", func(ds *daemonSet) string { return labels.FormatLabels(pods(ds).NodeSelector) }),
			column.Age[*daemonSet](),
			column.Wide(column.Containers(pods)), column.Wide(column.Images(pods)),
			column.Wide(column.Selector(func(ds *daemonSet) *metav1.LabelSelector { return ds.Spec.Selector })),
		},
	}
}

// countTemplates keeps the annotation that numbers a DaemonSet's templates. Controllers label pods with it.
func countTemplates(ds, old *daemonSet) {
	generationOf := func(ds *daemonSet) int64 {
		n, _ := strconv.ParseInt(ds.Annotations[appsv1.DeprecatedTemplateGeneration], 10, 64)
		return n
	}
	generation := max(generationOf(ds), 1)
	if old != nil {
		generation = generationOf(old) + int64(check.Count(!check.Equal(&ds.Spec.Template, &old.Spec.Template)))
	}
	metav1.SetMetaDataAnnotation(&ds.ObjectMeta, appsv1.DeprecatedTemplateGeneration, strconv.FormatInt(generation, 10))
}

func defaultDaemonSet(ds *daemonSet) {
	podspec.DefaultTemplate(&ds.Spec.Template)
	if !metav1.HasAnnotation(ds.ObjectMeta, appsv1.DeprecatedTemplateGeneration) {
		metav1.SetMetaDataAnnotation(&ds.ObjectMeta, appsv1.DeprecatedTemplateGeneration, "0")
	}
	check.DefaultPtr(&ds.Spec.RevisionHistoryLimit, 10)
	strategy := &ds.Spec.UpdateStrategy
	check.Default(&strategy.Type, appsv1.RollingUpdateDaemonSetStrategyType)
	if strategy.Type == appsv1.RollingUpdateDaemonSetStrategyType {
		check.DefaultPtr(&strategy.RollingUpdate, appsv1.RollingUpdateDaemonSet{})
		check.DefaultPtr(&strategy.RollingUpdate.MaxUnavailable, intstr.FromInt32(1))
	}
	if rolling := strategy.RollingUpdate; rolling != nil {
		check.DefaultPtr(&rolling.MaxUnavailable, intstr.FromInt32(0))
		check.DefaultPtr(&rolling.MaxSurge, intstr.FromInt32(0))
	}
}

func checkDaemonSet(f check.Field, spec *appsv1.DaemonSetSpec, rules podrules.Rules) {
	f.At("selector").Selector(spec.Selector)
	if selector, err := metav1.LabelSelectorAsSelector(spec.Selector); err == nil {
		podrules.Selected(f.At("template"), &spec.Template, selector)
		if selector.Empty() {
			f.At("selector").Invalid(spec.Selector, "must not be empty, which would select every pod")
		}
	}
	rules.Template(f.At("template"), &spec.Template)
	podrules.KeepsRunning(f.At("template"), &spec.Template)
	check.NonNegative(f.At("minReadySeconds"), spec.MinReadySeconds)
	check.MaybeNonNegative(f.At("revisionHistoryLimit"), spec.RevisionHistoryLimit)
	switch rolling, at := spec.UpdateStrategy.RollingUpdate, f.At("updateStrategy.rollingUpdate"); spec.UpdateStrategy.Type {
	case appsv1.OnDeleteDaemonSetStrategyType:
	case appsv1.RollingUpdateDaemonSetStrategyType:
		unavailable, surge := at.At("maxUnavailable").CountOrShare(*rolling.MaxUnavailable), at.At("maxSurge").CountOrShare(*rolling.MaxSurge)
		if unavailable != 0 && surge != 0 {
			at.At("maxSurge").Invalid(rolling.MaxSurge, "needs maxUnavailable to be 0")
		} else if unavailable == 0 && surge == 0 {
			at.At("maxUnavailable").Required("cannot be 0 when maxSurge is, or no rollout could start")
		}
	default:
		check.Unsupported(f.At("updateStrategy"), spec.UpdateStrategy.Type, "RollingUpdate", "OnDelete")
	}
}

func checkDaemonSetStatus(f check.Field, ds *daemonSet) {
	f, s := f.At("status"), &ds.Status
	check.NonNegative(f.At("observedGeneration"), s.ObservedGeneration)
	check.NonNegative(f.At("currentNumberScheduled"), s.CurrentNumberScheduled)
	check.NonNegative(f.At("desiredNumberScheduled"), s.DesiredNumberScheduled)
	check.NonNegative(f.At("updatedNumberScheduled"), s.UpdatedNumberScheduled)
	check.NonNegative(f.At("numberMisscheduled"), s.NumberMisscheduled)
	check.NonNegative(f.At("numberReady"), s.NumberReady)
	check.NonNegative(f.At("numberAvailable"), s.NumberAvailable)
	check.NonNegative(f.At("numberUnavailable"), s.NumberUnavailable)
	check.MaybeNonNegative(f.At("collisionCount"), s.CollisionCount)
}
