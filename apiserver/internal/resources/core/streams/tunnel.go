package streams

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"golang.org/x/net/websocket"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/portforward"
	"k8s.io/streaming/pkg/httpstream"
)

// tunnelled returns the SPDY protocols that a client offers to speak inside a WebSocket, as kubectl
// port-forward does to get through proxies that know no SPDY.
func tunnelled(req *http.Request) (protocols []string) {
	for offer := range strings.SplitSeq(strings.Join(req.Header.Values("Sec-WebSocket-Protocol"), ","), ",") {
		if protocol, ok := strings.CutPrefix(strings.TrimSpace(offer), portforward.WebsocketsSPDYTunnelingPrefix); ok {
			protocols = append(protocols, protocol)
		}
	}
	return protocols
}

// tunnel opens a SPDY connection to the kubelet, and carries its bytes in the client's WebSocket.
func (r *Relay) tunnel(target *url.URL, protocols []string, w http.ResponseWriter, req *http.Request) error {
	outgoing, err := http.NewRequestWithContext(req.Context(), http.MethodPost, target.String(), nil)
	if err != nil {
		return err
	}
	outgoing.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"SPDY/3.1"}, httpstream.HeaderProtocolVersion: protocols}
	answer, err := r.kubelet.RoundTrip(outgoing)
	if err != nil {
		return fmt.Errorf("asking the kubelet at %s: %w", target.Host, err)
	}
	defer answer.Body.Close()
	kubelet, ok := answer.Body.(io.ReadWriteCloser)
	if answer.StatusCode != http.StatusSwitchingProtocols || !ok {
		body, _ := io.ReadAll(io.LimitReader(answer.Body, 4096))
		return apierrors.NewInternalError(fmt.Errorf("the kubelet at %s answered %s: %s", target.Host, answer.Status, body))
	}
	agreed := portforward.WebsocketsSPDYTunnelingPrefix + answer.Header.Get(httpstream.HeaderProtocolVersion)
	websocket.Server{
		Handshake: func(config *websocket.Config, _ *http.Request) error {
			config.Protocol = []string{agreed}
			return nil
		},
		Handler: func(client *websocket.Conn) {
			client.PayloadType = websocket.BinaryFrame
			// The first side to end closes the other, which ends the second copy.
			go func() {
				_, _ = io.Copy(kubelet, client)
				kubelet.Close()
			}()
			_, _ = io.Copy(client, kubelet)
		},
	}.ServeHTTP(w, req)
	return nil
}
