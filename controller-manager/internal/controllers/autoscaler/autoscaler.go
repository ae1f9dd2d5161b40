// Package autoscaler sizes the targets of HorizontalPodAutoscalers by their metrics.
//
// When in doubt it keeps capacity: a metric that cannot be read forbids scaling down, pods without a
// reading count against the change, and after a restart the present size stands for the lost history.
package autoscaler

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

type hpa = autoscalingv2.HorizontalPodAutoscaler

// Config holds the timings, and the share by which a metric may miss its target without a change.
type Config struct {
	Period, DownscaleWindow           time.Duration
	CPUInitialization, ReadinessDelay time.Duration
	Tolerance                         float64
}

type controller struct {
	Config
	caches    *cache.Set
	all       cache.Of[*hpa]
	pods      cache.Labelled[*corev1.Pod]
	histories sync.Map // UID to *history, each used by its key's worker only
}

// Setup makes c the controller of HorizontalPodAutoscalers.
func Setup(c *loop.Controller, config Config) {
	ctl := &controller{Config: config, caches: c.Caches(), pods: loop.Read[*corev1.Pod](c).ByLabel()}
	ctl.all = loop.For(c, ctl.plan)
	ctl.all.OnChange(func(before, after *hpa) {
		if after == nil {
			ctl.histories.Delete(before.UID)
		}
	})
}

// pass is one look at one autoscaler.
type pass struct {
	*controller
	*loop.Plan
	*history
	hpa     *hpa // a copy, whose status is being filled in
	current int32
}

func (c *controller) plan(p *loop.Plan, seen *hpa) {
	if !c.caches.Discovered() {
		p.After(time.Second)
		return
	}
	stored, _ := c.histories.LoadOrStore(seen.UID, &history{})
	h := stored.(*history)
	// Metrics change all the time, so a status write must not itself lead to the next look.
	if h.spec != nil && p.Refused == nil && equality.Semantic.DeepEqual(h.spec, &seen.Spec) && !p.Due(h.looked.Add(c.Period)) {
		return
	}
	h.spec, h.looked = &seen.Spec, p.Now
	p.After(c.Period)
	s := &pass{controller: c, Plan: p, history: h, hpa: seen.DeepCopy()}
	s.scale()
	p.Status(seen, s.hpa)
}

func (s *pass) set(kind autoscalingv2.HorizontalPodAutoscalerConditionType, value bool, reason, message string) {
	status := &s.hpa.Status
	is := func(c autoscalingv2.HorizontalPodAutoscalerCondition) bool { return c.Type == kind }
	if !slices.ContainsFunc(status.Conditions, is) {
		status.Conditions = append(status.Conditions, autoscalingv2.HorizontalPodAutoscalerCondition{Type: kind})
	}
	c, want := &status.Conditions[slices.IndexFunc(status.Conditions, is)], corev1.ConditionFalse
	if value {
		want = corev1.ConditionTrue
	}
	if c.Status != want {
		c.Status, c.LastTransitionTime = want, s.Time()
	}
	c.Reason, c.Message = reason, message
}

func (s *pass) fail(kind autoscalingv2.HorizontalPodAutoscalerConditionType, reason string, err error) {
	s.set(kind, false, reason, err.Error())
	s.Warn(reason, "%v", err)
}

func (s *pass) scale() {
	spec, target := &s.hpa.Spec, s.hpa.Spec.ScaleTargetRef
	scale, ref, err := workload.ReadScale(s.Plan, s.caches, schema.FromAPIVersionAndKind(target.APIVersion, target.Kind).GroupKind(), s.hpa.Namespace, target.Name)
	if err != nil {
		s.fail(autoscalingv2.AbleToScale, "FailedGetScale", err)
		return
	}
	s.set(autoscalingv2.AbleToScale, true, "SucceededGetScale", "The target's size can be read.")
	s.current = scale.Spec.Replicas
	s.hpa.Status.CurrentReplicas = s.current
	s.begin()

	desired, why := s.current, ""
	switch least := ptr.Deref(spec.MinReplicas, 1); {
	case s.current == 0 && least > 0:
		s.set(autoscalingv2.ScalingActive, false, "ScalingDisabled", "The target has been scaled to zero.")
	case s.current > spec.MaxReplicas:
		desired, why = spec.MaxReplicas, "it is above maxReplicas"
	case s.current < least:
		desired, why = least, "it is below minReplicas"
	default:
		wanted, metric, ok := s.measure(scale.Status.Selector)
		if !ok {
			return
		}
		desired, why = s.limit(s.stabilize(wanted), least), metric
	}
	if s.hpa.Status.DesiredReplicas = desired; desired == s.current {
		return
	}
	scale.Spec.Replicas = desired
	body, err := json.Marshal(scale)
	if err != nil {
		s.Fail(err)
		return
	}
	s.Add(api.Write{Verb: api.Update, Ref: ref, Subresource: "scale", JSON: body})
	s.Note("SuccessfulRescale", "New size: %d; reason: %s", desired, why)
	s.changes = append(s.changes, change{s.Now, s.current, desired})
	if s.Refused != nil && s.Refused.Subresource == "scale" {
		s.set(autoscalingv2.AbleToScale, false, "FailedUpdateScale", s.Refused.Err.Error())
	} else {
		s.set(autoscalingv2.AbleToScale, true, "SucceededRescale", fmt.Sprintf("The target is scaled to %d.", desired))
		s.hpa.Status.LastScaleTime = new(s.Time())
	}
}

// measure returns the largest size that any metric asks for, and which metric that is.
func (s *pass) measure(selectorText string) (wanted int32, metric string, ok bool) {
	selector, err := labels.Parse(selectorText)
	if err == nil && selector.Empty() {
		err = errors.New("the target's scale has no selector")
	}
	if err != nil {
		s.fail(autoscalingv2.ScalingActive, "InvalidSelector", err)
		return 0, "", false
	}
	rivals := s.all.Filter(s.hpa.Namespace, func(other *hpa) bool {
		theirs, ours := other.Spec.ScaleTargetRef, s.hpa.Spec.ScaleTargetRef
		return other.UID != s.hpa.UID && theirs.Kind == ours.Kind && theirs.Name == ours.Name
	})
	if len(rivals) > 0 {
		s.fail(autoscalingv2.ScalingActive, "AmbiguousSelector", fmt.Errorf("the autoscaler %s has the same target", rivals[0].Name))
		return 0, "", false
	}

	m := meter{pass: s, selector: selector, targets: s.pods.Select(s.hpa.Namespace, selector)}
	statuses, complete := make([]autoscalingv2.MetricStatus, len(s.hpa.Spec.Metrics)), true
	for i, spec := range s.hpa.Spec.Metrics {
		size, name, err := m.read(spec, &statuses[i])
		if err != nil {
			s.fail(autoscalingv2.ScalingActive, "FailedGet"+string(spec.Type)+"Metric", fmt.Errorf("%s: %w", name, err))
			statuses[i], complete = autoscalingv2.MetricStatus{}, false
		} else if metric == "" || size > wanted {
			wanted, metric = size, name
		}
	}
	s.hpa.Status.CurrentMetrics = statuses
	if metric == "" || !complete && wanted < s.current {
		return 0, "", false
	}
	s.set(autoscalingv2.ScalingActive, true, "ValidMetricFound", "The size follows from "+metric+".")
	return wanted, metric, true
}
