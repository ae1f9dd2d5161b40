package kube

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"

	"kermo.dev/staging/version"
)

const (
	requestTimeout = time.Minute     // for calls whose context has no deadline
	pingAfter      = 5 * time.Second // of silence; as long again without an answer closes the connection
	maxRetries     = 10              // of a request that the server asks to have repeated
	maxWarnings    = 256
)

// Requests counts the calls of every Conn. serve.NewRegistry includes it.
var Requests = prometheus.NewCounterVec(prometheus.CounterOpts{
	Name: "rest_client_requests_total",
	Help: "Requests sent to the API, by status code, method and host.",
}, []string{"code", "method", "host"})

// Latency times those calls up to the head of the answer.
var Latency = prometheus.NewHistogramVec(prometheus.HistogramOpts{
	Name: "rest_client_request_duration_seconds", Help: "Time until the API began to answer, by method and host.",
	Buckets: []float64{0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60},
}, []string{"verb", "host"})

// A Conn is one identity's connection to the API. It is safe for concurrent use.
type Conn struct {
	config   *rest.Config
	server   *url.URL // the configured one
	tls      *tls.Config
	route    atomic.Pointer[route]
	failover *failover               // nil if only the configured server is used
	limiter  flowcontrol.RateLimiter // nil for no limit

	mu     sync.Mutex
	warned map[string]bool
}

// NewConn prepares a connection; it sends nothing yet. Requests are rate-limited only if config.QPS
// is positive. Token and client certificate files are read again when they change. If the environment
// has ServersFileVariable, the connection fails over to the API servers listed in that file.
func NewConn(config *rest.Config) (*Conn, error) {
	config = rest.CopyConfig(config)
	if config.UserAgent == "" {
		config.UserAgent = fmt.Sprintf("%s/%s (%s/%s)", filepath.Base(os.Args[0]), version.Full, runtime.GOOS, runtime.GOARCH)
	}
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, fmt.Errorf("the API server's address: %w", err)
	}
	tlsConfig, err := rest.TLSConfigFor(config)
	if err != nil {
		return nil, fmt.Errorf("the certificates for %s: %w", server, err)
	}
	if config.Dial == nil {
		config.Dial = (&net.Dialer{Timeout: pingAfter}).DialContext
	}
	if config.Proxy == nil {
		config.Proxy = utilnet.NewProxierWithNoProxyCIDR(http.ProxyFromEnvironment)
	}
	c := &Conn{config: config, server: server, tls: tlsConfig, warned: map[string]bool{}}
	if config.QPS > 0 {
		c.limiter = flowcontrol.NewTokenBucketRateLimiter(config.QPS, max(config.Burst, 1))
	}
	// Only a verified certificate shows that a remembered address still belongs to this cluster.
	if path := os.Getenv(ServersFileVariable); path != "" && server.Scheme == "https" && !config.Insecure {
		c.failover = &failover{servers: serverListAt(path)}
	}
	home, err := c.newRoute("")
	if err != nil {
		return nil, err
	}
	c.route.Store(home)
	return c, nil
}

// Reconnect closes the connections in use. The next request opens a new one, and so presents a
// renewed client certificate, or may reach another server behind a load balancer.
func (c *Conn) Reconnect() { c.route.Load().dialer.CloseAll() }

// GetRaw returns the JSON or text at a path such as /apis or /version.
func (c *Conn) GetRaw(ctx context.Context, path string) ([]byte, error) {
	ctx, cancel := withDeadline(ctx)
	defer cancel()
	resp, err := c.Do(ctx, Request{Method: http.MethodGet, Path: path, Accept: "application/json, */*"})
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	return io.ReadAll(resp.Body)
}

// A Request is a call that Client has no method for.
type Request struct {
	Method, Path        string // the path is escaped, and may end in a query
	Accept, ContentType string
	Body                []byte
}

