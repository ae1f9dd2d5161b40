package survey

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"kermo.dev/bootstrap/internal/doctor"
	"kermo.dev/bootstrap/internal/why"
)

// ports says where each daemon serves its metrics, and which flag moves that.
var ports = map[string]struct {
	port, flag string
	secure     bool
}{
	doctor.APIServer:         {"6443", "--secure-port", true},
	doctor.ControllerManager: {"10257", "--secure-port", true},
	doctor.Scheduler:         {"10259", "--secure-port", true},
	doctor.Etcd:              {"2381", "--listen-metrics-urls", false},
	doctor.EtcdOps:           {"2383", "--metrics-bind-address", false},
	doctor.Proxy:             {"10249", "--metrics-bind-address", false},
	doctor.Netd:              {"10247", "--metrics-bind-address", false},
	doctor.Kubelet:           {"10248", "", false},
}

// A probe is a way to one component.
type probe struct {
	*doctor.Component
	// get is nil if the component is not to be asked. It returns the body with a refusal too.
	get func(ctx context.Context, path string) ([]byte, error)
	// direct is set if no tunnel is on the way, so that any failure to connect is the daemon's.
	direct bool
	// optional is set if the component is worth reporting only when it answers.
	optional bool
}

// A refusal is an answer other than 200.
type refusal struct{ status, body string }

func (r refusal) Error() string { return r.status + ": " + strings.TrimSpace(r.body) }

type dialer = func(ctx context.Context, network, address string) (net.Conn, error)

func getter(config *rest.Config) func(context.Context, string) ([]byte, error) {
	client, clientErr := rest.HTTPClientFor(config)
	if clientErr == nil {
		client = &http.Client{Transport: client.Transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	}
	return func(ctx context.Context, path string) ([]byte, error) {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, strings.TrimSuffix(config.Host, "/")+path, nil)
		if err = errors.Join(clientErr, err); err != nil {
			return nil, err
		}
		answer, err := client.Do(request)
		if err != nil {
			return nil, err
		}
		defer answer.Body.Close()
		body, err := readAll(answer.Body)
		if err == nil && answer.StatusCode != http.StatusOK {
			err = refusal{answer.Status, string(body)}
		}
		return body, err
	}
}

// onLoopback reaches a daemon at its node's 127.0.0.1. Only those with TLS get the caller's credentials.
func onLoopback(caller *rest.Config, kind, port string, dial dialer) func(context.Context, string) ([]byte, error) {
	config := &rest.Config{Host: "http://127.0.0.1:" + port}
	if ports[kind].secure {
		if caller != nil {
			config = rest.CopyConfig(caller)
		}
		config.Host, config.ServerName = "https://127.0.0.1:"+port, "kubernetes"
		if kind != doctor.APIServer || caller == nil { // the others sign their own certificates
			config.Insecure, config.CAData, config.CAFile = true, nil, ""
		}
	}
	config.Dial, config.Proxy = dial, func(*http.Request) (*url.URL, error) { return nil, nil }
	return getter(config)
}

func flagOf(pod *corev1.Pod, name string) (value string) {
	for _, word := range slices.Concat(pod.Spec.Containers[0].Command, pod.Spec.Containers[0].Args) {
		if rest, ok := strings.CutPrefix(word, name+"="); ok {
			value = rest
		}
	}
	return value
}

func throughPod(config *rest.Config, kind string, pod *corev1.Pod) *probe {
	port := ports[kind].port
	if address := flagOf(pod, ports[kind].flag); address != "" {
		port = address[strings.LastIndex(address, ":")+1:]
	}
	c := &doctor.Component{Kind: kind, Node: pod.Spec.NodeName, Pod: pod.Name, SnapshotInterval: time.Hour}
	if interval, err := time.ParseDuration(flagOf(pod, "--snapshot-interval")); err == nil {
		c.SnapshotInterval = interval
	}
	return &probe{Component: c, get: onLoopback(config, kind, port, tunnel(config, pod, port))}
}

func throughKubeconfig(config *rest.Config, optional bool) *probe {
	c := &doctor.Component{Kind: doctor.APIServer, Node: strings.TrimPrefix(config.Host, "https://")}
	return &probe{Component: c, get: getter(config), direct: true, optional: optional}
}

// measure reads every component's metrics twice, a window apart, and adds the components to the snapshot.
func (r *reader) measure(s *doctor.Snapshot, probes []*probe, window time.Duration) {
	for _, p := range probes {
		if node := r.Nodes.Get("", p.Node); p.get != nil && (node == nil || !why.Silent(node)) {
			r.start(2*callTimeout, p.first)
		}
	}
	r.wait()
	select {
	case <-r.ctx.Done():
	case <-time.After(window):
	}
	for _, p := range probes {
		if p.Before != nil && p.Kind != doctor.Kubelet && window > 0 {
			r.start(callTimeout, func(ctx context.Context) {
				if after := p.metrics(ctx); after != nil {
					p.After = after
				}
			})
		}
	}
	r.wait()
	for _, p := range probes {
		if !p.optional || len(p.Failing) > 0 {
			s.Components = append(s.Components, p.Component)
		}
	}
}

func (p *probe) first(ctx context.Context) {
	if p.Kind == doctor.Kubelet && p.direct { // its open port has only the health checks
		p.readiness(ctx)
		return
	}
	p.Before = p.metrics(ctx)
	p.After = p.Before
	if p.Kind != doctor.APIServer || p.Down != "" {
		return
	}
	p.readiness(ctx)
	if data, err := p.get(ctx, "/debug/clients"); err == nil { // upstream has no such page
		_ = json.Unmarshal(data, &p.Clients)
	}
}

func (p *probe) metrics(ctx context.Context) doctor.Metrics {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	text, err := p.get(ctx, "/metrics")
	if err != nil {
		p.failed(ctx, err)
		return nil
	}
	metrics, err := doctor.ParseMetrics(text)
	if err != nil {
		p.Unseen = "its metrics are malformed: " + err.Error()
	}
	return metrics
}

// failed tells the daemon's failure from one of the way there.
func (p *probe) failed(ctx context.Context, err error) {
	_, answered := errors.AsType[refusal](err)
	_, noTunnel := errors.AsType[tunnelError](err)
	switch {
	case answered || noTunnel:
		p.Unseen = err.Error()
	case ctx.Err() != nil:
		p.Down = fmt.Sprintf("it did not answer within %s", callTimeout)
	case p.direct:
		p.Down = err.Error()
	default:
		p.Unseen = err.Error()
	}
}

func (p *probe) readiness(ctx context.Context) {
	page, err := p.get(ctx, "/readyz?verbose")
	if _, answered := errors.AsType[refusal](err); err != nil && !answered {
		p.failed(ctx, err)
	}
	for line := range strings.Lines(string(page)) {
		rest, failing := strings.CutPrefix(line, "[-]")
		if name, _, _ := strings.Cut(rest, " "); failing && name != "etcd-readiness" {
			// Only a check's own page has the reason.
			reason, _ := p.get(ctx, "/readyz/"+name)
			p.Failing = append(p.Failing, fmt.Sprintf("its check %s fails: %s", name, strings.TrimPrefix(strings.TrimSpace(string(reason)), name+" failed: ")))
		}
	}
}
