package health

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/proxy/internal/service"
)

// Services serves the healthCheckNodePort of each Service that has one.
type Services struct {
	status  *Status
	servers map[uint16]*http.Server

	mu      sync.Mutex
	reports map[uint16]serviceReport
	ranges  []netip.Prefix
}

type serviceReport struct {
	Service struct {
		Namespace string `json:"namespace"`
		Name      string `json:"name"`
	} `json:"service"`
	LocalEndpoints int  `json:"localEndpoints"`
	ProxyHealthy   bool `json:"serviceProxyHealthy"`
}

// NewServices returns a set of servers with no port open. They report failure while status is stuck.
func NewServices(status *Status) *Services {
	return &Services{status: status, servers: map[uint16]*http.Server{}}
}

// Sync opens and closes ports to match checks; with none, it closes all. They answer on the node's addresses
// within ranges. A port that could not be opened is tried again by the next call. Calls must not overlap.
func (s *Services) Sync(checks map[types.NamespacedName]service.HealthCheck, ranges []netip.Prefix) (err error) {
	reports := map[uint16]serviceReport{}
	for name, check := range checks {
		r := serviceReport{LocalEndpoints: check.LocalEndpoints}
		r.Service.Namespace, r.Service.Name = name.Namespace, name.Name
		reports[check.Port] = r
	}
	s.mu.Lock()
	s.reports, s.ranges = reports, ranges
	s.mu.Unlock()

	for port, server := range s.servers {
		if _, wanted := reports[port]; !wanted {
			err = errors.Join(err, server.Close())
			delete(s.servers, port)
		}
	}
	for port, r := range reports {
		if s.servers[port] != nil {
			continue
		}
		listener, failure := net.Listen("tcp", ":"+strconv.Itoa(int(port)))
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("health check of Service %s/%s: %w", r.Service.Namespace, r.Service.Name, failure))
			continue
		}
		server := &http.Server{Handler: http.HandlerFunc(s.answer), ReadTimeout: 10 * time.Second, IdleTimeout: time.Minute}
		s.servers[port] = server
		go func() { _ = server.Serve(listener) }() // it ends by Close
	}
	return err
}

func (s *Services) answer(w http.ResponseWriter, request *http.Request) {
	local := request.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr).AddrPort()
	s.mu.Lock()
	r := s.reports[local.Port()]
	served := slices.ContainsFunc(s.ranges, func(p netip.Prefix) bool { return p.Contains(local.Addr().Unmap()) })
	s.mu.Unlock()
	if !served {
		panic(http.ErrAbortHandler) // hangs up
	}
	r.ProxyHealthy = s.status.report().Healthy
	w.Header().Set("X-Load-Balancing-Endpoint-Weight", strconv.Itoa(r.LocalEndpoints))
	answer(w, r.LocalEndpoints > 0 && r.ProxyHealthy, r)
}
