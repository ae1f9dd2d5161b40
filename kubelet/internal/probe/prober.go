// Package probe runs a container's startup, liveness and readiness probes, and its hooks.
package probe

import (
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/kubelet/internal/event"
)

// firstRetry is how soon a container that has never passed is asked again. The wait doubles up to
// the probe's period, so a server that needs 200 ms to listen is not unready for a whole period.
// A command costs the runtime far more than a connection does, so it is tried less eagerly.
const firstRetry, firstExecRetry = 10 * time.Millisecond, 80 * time.Millisecond

// State is the verdict of a container's probes.
type State struct {
	Started, Ready bool
	// Failed is the startup or liveness probe that has condemned the container.
	Failed *corev1.Probe
	// Unsure is set while a container that was found running, with no status to go by, has not
	// been asked yet.
	Unsure bool
}

// Prober probes one run of one container.
type Prober struct {
	Target  Target
	Spec    *corev1.Container
	Since   time.Time // when the container started
	Events  event.Subject
	Changed func()

	mu     sync.Mutex
	state  State
	ending bool
	cancel context.CancelFunc
	wg     sync.WaitGroup
}

// Start begins probing from what is already known.
func (p *Prober) Start(ctx context.Context, known State) {
	known.Started = known.Started || p.Spec.StartupProbe == nil
	known.Ready = known.Started && (known.Ready || p.Spec.ReadinessProbe == nil)
	known.Unsure = known.Unsure && !known.Ready
	p.state = known
	ctx, p.cancel = context.WithCancel(ctx)
	p.wg.Go(func() {
		if !known.Started && !p.awaitStartup(ctx) {
			return
		}
		if probe := p.Spec.LivenessProbe; probe != nil {
			p.wg.Go(func() {
				p.repeat(ctx, "Liveness", probe, false, func(passed bool) bool {
					if !passed {
						p.update(func(s *State) { s.Failed = probe })
					}
					return passed
				})
			})
		}
		if probe := p.Spec.ReadinessProbe; probe != nil {
			p.repeat(ctx, "Readiness", probe, !known.Ready, func(passed bool) bool {
				p.update(func(s *State) { s.Ready, s.Unsure = passed, false })
				return true
			})
		}
	})
}

func (p *Prober) awaitStartup(ctx context.Context) (started bool) {
	probe := p.Spec.StartupProbe
	p.repeat(ctx, "Startup", probe, true, func(passed bool) bool {
		started = passed
		p.update(func(s *State) {
			s.Started, s.Ready = passed, passed && p.Spec.ReadinessProbe == nil
			s.Unsure = s.Unsure && passed && !s.Ready
			if !passed {
				s.Failed = probe
			}
		})
		return false
	})
	return started
}

// State returns the present verdict.
func (p *Prober) State() State {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.state
}

// Ending stops the probes that could kill the container. Readiness goes on, for those who route to it.
func (p *Prober) Ending() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ending = true
}

// Stop ends all probing.
func (p *Prober) Stop() {
	p.cancel()
	p.wg.Wait()
}

func (p *Prober) update(change func(*State)) {
	p.mu.Lock()
	before := p.state
	change(&p.state)
	changed := p.state != before
	p.mu.Unlock()
	if changed {
		p.Changed()
	}
}

func (p *Prober) retired(probe *corev1.Probe) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.ending && probe != p.Spec.ReadinessProbe
}

// repeat runs a probe every period and calls verdict whenever a threshold is met, until verdict
// returns false. While eager, it also tries between the periods; those tries can only pass.
func (p *Prober) repeat(ctx context.Context, kind string, probe *corev1.Probe, eager bool, verdict func(passed bool) bool) {
	settle := func() { p.update(func(s *State) { s.Unsure = false }) }
	period := time.Duration(max(probe.PeriodSeconds, 1)) * time.Second
	delay := time.Duration(probe.InitialDelaySeconds) * time.Second
	wait := min(max(time.Until(p.Since.Add(delay)), 0), delay)
	if wait > 0 {
		settle()
	}
	due := time.Now().Add(wait)
	retry := firstRetry
	if probe.Exec != nil {
		retry = firstExecRetry
	}
	eager = eager && probe.SuccessThreshold <= 1
	var passes, failures int32
	timer := time.NewTimer(wait)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
		}
		if p.retired(probe) {
			return
		}
		counts := !time.Now().Before(due)
		err := p.Target.check(ctx, probe)
		if ctx.Err() != nil || p.retired(probe) {
			return
		}
		switch {
		case err == nil:
			eager, passes, failures = false, passes+1, 0
			if passes >= probe.SuccessThreshold && !verdict(true) {
				return
			}
		case !counts:
		case errors.Is(err, errNoVerdict):
			p.Events.Warn("Unhealthy", "%s probe has no result: %v", kind, err)
			settle()
		default:
			passes, failures = 0, failures+1
			// A server that is not yet listening in its first second is no news.
			if !eager || time.Since(p.Since) > time.Second || failures >= probe.FailureThreshold {
				p.Events.Warn("Unhealthy", "%s probe failed: %v", kind, err)
			}
			settle()
			if failures >= probe.FailureThreshold && !verdict(false) {
				return
			}
		}
		if counts {
			due = due.Add(period * (time.Since(due)/period + 1))
		}
		wait = time.Until(due)
		if eager && retry < period {
			wait, retry = min(wait, retry), retry*2
		}
		timer.Reset(wait)
	}
}
