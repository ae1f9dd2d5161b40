package aggregate

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"strings"
	"sync"
	"sync/atomic"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/client-go/transport"

	"kermo.dev/apiserver/internal/extensions/callout"
	"kermo.dev/apiserver/internal/request"
)

const maxDocument = 32 << 20

var errRedirect = request.Error(http.StatusBadGateway, "", "the aggregated API answered with a redirect, which could lead a client's credentials elsewhere")

// backend is the server behind one APIService, for as long as its spec stays the same.
type backend struct {
	groupVersion schema.GroupVersion
	target       callout.Service
	transport    func() (*http.Transport, error)

	service atomic.Pointer[apiService]
	latest  atomic.Pointer[discovered] // nil before the first check
	retired chan struct{}
	failed  chan struct{} // a proxied request got no answer
	watched bool          // a goroutine checks it; only Run uses this
}

func (a *Aggregator) newBackend(gv schema.GroupVersion, s *apiService) *backend {
	b := &backend{
		groupVersion: gv, retired: make(chan struct{}), failed: make(chan struct{}, 1),
		target: callout.Service{Namespace: s.Spec.Service.Namespace, Name: s.Spec.Service.Name, Port: *s.Spec.Service.Port},
	}
	b.transport = sync.OnceValues(func() (*http.Transport, error) {
		config, err := callout.Trusting(s.Spec.CABundle)
		if err != nil {
			return nil, err
		}
		config.InsecureSkipVerify, config.GetClientCertificate = s.Spec.InsecureSkipTLSVerify, a.ClientCertificate
		return a.Dialer.Transport(&b.target, config), nil
	})
	return b
}

func (b *backend) unavailable(why string) error {
	return apierrors.NewServiceUnavailable(fmt.Sprintf("the aggregated API %s is unavailable: %s", b.groupVersion, why))
}

// speakFor names the sender. Authentication has removed what the client itself claimed.
func speakFor(r *http.Request, sender user.Info) {
	transport.SetAuthProxyHeaders(r, sender.GetName(), sender.GetUID(), sender.GetGroups(), sender.GetExtra())
}

func (b *backend) proxy(w http.ResponseWriter, r *http.Request) {
	roundTripper, err := b.transport()
	if err != nil {
		request.Fail(w, r, b.unavailable(err.Error()))
		return
	}
	if r.Header.Get("Upgrade") != "" { // a stream, whatever its subresource is called, ends when either side closes it
		r = r.WithContext(context.WithoutCancel(r.Context()))
	}
	proxy := httputil.ReverseProxy{
		Transport: roundTripper, FlushInterval: -1,
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL.Scheme, p.Out.URL.Host, p.Out.Host = "https", strings.TrimPrefix(b.target.URL(), "https://"), ""
			p.SetXForwarded()
			speakFor(p.Out, request.From(r.Context()).User)
		},
		ModifyResponse: func(response *http.Response) error {
			if response.StatusCode/100 == 3 && response.Header.Get("Location") != "" {
				return errRedirect
			}
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			if !errors.Is(err, errRedirect) {
				err = b.unavailable(err.Error())
				if r.Context().Err() == nil {
					signal(b.failed)
				}
			}
			request.Fail(w, r, err)
		},
	}
	proxy.ServeHTTP(w, r)
}

// get fetches a JSON document on the aggregator's own account.
func (b *backend) get(ctx context.Context, path string) ([]byte, error) {
	roundTripper, err := b.transport()
	if err != nil {
		return nil, err
	}
	url := b.target.URL() + path
	r, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	r.Header.Set("Accept", "application/json")
	speakFor(r, &user.DefaultInfo{Name: "system:kube-aggregator", Groups: []string{user.SystemPrivilegedGroup}})
	response, err := roundTripper.RoundTrip(r)
	if err != nil {
		return nil, fmt.Errorf("getting %s: %w", url, err)
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode/100 != 2 {
		return nil, fmt.Errorf("%s answered %s", url, response.Status)
	}
	return io.ReadAll(io.LimitReader(response.Body, maxDocument))
}
