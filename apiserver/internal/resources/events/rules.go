package events

import (
	"cmp"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/resources/check"
)

// checkEvent holds in both APIs. Errors name fields as the core group does, but for the reporter. An eventTime
// marks the newer style.
func checkEvent(f check.Field, e *corev1.Event, reporter string) {
	about, at := e.InvolvedObject.Namespace, f.At("involvedObject.namespace")
	if e.EventTime.IsZero() {
		if cmp.Or(about, metav1.NamespaceDefault) != e.Namespace {
			at.Invalid(about, "an event must be in its object's namespace, or in default if that has none")
		}
		return
	}
	if about == "" && e.Namespace != metav1.NamespaceDefault && e.Namespace != metav1.NamespaceSystem {
		at.Invalid(about, "an event about an object without a namespace must be in default or kube-system")
	}
	f.At(reporter).Need(e.ReportingController)
	f.At(reporter).Is(e.ReportingController, check.QualifiedName)
	short := func(name, value string, limit int) {
		if len(value) > limit {
			f.At(name).Invalidf("", "can have at most %d characters", limit)
		}
	}
	for _, field := range [...][2]string{{"reportingInstance", e.ReportingInstance}, {"action", e.Action}, {"reason", e.Reason}} {
		f.At(field[0]).Need(field[1])
		short(field[0], field[1], 128)
	}
	short("message", e.Message, 1024)
}

func checkNewer(f check.Field, e *corev1.Event) {
	f.At("metadata.name").EmptyOr(e.Name, check.Subdomain)
	checkSeries(f.At("series"), e.Series)
	f.At("eventTime").NeedIf(e.EventTime.IsZero())
	if e.Type != corev1.EventTypeNormal && e.Type != corev1.EventTypeWarning {
		f.At("type").Invalid(e.Type, "must be Normal or Warning")
	}
	for name, set := range map[string]bool{
		"firstTimestamp": !e.FirstTimestamp.IsZero(), "lastTimestamp": !e.LastTimestamp.IsZero(),
		"count": e.Count != 0, "source": e.Source != corev1.EventSource{},
	} {
		if set {
			f.At(name).Invalid("", "a new event cannot have the deprecated fields")
		}
	}
}

func checkSeries(f check.Field, series *corev1.EventSeries) {
	if series != nil {
		check.AtLeast(f.At("count"), series.Count, 2)
		f.At("lastObservedTime").NeedIf(series.LastObservedTime.IsZero())
	}
}

// checkNewerUpdate lets only the series change.
func checkNewerUpdate(f check.Field, e, old *corev1.Event) {
	if !check.Equal(e.Series, old.Series) {
		checkSeries(f.At("series"), e.Series)
	}
	check.Immutable(f.At("involvedObject"), e.InvolvedObject, old.InvolvedObject)
	check.Immutable(f.At("related"), e.Related, old.Related)
	check.Immutable(f.At("reason"), e.Reason, old.Reason)
	check.Immutable(f.At("message"), e.Message, old.Message)
	check.Immutable(f.At("type"), e.Type, old.Type)
	check.Immutable(f.At("action"), e.Action, old.Action)
	check.Immutable(f.At("source"), e.Source, old.Source)
	check.Immutable(f.At("count"), e.Count, old.Count)
	check.Immutable(f.At("firstTimestamp"), e.FirstTimestamp, old.FirstTimestamp)
	check.Immutable(f.At("lastTimestamp"), e.LastTimestamp, old.LastTimestamp)
	check.Immutable(f.At("reportingController"), e.ReportingController, old.ReportingController)
	check.Immutable(f.At("reportingInstance"), e.ReportingInstance, old.ReportingInstance)
	// JSON keeps microseconds, and protobuf may bring more.
	check.Immutable(f.At("eventTime"), metav1.NewMicroTime(e.EventTime.Truncate(time.Microsecond)), metav1.NewMicroTime(old.EventTime.Truncate(time.Microsecond)))
}
