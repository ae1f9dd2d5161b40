package kube

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/connrotation"

	"kermo.dev/staging/gather"
)

// serviceName is in the certificate of every API server of a cluster and of nothing else. A server's
// address is no such proof: the cluster's CA also signs the certificate of the kubelet at that address.
const serviceName = "kubernetes.default.svc"

// certInterval is how long client-go keeps a certificate that it has read from a file.
const certInterval = time.Second

var errAbandoned = errors.New("gave up on this API server for another")

// A route is a Conn's connections to one server.
type route struct {
	address   string // empty for the configured server
	base      string
	transport http.RoundTripper
	dialer    *connrotation.Dialer
	stopDials context.CancelFunc

	made        time.Time
	certWritten time.Time    // when the client certificate's file was, as of then
	certChecked atomic.Int64 // the route's age in certIntervals at the last look at that file
}

func (c *Conn) newRoute(address string) (*route, error) {
	r := &route{address: address, base: strings.TrimSuffix(c.server.String(), "/"), made: time.Now(), certWritten: c.certWritten()}
	tlsConfig := c.tls.Clone()
	if address != "" {
		tlsConfig = cmp.Or(tlsConfig, &tls.Config{})
		r.base, tlsConfig.ServerName = "https://"+address, serviceName
	}
	var open context.Context
	open, r.stopDials = context.WithCancel(context.Background())
	r.dialer = connrotation.NewDialer(func(ctx context.Context, network, address string) (net.Conn, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(open, cancel)()
		conn, err := c.config.Dial(ctx, network, address)
		switch {
		case open.Err() == nil && err == nil:
			return gather.New(conn), nil
		case open.Err() == nil:
			return nil, err
		case err == nil:
			_ = conn.Close() // nothing was written
		}
		return nil, errAbandoned
	})
	pings := &http.HTTP2Config{SendPingTimeout: pingAfter, PingTimeout: pingAfter}
	if c.failover != nil {
		pings.SendPingTimeout, pings.PingTimeout = eagerPingAfter, eagerPingTimeout
	}
	var err error
	r.transport, err = rest.HTTPWrappersForConfig(c.config, &http.Transport{
		Proxy: c.config.Proxy, DialContext: r.dialer.DialContext,
		TLSClientConfig: tlsConfig, TLSHandshakeTimeout: 10 * time.Second,
		MaxIdleConnsPerHost: 64, IdleConnTimeout: 90 * time.Second, DisableCompression: true,
		ForceAttemptHTTP2: true, HTTP2: pings,
	})
	if err != nil {
		return nil, fmt.Errorf("the credentials for %s: %w", r.base, err)
	}
	return r, nil
}

// certWritten returns the zero time if the certificate is not in a file, or the file cannot be seen.
func (c *Conn) certWritten() time.Time {
	if info, err := os.Stat(c.config.CertFile); err == nil {
		return info.ModTime()
	}
	return time.Time{}
}

// currentRoute returns the route in use, renewed if the client certificate's file has changed.
func (c *Conn) currentRoute() *route {
	r := c.route.Load()
	if c.config.CertFile == "" {
		return r
	}
	if age := int64(time.Since(r.made) / certInterval); r.certChecked.Swap(age) != age {
		if written := c.certWritten(); !written.Equal(r.certWritten) && time.Since(written).Abs() > certInterval {
			c.renew(r)
		}
	}
	return c.route.Load()
}

// renew gives further requests a new connection to the same server, and lets those under way finish.
// It reports whether the old route is out of use; one that was only just made is kept.
func (c *Conn) renew(old *route) bool {
	if c.route.Load() == old && time.Since(old.made) > certInterval {
		if fresh, err := c.newRoute(old.address); err == nil && c.route.CompareAndSwap(old, fresh) {
			old.retire()
		}
	}
	return c.route.Load() != old
}

// abandon fails all requests on the route, present and future.
func (r *route) abandon() {
	r.stopDials()
	r.dialer.CloseAll()
}

// retire abandons the route once the requests under way have had their time.
func (r *route) retire() { time.AfterFunc(requestTimeout, r.abandon) }
