package serving

import (
	"context"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/request"
)

var (
	admissionBuckets = []float64{0.005, 0.025, 0.1, 0.5, 1, 2.5}

	pluginDurations = prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: "apiserver_admission_controller_admission_duration_seconds", Help: "Time that each admission plugin took.", Buckets: admissionBuckets,
	}, []string{"name", "type", "operation", "rejected"})

	stepDurations = prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: "apiserver_admission_step_admission_duration_seconds", Help: "Time that all mutating, or all validating, plugins took.", Buckets: admissionBuckets,
	}, []string{"type", "operation", "rejected"})
)

// Timed returns a chain that does what the given one does, and measures it.
func Timed(chain admission.Chain) admission.Chain {
	mutate, validate := &step{kind: "admit"}, &step{kind: "validate"}
	for _, plugin := range chain {
		mutate.add(plugin.Name, plugin.Mutate)
		validate.add(plugin.Name, plugin.Validate)
	}
	return admission.Chain{{Name: "Timed", Mutate: mutate.run, Validate: validate.run}}
}

type step struct {
	kind    string
	plugins []timedPlugin
	// admitted holds each plugin's series, and then the step's, for requests that pass.
	admitted memo[admission.Operation, []prometheus.Observer]
}

type timedPlugin struct {
	name     string
	run      func(context.Context, *admission.Request) error
	webhooks bool
}

func (s *step) add(name string, run func(context.Context, *admission.Request) error) {
	if run != nil {
		s.plugins = append(s.plugins, timedPlugin{name, run, strings.HasSuffix(name, "AdmissionWebhook")})
	}
}

func (s *step) series(operation admission.Operation) []prometheus.Observer {
	series, ok := s.admitted.get(operation)
	if !ok {
		for _, plugin := range s.plugins {
			series = append(series, pluginDurations.WithLabelValues(plugin.name, s.kind, string(operation), "false"))
		}
		series = append(series, stepDurations.WithLabelValues(s.kind, string(operation), "false"))
		s.admitted.put(operation, series)
	}
	return series
}

func (s *step) run(ctx context.Context, r *admission.Request) error {
	series, start := s.series(r.Operation), uptime()
	last := start
	for i, plugin := range s.plugins {
		err := plugin.run(ctx, r)
		took := uptime() - last
		last += took
		if plugin.webhooks {
			request.From(ctx).Excuse(took)
		}
		if err != nil {
			pluginDurations.WithLabelValues(plugin.name, s.kind, string(r.Operation), "true").Observe(took.Seconds())
			stepDurations.WithLabelValues(s.kind, string(r.Operation), "true").Observe((last - start).Seconds())
			return err
		}
		series[i].Observe(took.Seconds())
	}
	series[len(s.plugins)].Observe((last - start).Seconds())
	return nil
}
