// Package proxier is the proxy's loop: it feeds the service model from the API, and hands the model's changes
// to a back end.
//
// A change is applied at once. Changes that arrive during a write go together into the next one. Nothing is
// written before the first complete view of the API, so the rules of the last run serve until then.
package proxier

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"kermo.dev/proxy/internal/backend"
	"kermo.dev/proxy/internal/conntrack"
	"kermo.dev/proxy/internal/health"
	"kermo.dev/proxy/internal/service"
	"kermo.dev/proxy/internal/settings"
	"kermo.dev/staging/daemon"
	"kermo.dev/staging/kube"
)

// A Proxier keeps one node's rules.
type Proxier struct {
	settings settings.Settings
	log      *zap.Logger
	metrics  *metrics
	status   *health.Status
	checks   *health.Services
	cleaner  *conntrack.Cleaner
	model    *service.Model
	feed     *feed
	stacks   []*stack

	started bool
	// The last errors of the steps that are tried again, so that each is logged once.
	checksError, leftoversError string
}

// A stack is the rules of one address family. Trouble in one does not hold up the other.
type stack struct {
	ipv6    bool
	host    backend.Host
	backend backend.Backend
	unsent  []service.Change // noted in the back end, and not yet in the kernel
	dirty   bool
	// After a failure, no write is tried before retry: each would be a whole one.
	retry   time.Time
	backoff time.Duration
}

// New checks that the host can do the mode. It changes no rule yet.
func New(ctx context.Context, s settings.Settings, conn *kube.Conn, status *health.Status, registry prometheus.Registerer, log *zap.Logger) (*Proxier, error) {
	p := &Proxier{
		settings: s, log: log, metrics: newMetrics(registry, s.Mode), status: status,
		checks: health.NewServices(status), cleaner: conntrack.NewCleaner(), model: service.NewModel(),
	}
	p.feed = newFeed(conn, s.NodeName, p.model, p.metrics)
	if err := available(ctx, s, false); err != nil {
		return nil, err
	}
	p.stacks = []*stack{{}}
	if err := available(ctx, s, true); err != nil {
		log.Warn("IPv6 Services are not served", zap.Error(err))
	} else {
		p.stacks = append(p.stacks, &stack{ipv6: true})
	}
	return p, nil
}

// Run works until ctx ends, and leaves the rules in place.
func (p *Proxier) Run(ctx context.Context) error {
	var group errgroup.Group
	for _, source := range p.feed.sources {
		group.Go(func() error { source.Run(ctx); return nil })
	}
	group.Go(func() error {
		p.cleaner.Run(ctx, func(deleted uint, err error) {
			p.metrics.staleFlows.Add(float64(deleted))
			if err != nil {
				p.log.Error("cannot remove stale UDP flows; trying again", zap.Error(err))
			}
		})
		return nil
	})
	group.Go(func() error {
		if err := kube.WaitForSync(ctx, p.feed.sources...); err != nil {
			return err
		}
		p.loop(ctx)
		return p.checks.Sync(nil, nil)
	})
	return group.Wait()
}

