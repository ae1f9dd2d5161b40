package probe

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	healthapi "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/staging/version"
)

// Applications and meshes recognise probes by this prefix.
const userAgent = "kube-probe/" + version.Major + "." + version.Minor

const maxOutput = 10 << 10

// errNoVerdict marks a check that could not be made. That says nothing about the container.
var errNoVerdict = errors.New("the check could not run")

// Target is a running container, as probes and hooks reach it.
type Target struct {
	Runtime *cri.Client
	ID      string
	IP      string
	Ports   []corev1.ContainerPort
	// Connections, if set, counts the connections that checks open.
	Connections *atomic.Int64
}

func (t Target) check(ctx context.Context, p *corev1.Probe) error {
	timeout := time.Duration(max(p.TimeoutSeconds, 1)) * time.Second
	if p.Exec != nil {
		return t.exec(ctx, p.Exec.Command, timeout)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	switch {
	case p.HTTPGet != nil:
		code, err := t.get(ctx, p.HTTPGet)
		if err == nil && (code < http.StatusOK || code >= http.StatusBadRequest) {
			return fmt.Errorf("HTTP status %d", code)
		}
		return err
	case p.TCPSocket != nil:
		address, err := t.address(p.TCPSocket.Host, p.TCPSocket.Port)
		if err != nil {
			return err
		}
		conn, err := t.dial(ctx, "tcp", address)
		if err != nil {
			return err
		}
		return conn.Close()
	case p.GRPC != nil:
		return t.health(ctx, p.GRPC)
	}
	return fmt.Errorf("%w: the probe names no action", errNoVerdict)
}

// Hook runs a lifecycle handler until it ends or ctx does.
func (t Target) Hook(ctx context.Context, h *corev1.LifecycleHandler) error {
	switch {
	case h.Exec != nil:
		// A hook has no time limit of its own, and the runtime's default one must not apply.
		ctx, cancel := context.WithTimeout(ctx, 24*time.Hour)
		defer cancel()
		return t.exec(ctx, h.Exec.Command, 0)
	case h.HTTPGet != nil:
		_, err := t.get(ctx, h.HTTPGet) // as upstream, any answer counts
		return err
	case h.Sleep != nil:
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(time.Duration(h.Sleep.Seconds) * time.Second):
			return nil
		}
	}
	return errors.New("a hook must be exec, httpGet or sleep")
}

func (t Target) exec(ctx context.Context, command []string, timeout time.Duration) error {
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout+t.Runtime.Timeout)
		defer cancel()
	}
	reply, err := t.Runtime.ExecSync(ctx, &runtimeapi.ExecSyncRequest{ContainerId: t.ID, Cmd: command, Timeout: int64(timeout.Seconds())})
	switch {
	case status.Code(err) == codes.DeadlineExceeded:
		return fmt.Errorf("command %q did not end in time", command)
	case err != nil:
		return fmt.Errorf("%w: %s", errNoVerdict, cri.Message(err))
	case reply.ExitCode != 0:
		output := string(reply.Stdout) + string(reply.Stderr)
		return fmt.Errorf("command %q exited with %d: %s", command, reply.ExitCode, strings.TrimSpace(output[:min(len(output), maxOutput)]))
	}
	return nil
}

func (t Target) get(ctx context.Context, action *corev1.HTTPGetAction) (code int, err error) {
	address, err := t.address(action.Host, action.Port)
	if err != nil {
		return 0, err
	}
	u, err := url.Parse(action.Path)
	if err != nil {
		u = &url.URL{Path: action.Path}
	}
	u.Scheme, u.Host = cmp.Or(strings.ToLower(string(action.Scheme)), "http"), address
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, u.String(), nil)
	if err != nil {
		return 0, err
	}
	for _, h := range action.HTTPHeaders {
		req.Header.Add(h.Name, h.Value)
	}
	for name, value := range map[string]string{"User-Agent": userAgent, "Accept": "*/*"} {
		if _, set := req.Header[name]; !set {
			req.Header.Set(name, value)
		}
	}
	req.Host = req.Header.Get("Host")
	client := http.Client{
		Transport: &http.Transport{
			DialContext: t.dial, DisableKeepAlives: true, DisableCompression: true,
			TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, // the API defines HTTPS probes so
		},
		CheckRedirect: func(next *http.Request, via []*http.Request) error {
			if next.URL.Hostname() != u.Hostname() {
				return http.ErrUseLastResponse // a pod must not send the kubelet elsewhere
			}
			if len(via) >= 10 {
				return errors.New("too many redirects")
			}
			return nil
		},
	}
	resp, err := client.Do(req)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	_, err = io.Copy(io.Discard, io.LimitReader(resp.Body, maxOutput))
	return resp.StatusCode, err
}

func (t Target) health(ctx context.Context, action *corev1.GRPCAction) error {
	address, err := t.address("", intstr.FromInt32(action.Port))
	if err != nil {
		return err
	}
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithUserAgent(userAgent),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return t.dial(ctx, "tcp", address) }))
	if err != nil {
		return err
	}
	defer conn.Close()
	req := &healthapi.HealthCheckRequest{}
	if action.Service != nil {
		req.Service = *action.Service
	}
	reply, err := healthapi.NewHealthClient(conn).Check(ctx, req)
	if err != nil {
		return fmt.Errorf("gRPC health check of %s: %s", address, cri.Message(err))
	}
	if reply.Status != healthapi.HealthCheckResponse_SERVING {
		return fmt.Errorf("the gRPC service is %s", reply.Status)
	}
	return nil
}

func (t Target) address(host string, port intstr.IntOrString) (string, error) {
	if host = cmp.Or(host, t.IP); host == "" {
		return "", fmt.Errorf("%w: the pod has no address", errNoVerdict)
	}
	number := port.IntValue()
	for _, p := range t.Ports {
		if port.Type == intstr.String && p.Name == port.StrVal {
			number = int(p.ContainerPort)
		}
	}
	if number <= 0 {
		return "", fmt.Errorf("%w: the container has no port named %q", errNoVerdict, port.StrVal)
	}
	return net.JoinHostPort(host, strconv.Itoa(number)), nil
}

func (t Target) dial(ctx context.Context, network, address string) (net.Conn, error) {
	// Counted beforehand, so that the pod never sees a connection that is not yet known as ours.
	t.count(1)
	conn, err := (&net.Dialer{KeepAlive: -1}).DialContext(ctx, network, address)
	if err != nil {
		t.count(-1)
	}
	return conn, err
}

func (t Target) count(n int64) {
	if t.Connections != nil {
		t.Connections.Add(n)
	}
}
