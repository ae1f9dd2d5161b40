package authn

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/revocation"
)

const (
	listPeriod  = time.Second
	listTimeout = 10 * time.Second
)

var errRevoked = errors.New("the client certificate has been revoked")

// revocations follows the list of revoked certificates, and ends the requests that run on one.
type revocations struct {
	configMaps rest.Client[*corev1.ConfigMap]
	reading    sync.Mutex // held across a read, so that an older list never replaces a newer one
	loaded     atomic.Bool

	mu      sync.RWMutex
	keys    map[string]string
	running map[*runningRequest]struct{}
}

type runningRequest struct {
	certificates []string
	end          func()
}

// followRevocations reads the list from etcd, and takes the cache only as a hint that it has changed:
// any other ConfigMap that cannot be decrypted stops the cache.
func followRevocations(ctx context.Context, reg *rest.Registry) *revocations {
	r := &revocations{configMaps: rest.ClientFor[corev1.ConfigMap](reg), running: map[*runningRequest]struct{}{}}
	changed := make(chan struct{}, 1)
	r.configMaps.Observe(func(namespace, name string, _ *corev1.ConfigMap) {
		if namespace == revocation.Namespace && name == revocation.ConfigMap && len(changed) == 0 {
			changed <- struct{}{} // only the feed sends, so there is room
		}
	})
	go func() {
		for ctx.Err() == nil {
			_ = r.read(ctx, true) // the last list stays in force, and the store reports the outage
			select {
			case <-ctx.Done():
			case <-changed:
			case <-time.After(listPeriod):
			}
		}
	}()
	return r
}

// read loads the list. Unless again is set it is content with another's read, so that the clients who arrive
// together after a start do not queue up for one each.
func (r *revocations) read(ctx context.Context, again bool) error {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	r.reading.Lock()
	defer r.reading.Unlock()
	if !again && r.loaded.Load() {
		return nil
	}
	list, err := r.configMaps.Get(ctx, revocation.Namespace, revocation.ConfigMap)
	if apierrors.IsNotFound(err) {
		list = &corev1.ConfigMap{}
	} else if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.keys = list.Data
	r.loaded.Store(true)
	for request := range r.running {
		if r.listed(request.certificates) {
			request.end()
		}
	}
	return nil
}

// listed is called with mu held.
func (r *revocations) listed(certificates []string) bool {
	return slices.ContainsFunc(certificates, func(key string) bool {
		_, revoked := r.keys[key]
		return revoked
	})
}

func (r *revocations) check(request *http.Request, certificates []string) error {
	if !r.loaded.Load() && !IsProbe(request.URL.Path) {
		if err := r.read(request.Context(), false); err != nil {
			return fmt.Errorf("%w: reading the list of revoked certificates: %w", ErrUndecided, err)
		}
	}
	r.mu.RLock()
	defer r.mu.RUnlock()
	if r.listed(certificates) {
		return errRevoked
	}
	return nil
}

// IsProbe reports whether path is a health check, which must answer while etcd does not.
func IsProbe(path string) bool { return path == "/livez" || path == "/readyz" || path == "/healthz" }

// OnRevocation calls end, which must not block, if the certificate behind identity is revoked before
// stop is called.
func (a *Authenticator) OnRevocation(identity Identity, end func()) (stop func()) {
	r, request := a.revocations, &runningRequest{identity.certificates, end}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.listed(request.certificates) {
		end()
	}
	r.running[request] = struct{}{}
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.running, request)
	}
}

// Revocable reports whether the identity rests on a certificate.
func (i Identity) Revocable() bool { return len(i.certificates) > 0 }
