// Package aggregate serves the APIs of other servers as part of this one. It
// proxies their requests, checks that they answer, and keeps an APIService for
// each local group version too, as clients expect.
//
// Discovery is only ever answered from the latest check, so a dead server slows
// nothing but its own requests.
package aggregate

import (
	"context"
	"crypto/tls"
	"net/http"
	"slices"
	"strings"
	"sync"

	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/runtime/schema"
	registration "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	"k8s.io/kube-aggregator/pkg/apis/apiregistration/v1/helper"

	"kermo.dev/apiserver/internal/extensions/callout"
	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/rest"
)

// Config is what an Aggregator needs.
type Config struct {
	Dialer *callout.Dialer
	// ClientCertificate is the front proxy's, by which aggregated servers know us.
	ClientCertificate func(*tls.CertificateRequestInfo) (*tls.Certificate, error)
	// Settle brings the registry up to date with the stored definitions of custom resources.
	Settle func(context.Context) error
	Log    *zap.Logger
}

// Aggregator follows the APIServices.
type Aggregator struct {
	Config
	services rest.Client[*apiService]
	wake     chan struct{}

	mu       sync.RWMutex
	known    map[string]*apiService
	backends map[schema.GroupVersion]*backend
}

// New follows the APIServices, whose resource must have been added.
func New(config Config) *Aggregator {
	a := &Aggregator{
		Config: config, services: rest.ClientFor[apiService](config.Dialer.Registry), wake: make(chan struct{}, 1),
		known: map[string]*apiService{}, backends: map[schema.GroupVersion]*backend{},
	}
	a.services.Observe(a.observe)
	return a
}

func (a *Aggregator) observe(_, name string, s *apiService) {
	defer a.Wake()
	a.mu.Lock()
	defer a.mu.Unlock()
	measure(name, a.known[name], s)
	if a.known[name] = s; s == nil {
		delete(a.known, name)
	}
	version, group, _ := strings.Cut(name, ".")
	gv := schema.GroupVersion{Group: group, Version: version}
	b := a.backends[gv]
	if b != nil && (s == nil || s.UID != b.service.Load().UID || !equality.Semantic.DeepEqual(s.Spec, b.service.Load().Spec)) {
		close(b.retired)
		delete(a.backends, gv)
		b = nil
	}
	if s == nil || s.Spec.Service == nil || isBuiltin(gv) {
		return
	}
	if b == nil {
		b = a.newBackend(gv, s)
		a.backends[gv] = b
	}
	b.service.Store(s)
}

// Wake tells the aggregator that the local group versions may have changed.
func (a *Aggregator) Wake() { signal(a.wake) }

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Loaded waits until the APIServices are known.
func (a *Aggregator) Loaded(ctx context.Context) error { return a.services.Loaded(ctx) }

// CatchUp waits until every APIService that was stored before the call is known.
func (a *Aggregator) CatchUp(ctx context.Context) error { return a.services.CatchUp(ctx) }

func (a *Aggregator) sortedBackends() (all []*backend) {
	a.mu.RLock()
	defer a.mu.RUnlock()
	for _, b := range a.backends {
		all = append(all, b)
	}
	slices.SortFunc(all, func(x, y *backend) int { return strings.Compare(x.groupVersion.String(), y.groupVersion.String()) })
	return all
}

// Serve proxies the request if it belongs to an aggregated API, and reports whether it did.
func (a *Aggregator) Serve(w http.ResponseWriter, r *http.Request, gv schema.GroupVersion) bool {
	a.mu.RLock()
	b := a.backends[gv]
	a.mu.RUnlock()
	if b == nil {
		return false
	}
	s := b.service.Load()
	if c := helper.GetAPIServiceConditionByType(s, registration.Available); c == nil {
		request.Fail(w, r, b.unavailable("it has not been checked yet"))
	} else if c.Status != registration.ConditionTrue {
		request.Fail(w, r, b.unavailable(c.Message))
	} else {
		b.proxy(w, r)
	}
	return true
}
