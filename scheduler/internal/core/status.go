package core

import (
	"time"

	corev1 "k8s.io/api/core/v1"
)

// repeatAfter is how long the same reason is not worth another event.
const repeatAfter = 5 * time.Minute

// status is what an unbound pod's status says, and what it should.
type status struct {
	version     string
	has, should Standing
	explained   time.Time
}

// A Standing is the scheduler's part of an unbound pod's status.
type Standing struct {
	Reason, Message string // of the condition PodScheduled=False; empty without one
	Nominated       string
}

// A Report is a status to write, provided that the pod is still at ResourceVersion. That keeps it from
// landing after a binding. If the pod has moved on, its next version brings a new Report.
type Report struct {
	Pod             Ref
	ResourceVersion string
	Standing
	First bool // the condition is new, or was not False
}

func (c *Core) noteStatus(e *entry, obj *corev1.Pod) {
	if e.status == nil {
		e.status = &status{}
	}
	e.status.version, e.status.has = obj.ResourceVersion, Standing{Nominated: obj.Status.NominatedNodeName}
	for _, condition := range obj.Status.Conditions {
		if condition.Type == corev1.PodScheduled && condition.Status == corev1.ConditionFalse {
			e.status.has.Reason, e.status.has.Message = condition.Reason, condition.Message
		}
	}
	if e.status.should.Reason != "" {
		c.stale[e] = struct{}{}
	}
}

// explain sets why a pod has no node, and reports whether that is news.
func (c *Core) explain(e *entry, reason, message string, now time.Time) bool {
	s := e.status
	news := s.should.Message != message || now.Sub(s.explained) >= repeatAfter
	if news {
		s.explained = now
	}
	s.should = Standing{reason, message, e.Nominated()}
	c.stale[e] = struct{}{}
	return news
}

// NextReport returns a status that should be written, if there is one.
func (c *Core) NextReport() (Report, bool) {
	for e := range c.stale {
		delete(c.stale, e)
		if s := e.status; e.stage != binding && s.has != s.should {
			return Report{e.ref(), s.version, s.should, s.has.Reason == ""}, true
		}
	}
	return Report{}, false
}

// HasReports reports whether NextReport may return one.
func (c *Core) HasReports() bool { return len(c.stale) > 0 }

// Unreported asks for a Report that could not be written to be returned again.
func (c *Core) Unreported(pod Ref) {
	if e := c.pods[pod.UID]; e != nil && e.status != nil {
		c.stale[e] = struct{}{}
	}
}