// Do sends a request, again if the server answers with Retry-After. It turns any answer but a
// success into an error. The caller closes the body.
//
// A write is repeated only if it certainly had no effect, so an error describes the one attempt
// that may have had any.
func (c *Conn) Do(ctx context.Context, r Request) (*http.Response, error) {
	for attempt := 0; ; attempt++ {
		via := c.currentRoute()
		resp, err := c.send(ctx, r)
		if err != nil || resp.StatusCode < http.StatusMultipleChoices {
			return resp, err
		}
		refusal := statusError(r, resp)
		_ = resp.Body.Close()
		// The connection may have outlived the certificate that opened it.
		if resp.StatusCode == http.StatusUnauthorized && c.config.CertFile != "" && attempt == 0 && c.renew(via) {
			continue
		}
		seconds, err := strconv.Atoi(resp.Header.Get("Retry-After"))
		// An eviction that a budget forbids is also a 429, but that is an answer, not overload.
		if err != nil || !repeatable(r.Method, resp.StatusCode) || attempt == maxRetries || apierrors.HasStatusCause(refusal, "DisruptionBudget") ||
			!sleep(ctx, time.Duration(seconds)*time.Second) {
			return nil, refusal
		}
	}
}

// repeatable reports whether a request that was answered with Retry-After may be sent again. A 500
// or a 504 can carry that header while the write is still on its way to etcd.
func repeatable(method string, code int) bool {
	return code == http.StatusTooManyRequests || code == http.StatusServiceUnavailable ||
		method == http.MethodGet && code >= http.StatusInternalServerError
}

func (c *Conn) send(ctx context.Context, r Request) (*http.Response, error) {
	if c.limiter != nil {
		if err := c.limiter.Wait(ctx); err != nil {
			return nil, fmt.Errorf("%s %s: waiting for the client's rate limit: %w", r.Method, r.Path, err)
		}
	}
	if c.failover != nil {
		return c.sendFailingOver(ctx, r)
	}
	return c.sendVia(ctx, c.route.Load(), r)
}

func (c *Conn) sendVia(ctx context.Context, via *route, r Request) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, r.Method, via.base+r.Path, bytes.NewReader(r.Body))
	if err != nil {
		return nil, err
	}
	req.Header["Accept"] = []string{r.Accept}
	if r.ContentType != "" {
		req.Header["Content-Type"] = []string{r.ContentType}
	}
	start := time.Now()
	resp, err := via.transport.RoundTrip(req)
	Latency.WithLabelValues(r.Method, req.URL.Host).Observe(time.Since(start).Seconds())
	if err != nil {
		Requests.WithLabelValues("<error>", r.Method, req.URL.Host).Inc()
		return nil, fmt.Errorf("%s %s: %w", r.Method, req.URL.Redacted(), err)
	}
	Requests.WithLabelValues(strconv.Itoa(resp.StatusCode), r.Method, req.URL.Host).Inc()
	for _, warning := range resp.Header["Warning"] {
		c.warnOnce(warning)
	}
	return resp, nil
}

func (c *Conn) warnOnce(warning string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.warned[warning] {
		return
	}
	if len(c.warned) == maxWarnings {
		clear(c.warned)
	}
	c.warned[warning] = true
	zap.L().Warn("the API server warns", zap.String("warning", strings.TrimPrefix(warning, "299 - ")))
}

func statusError(r Request, resp *http.Response) error {
	body, _ := io.ReadAll(io.LimitReader(resp.Body, 1<<20)) // what did arrive still explains the code
	var status metav1.Status
	if err := decode(body, &status); err == nil && status.Status == metav1.StatusFailure {
		return &apierrors.StatusError{ErrStatus: status}
	}
	return apierrors.NewGenericServerResponse(resp.StatusCode, r.Method, schema.GroupResource{}, "", strings.TrimSpace(string(body)), 0, true)
}

func withDeadline(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, has := ctx.Deadline(); has {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, requestTimeout)
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
