package agent

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/service"
	"kermo.dev/staging/kube"
)

const complainEvery = time.Hour

type renewer struct {
	settings   *config.Settings
	supervisor service.Supervisor
	log        *zap.Logger
	complained time.Time
}

// run looks often instead of sleeping until a date, so that it notices a clock that jumps.
func (r *renewer) run(ctx context.Context) {
	ticker := time.NewTicker(min(time.Minute, max(r.settings.Cluster.CertificateValidity.Duration/20, time.Second)))
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			r.renew(ctx)
		}
	}
}

func (r *renewer) renew(ctx context.Context) {
	store := pki.Store{Cluster: r.settings.Cluster, Now: time.Now()}
	var failures []error
	for _, leaf := range store.Leaves(r.settings.Init.Node.Name, r.settings.Init.LocalAPIEndpoint) {
		if !files.Exists(store.Location(leaf)) {
			continue // such as super-admin.conf, which belongs in a safe
		}
		renewed, err := store.RenewIfDue(leaf)
		if failures = append(failures, err); renewed {
			r.log.Info("renewed a certificate", zap.String("name", leaf.Name))
		}
	}
	if err := errors.Join(append(failures, r.rescueKubelet(ctx, store))...); err != nil && time.Since(r.complained) > complainEvery {
		r.complained = time.Now()
		r.log.Error("some certificates need an operator", zap.Error(err))
	}
}

// rescueKubelet steps in for a kubelet that slept through its own renewal. It could get no new
// certificate from an apiserver that it has yet to start.
func (r *renewer) rescueKubelet(ctx context.Context, store pki.Store) error {
	pair, err := pki.KubeconfigPair(layout.KubeletKubeconfig)
	if err != nil || store.Now.After(pair.Leaf.NotBefore) && store.Now.Before(pair.Leaf.NotAfter) {
		return err
	}
	if authority, err := store.Authority(pki.ClusterCA); err != nil || store.Now.Before(authority.NotBefore) {
		return err // it is the clock that is wrong
	}
	connection, err := kube.LoadConfig(layout.KubeletKubeconfig, "")
	if err != nil {
		return err
	}
	if err := store.EnsureKubelet(r.settings.Init.Node.Name, connection.Host); err != nil {
		return err
	}
	r.log.Info("issued the kubelet a certificate, since its own was out of date")
	return r.supervisor.Restart(ctx, manifest.KubeletService)
}
