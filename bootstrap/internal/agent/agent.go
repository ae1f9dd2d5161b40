// Package agent is the daemon on each control-plane host. It keeps the host's certificates in date,
// which needs nothing but its disk, and stands for the floating address if the cluster has one.
package agent

import (
	"context"
	"sync"

	"go.uber.org/zap"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/service"
	"kermo.dev/staging/daemon"
)

// Run works until ctx ends. Neither job's failure ends it, or holds up the other.
func Run(ctx context.Context, settings *config.Settings, log *zap.Logger) error {
	supervisor, err := service.Detect()
	if err != nil {
		return err
	}
	certificates := &renewer{settings: settings, supervisor: supervisor, log: log}
	// First, since the election needs a certificate too.
	certificates.renew(ctx)
	daemon.Ready()

	var jobs sync.WaitGroup
	jobs.Go(func() { certificates.run(ctx) })
	if settings.Cluster.Kermo.FloatingAddress != "" {
		jobs.Go(func() { newCandidate(settings, log).run(ctx) })
	}
	jobs.Wait()
	return nil
}