func (p *Proxier) loop(ctx context.Context) {
	glance, inspection := time.NewTicker(time.Second), time.NewTicker(p.settings.SyncPeriod)
	defer glance.Stop()
	defer inspection.Stop()
	for {
		began := time.Now()
		wrote := p.sync(ctx)
		if rest := p.settings.MinSyncPeriod - time.Since(began); wrote && rest > 0 {
			select {
			case <-ctx.Done():
			case <-time.After(rest):
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-p.feed.changed:
		case <-glance.C:
			p.verify(ctx, false)
		case <-inspection.C:
			p.verify(ctx, true)
			if p.leftoversError != "" {
				p.removeLeftovers(ctx)
			}
		}
	}
}

// sync brings the kernel up to the model, and reports whether there was anything to write.
func (p *Proxier) sync(ctx context.Context) (wrote bool) {
	p.status.Working()
	node, triggers := p.feed.take()
	facts := factsOf(node, p.settings)
	p.status.SetLeaving(facts.leaving)
	p.model.SetNode(facts.Node)
	changes := p.model.Flush()

	var nodePortRanges []netip.Prefix
	settled := true
	for _, s := range p.stacks {
		host := hostOf(facts, p.settings, s.ipv6)
		nodePortRanges = append(nodePortRanges, host.NodePortRanges...)
		if s.backend == nil || !reflect.DeepEqual(host, s.host) {
			s.host, s.backend, s.dirty = host, newBackend(p.settings, host), true
			s.unsent = append(s.unsent, s.own(changes)...) // the flows of front ends that went with them are stale too
			s.note(p.model.All())
		} else {
			s.note(changes)
		}
		if s.dirty && time.Now().After(s.retry) {
			p.commit(ctx, s)
			wrote = true
		}
		settled = settled && !s.dirty
	}
	p.syncHealthChecks(nodePortRanges)
	if !settled {
		return wrote
	}
	p.status.Updated()
	p.metrics.settled(p.stacks, triggers)
	if !p.started {
		p.started = true
		p.log.Info("serving", zap.String("mode", string(p.settings.Mode)), zap.Int("frontends", len(p.model.All())))
		daemon.Ready()
		// Only now that ours serve: the other way round, there would be a moment without rules.
		p.removeLeftovers(ctx)
	}
	return wrote
}

func (p *Proxier) removeLeftovers(ctx context.Context) {
	said := ""
	if err := removeOtherModes(ctx, p.settings.Mode, p.settings, p.stacks); err != nil {
		if said = err.Error(); said != p.leftoversError && ctx.Err() == nil {
			p.log.Error("cannot remove the rules of another proxy mode, which may send connections to old endpoints; trying again", zap.Error(err))
		}
	}
	p.leftoversError = said
}

func (s *stack) note(changes []service.Change) {
	for _, change := range s.own(changes) {
		s.backend.Update(change)
		s.unsent, s.dirty = append(s.unsent, change), true
	}
}

func (s *stack) own(changes []service.Change) []service.Change {
	return slices.DeleteFunc(slices.Clone(changes), func(c service.Change) bool { return cmp.Or(c.New, c.Old).Addr.Is6() != s.ipv6 })
}

func (p *Proxier) commit(ctx context.Context, s *stack) {
	began := time.Now()
	p.cleaner.Writing(s.unsent)
	err := s.backend.Commit(ctx)
	if errors.Is(ctx.Err(), context.Canceled) {
		return
	}
	p.metrics.wrote(s, time.Since(began), err)
	if err != nil {
		p.log.Error("cannot write the rules; trying again", zap.Error(err))
		s.retry, s.backoff = time.Now().Add(s.backoff), min(2*s.backoff+time.Second, p.settings.SyncPeriod)
		s.unsent = latest(s.unsent)
		p.feed.wake()
		return
	}
	p.log.Debug("wrote the rules", zap.Int("changes", len(s.unsent)), zap.Duration("took", time.Since(began)))
	p.cleaner.Applied(s.unsent)
	s.unsent, s.dirty, s.backoff = nil, false, 0
}

// latest keeps the last change of each key, which bounds what piles up while writes fail.
func latest(changes []service.Change) []service.Change {
	byKey := map[service.Key]service.Change{}
	for _, change := range changes {
		byKey[cmp.Or(change.New, change.Old).Key] = change
	}
	return slices.Collect(maps.Values(byKey))
}

func (p *Proxier) verify(ctx context.Context, thorough bool) {
	for _, s := range p.stacks {
		if s.dirty {
			continue
		}
		if err := s.backend.Verify(ctx, thorough); err != nil && ctx.Err() == nil {
			p.log.Warn("the rules are not as they were written; writing them again", zap.Error(err))
			p.metrics.repairs.Inc()
			s.backend = nil // a new one also clears the UDP flows that formed without rules
		}
	}
}

func (p *Proxier) syncHealthChecks(ranges []netip.Prefix) {
	said := ""
	if err := p.checks.Sync(p.model.HealthChecks(), ranges); err != nil {
		if said = err.Error(); said != p.checksError {
			p.log.Error("cannot open a health-check port; trying again", zap.Error(err))
		}
	}
	p.checksError = said
}
