// Package events declares the two APIs for Events. Both store core v1 objects, under the same keys.
package events

import (
	"cmp"
	"context"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

// Core declares the Events of the core group, which expire ttl after their last write.
func Core(ttl time.Duration) rest.Resource[corev1.Event] {
	return rest.Resource[corev1.Event]{
		Names:  declare.Namespaced(corev1.SchemeGroupVersion, "events", "ev"),
		Policy: rest.Policy{ValidateName: declare.AnyName, CreateOnUpdate: true, NoGarbageCollection: true, Uncached: true, TTL: ttl},
		Validate: declare.Rules[corev1.Event]{
			AnyFinalizer: true, Always: func(f check.Field, e *corev1.Event) { checkEvent(f, e, "reportingComponent") },
		}.Validate,
		Fields: map[string]func(*corev1.Event) string{
			"involvedObject.kind":            func(e *corev1.Event) string { return e.InvolvedObject.Kind },
			"involvedObject.namespace":       func(e *corev1.Event) string { return e.InvolvedObject.Namespace },
			"involvedObject.name":            func(e *corev1.Event) string { return e.InvolvedObject.Name },
			"involvedObject.uid":             func(e *corev1.Event) string { return string(e.InvolvedObject.UID) },
			"involvedObject.apiVersion":      func(e *corev1.Event) string { return e.InvolvedObject.APIVersion },
			"involvedObject.resourceVersion": func(e *corev1.Event) string { return e.InvolvedObject.ResourceVersion },
			"involvedObject.fieldPath":       func(e *corev1.Event) string { return e.InvolvedObject.FieldPath },
			"reason":                         func(e *corev1.Event) string { return e.Reason },
			"reportingComponent":             func(e *corev1.Event) string { return e.ReportingController },
			"source":                         func(e *corev1.Event) string { return cmp.Or(e.Source.Component, e.ReportingController) },
			"type":                           func(e *corev1.Event) string { return e.Type },
		},
		Columns: columns,
	}
}

// Newer declares the Events of events.k8s.io.
func Newer(ttl time.Duration) rest.Resource[eventsv1.Event] {
	rules := declare.Rules[corev1.Event]{
		Always: func(f check.Field, e *corev1.Event) { checkEvent(f, e, "reportingController") }, OnCreate: checkNewer, OnUpdate: checkNewerUpdate,
	}
	fields := map[string]string{"reason": "reason", "reportingController": "reportingComponent", "type": "type"}
	for _, name := range [...]string{"kind", "namespace", "name", "uid", "apiVersion", "resourceVersion", "fieldPath"} {
		fields["regarding."+name] = "involvedObject." + name
	}
	return rest.Resource[eventsv1.Event]{
		Names:  declare.Namespaced(eventsv1.SchemeGroupVersion, "events", "ev"),
		Policy: Core(ttl).Policy,
		Validate: func(c *rest.Call, e, old *eventsv1.Event) field.ErrorList {
			return rules.Validate(c, toCore(e), toCore(old))
		},
		Columns: column.Converted(columns, toCore),
		StoredAs: &rest.Conversion[*eventsv1.Event]{
			Resource: corev1.SchemeGroupVersion.WithResource("events"),
			To:       func(_ context.Context, e *eventsv1.Event) (rest.Object, error) { return toCore(e), nil },
			From: func(_ context.Context, e rest.Object) (*eventsv1.Event, error) {
				return fromCore(e.(*corev1.Event)), nil
			},
			Fields: fields,
		},
	}
}

func toCore(e *eventsv1.Event) *corev1.Event {
	if e == nil {
		return nil
	}
	return &corev1.Event{
		ObjectMeta: e.ObjectMeta, InvolvedObject: e.Regarding, Related: e.Related, Message: e.Note,
		Reason: e.Reason, Type: e.Type, Action: e.Action, EventTime: e.EventTime, Series: (*corev1.EventSeries)(e.Series),
		ReportingController: e.ReportingController, ReportingInstance: e.ReportingInstance,
		Source: e.DeprecatedSource, Count: e.DeprecatedCount, FirstTimestamp: e.DeprecatedFirstTimestamp, LastTimestamp: e.DeprecatedLastTimestamp,
	}
}

func fromCore(e *corev1.Event) *eventsv1.Event {
	return &eventsv1.Event{
		ObjectMeta: e.ObjectMeta, Regarding: e.InvolvedObject, Related: e.Related, Note: e.Message,
		Reason: e.Reason, Type: e.Type, Action: e.Action, EventTime: e.EventTime, Series: (*eventsv1.EventSeries)(e.Series),
		ReportingController: e.ReportingController, ReportingInstance: e.ReportingInstance,
		DeprecatedSource: e.Source, DeprecatedCount: e.Count, DeprecatedFirstTimestamp: e.FirstTimestamp, DeprecatedLastTimestamp: e.LastTimestamp,
	}
}

var columns = []rest.Column[*corev1.Event]{
	column.Timed("Last Seen", "The time since it last happened.", func(e *corev1.Event, now time.Time) string {
		if e.Series != nil {
			return column.Since(e.Series.LastObservedTime.Time, now)
		}
		return column.Since(cmp.Or(e.LastTimestamp.Time, e.FirstTimestamp.Time, e.EventTime.Time), now)
	}),
	column.Text("Type", "Normal or Warning.", func(e *corev1.Event) string { return e.Type }),
	column.Text("Reason", "What happened, in one word.", func(e *corev1.Event) string { return e.Reason }),
	column.Text("Object", "What it happened to.", func(e *corev1.Event) string {
		return joined(strings.ToLower(e.InvolvedObject.Kind), "/", e.InvolvedObject.Name)
	}),
	column.Wide(column.Text("Subobject", "The part of that object.", func(e *corev1.Event) string { return e.InvolvedObject.FieldPath })),
	column.Wide(column.Text("Source", "Who reported it.", func(e *corev1.Event) string {
		return joined(cmp.Or(e.Source.Component, e.ReportingController), ", ", cmp.Or(e.Source.Host, e.ReportingInstance))
	})),
	column.Text("Message", "What happened.", func(e *corev1.Event) string { return strings.TrimSpace(e.Message) }),
	column.Wide(column.Timed("First Seen", "The time since it first happened.", func(e *corev1.Event, now time.Time) string {
		return column.Since(cmp.Or(e.FirstTimestamp.Time, e.EventTime.Time), now)
	})),
	column.Wide(column.Untyped(column.Number("Count", "How often it happened.", func(e *corev1.Event) int32 {
		if e.Series != nil {
			return e.Series.Count
		}
		return cmp.Or(e.Count, 1)
	}))),
	column.Wide(column.Name[*corev1.Event]()),
}

func joined(first, separator, second string) string {
	if second == "" {
		return first
	}
	return first + separator + second
}
