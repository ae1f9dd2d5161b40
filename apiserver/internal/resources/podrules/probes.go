package podrules

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"kermo.dev/apiserver/internal/resources/check"
)

func (p *pod) hooksAndProbes(f check.Field, c *corev1.Container) {
	if c.Lifecycle != nil {
		p.hook(f.At("lifecycle.postStart"), c.Lifecycle.PostStart)
		p.hook(f.At("lifecycle.preStop"), c.Lifecycle.PreStop)
	}
	killingProbe(f.At("livenessProbe"), c.LivenessProbe)
	killingProbe(f.At("startupProbe"), c.StartupProbe)
	if c.ReadinessProbe != nil {
		f := f.At("readinessProbe")
		probe(f, c.ReadinessProbe)
		if grace := c.ReadinessProbe.TerminationGracePeriodSeconds; grace != nil {
			f.At("terminationGracePeriodSeconds").Invalid(*grace, "a readiness probe stops no container")
		}
	}
}

func killingProbe(f check.Field, p *corev1.Probe) {
	if p == nil {
		return
	}
	probe(f, p)
	if p.SuccessThreshold != 1 {
		f.At("successThreshold").Invalid(p.SuccessThreshold, "must be 1 in a liveness or startup probe")
	}
}

func probe(f check.Field, p *corev1.Probe) {
	u := &check.Union{Of: f}
	actions(u, p.Exec, p.HTTPGet, p.TCPSocket)
	check.Member(u, "grpc", p.GRPC, func(f check.Field, a *corev1.GRPCAction) { f.At("port").Port(a.Port) })
	u.NeedOne("exec, httpGet, tcpSocket or grpc")
	check.NonNegative(f.At("initialDelaySeconds"), p.InitialDelaySeconds)
	check.NonNegative(f.At("timeoutSeconds"), p.TimeoutSeconds)
	check.NonNegative(f.At("periodSeconds"), p.PeriodSeconds)
	check.NonNegative(f.At("successThreshold"), p.SuccessThreshold)
	check.NonNegative(f.At("failureThreshold"), p.FailureThreshold)
	check.MaybeAtLeast(f.At("terminationGracePeriodSeconds"), p.TerminationGracePeriodSeconds, 1)
}

func (p *pod) hook(f check.Field, h *corev1.LifecycleHandler) {
	if h == nil {
		return
	}
	u := &check.Union{Of: f}
	actions(u, h.Exec, h.HTTPGet, h.TCPSocket)
	if f, ok := u.Choose("sleep", h.Sleep != nil); ok {
		if grace := p.TerminationGracePeriodSeconds; grace != nil && (h.Sleep.Seconds < 0 || h.Sleep.Seconds > *grace) {
			f.Invalidf(h.Sleep.Seconds, "must be from 0 to terminationGracePeriodSeconds (%d)", *grace)
		}
	}
	u.NeedOne("exec, httpGet or sleep")
}

func actions(u *check.Union, exec *corev1.ExecAction, get *corev1.HTTPGetAction, tcp *corev1.TCPSocketAction) {
	check.Member(u, "exec", exec, func(f check.Field, a *corev1.ExecAction) { f.At("command").NeedIf(len(a.Command) == 0) })
	check.Member(u, "httpGet", get, func(f check.Field, a *corev1.HTTPGetAction) {
		f.At("path").Need(a.Path)
		f.At("port").PortOrName(a.Port)
		check.OneOf(f.At("scheme"), a.Scheme, corev1.URISchemeHTTP, corev1.URISchemeHTTPS)
		for _, header := range a.HTTPHeaders {
			f.At("httpHeaders").Is(header.Name, validation.IsHTTPHeaderName)
		}
	})
	check.Member(u, "tcpSocket", tcp, func(f check.Field, a *corev1.TCPSocketAction) { f.At("port").PortOrName(a.Port) })
}
