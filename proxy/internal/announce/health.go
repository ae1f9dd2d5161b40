package announce

import (
	"context"
	"net/http"
	"net/netip"
	"sync/atomic"
	"time"
)

// An endpointCheck asks this node's proxy whether a Service has endpoints here, as a cloud's load balancer would.
type endpointCheck struct {
	at      netip.AddrPort
	stop    context.CancelFunc
	healthy atomic.Bool
}

var checkClient = &http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{IdleConnTimeout: time.Minute}}

// run keeps the last answer while there is none: the rules serve on while the proxy restarts.
func (c *endpointCheck) run(ctx context.Context) {
	for {
		request, err := http.NewRequestWithContext(ctx, http.MethodHead, "http://"+c.at.String()+"/healthz", nil)
		if err != nil {
			return
		}
		if response, err := checkClient.Do(request); err == nil {
			c.healthy.Store(response.StatusCode == http.StatusOK)
			_ = response.Body.Close() // it is empty
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(2 * tick):
		}
	}
}
