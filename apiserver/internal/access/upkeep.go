package access

import (
	"context"
	"errors"
	"maps"
	"sync"
	"time"

	"go.uber.org/zap"

	"kermo.dev/apiserver/internal/access/defaults"
)

const (
	repairPeriod  = time.Minute
	repairTimeout = 30 * time.Second
)

// Run does the pipeline's background work. When ctx ends it delivers the last audit events and returns,
// so end ctx only after the last request.
func (g *Guard) Run(ctx context.Context) {
	var work sync.WaitGroup
	defer work.Wait()
	work.Go(func() { g.flowControl.Run(ctx, g.log) })
	if g.auditor != nil {
		auditing, stop := context.WithCancel(context.WithoutCancel(ctx))
		work.Go(func() { g.auditor.Run(auditing) })
		defer stop()
		defer g.awaitSessions()
	}

	settle := sync.OnceFunc(func() { close(g.settled) })
	var repaired time.Time
	var published map[string]string
	for {
		if trust := g.authenticator.Trust(); time.Since(repaired) > repairPeriod || !maps.Equal(trust, published) {
			if err := g.repair(ctx, trust, settle); err == nil {
				repaired, published = time.Now(), trust
				g.reconciled.Store(true)
			} else if ctx.Err() == nil {
				g.log.Warn("cannot put the default roles and flow schemas in place; trying again", zap.Error(err))
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Second):
		}
	}
}

// repair settles even if it cannot write: the roles that exist must work while etcd is full.
func (g *Guard) repair(ctx context.Context, trust map[string]string, settle func()) error {
	ctx, cancel := context.WithTimeout(ctx, repairTimeout)
	defer cancel()
	err := errors.Join(defaults.Load().Reconcile(ctx, g.registry), publishTrust(ctx, g.registry, trust))
	if loadErr := g.authorizer.CatchUp(ctx); loadErr != nil {
		return loadErr
	}
	settle()
	return err
}

// Ready returns an error until the default roles are in place, and while a KMS plugin is unhealthy.
func (g *Guard) Ready(context.Context) error {
	if !g.reconciled.Load() {
		return errors.New("the default roles are not in place yet")
	}
	if keys := g.options.keys; keys != nil {
		return keys.Healthy()
	}
	return nil
}
