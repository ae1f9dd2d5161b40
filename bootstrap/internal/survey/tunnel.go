package survey

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport/spdy"
)

// A tunnelError says nothing about the daemon at the far end.
type tunnelError struct{ error }

func (e tunnelError) Error() string { return "forwarding a port to its pod: " + e.error.Error() }

// tunnel connects as `kubectl port-forward` does. For a pod on the host's network that leads to the
// node's loopback link, where most daemons keep their metrics.
func tunnel(config *rest.Config, pod *corev1.Pod, port string) dialer {
	return func(ctx context.Context, _, _ string) (net.Conn, error) {
		conn, err := forward(ctx, config, pod, port)
		if err != nil {
			return nil, tunnelError{err}
		}
		return conn, nil
	}
}

func forward(ctx context.Context, config *rest.Config, pod *corev1.Pod, port string) (net.Conn, error) {
	transport, upgrader, err := spdy.RoundTripperFor(config)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, strings.TrimSuffix(config.Host, "/")+"/api/v1/namespaces/"+pod.Namespace+"/pods/"+pod.Name+"/portforward", nil)
	if err != nil {
		return nil, err
	}
	session, _, err := spdy.NegotiateStreaming(upgrader, &http.Client{Transport: transport}, request, "portforward.k8s.io")
	if err != nil {
		return nil, err
	}
	var stream io.ReadWriter
	// The protocol wants a stream for errors first. A failure also ends the one for data.
	for _, kind := range []string{corev1.StreamTypeError, corev1.StreamTypeData} {
		header := http.Header{}
		header.Set(corev1.StreamType, kind)
		header.Set(corev1.PortHeader, port)
		header.Set(corev1.PortForwardRequestIDHeader, "0")
		if stream, err = session.CreateStream(header); err != nil {
			session.Close()
			return nil, err
		}
		if kind == corev1.StreamTypeError {
			go io.Copy(io.Discard, stream) //nolint:errcheck // unread, it would block the session; it ends with the session
		}
	}
	near, far := net.Pipe()
	relay := func(to io.Writer, from io.Reader) {
		_, _ = io.Copy(to, from) // the HTTP client sees either side's failure as the end of its connection
		far.Close()
		session.Close()
	}
	go relay(stream, far)
	go relay(far, stream)
	return near, nil
}
