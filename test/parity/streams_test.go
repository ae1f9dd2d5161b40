package parity

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/gorilla/websocket"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"kermo.dev/test/internal/harness"
)

// startEcho serves where a kubelet or a pod would. It answers with who asked for what, and after an upgrade
// goes on to send back all that it gets. What a real kubelet makes of the streams is for the kubelet's suite.
func startEcho(t *testing.T) int32 {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		caller := "nobody"
		if len(r.TLS.PeerCertificates) > 0 {
			caller = "apiserver"
		}
		line := fmt.Sprintf("%s%s asks for %s\n", caller, r.Header.Get("Authorization"), r.URL.RequestURI())
		if r.Header.Get("Upgrade") == "" {
			fmt.Fprint(w, line)
			return
		}
		conn, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			t.Error(err)
			return
		}
		defer conn.Close()
		fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: %s\r\n\r\n%s",
			r.Header.Get("X-Stream-Protocol-Version"), line)
		_, _ = io.Copy(conn, buffered)
	}))
	listener, err := net.Listen("tcp", harness.HostIP+":0")
	harness.Must(t, err)
	server.Listener.Close()
	server.Listener, server.TLS = listener, &tls.Config{ClientAuth: tls.RequestClientCert}
	server.StartTLS()
	t.Cleanup(server.Close)
	return int32(listener.Addr().(*net.TCPAddr).Port)
}

// addEchoNode registers an echo server as the kubelet of the node "echo", and returns its port.
func addEchoNode(t *testing.T, client *kubernetes.Clientset) int32 {
	port := startEcho(t)
	_, err := client.CoreV1().Nodes().Create(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "echo"}, Status: corev1.NodeStatus{
		Addresses:       []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: harness.HostIP}},
		DaemonEndpoints: corev1.NodeDaemonEndpoints{KubeletEndpoint: corev1.DaemonEndpoint{Port: port}},
	}}, create)
	harness.Must(t, err)
	return port
}

// openSession upgrades a connection to SPDY. It offers WebSocket protocols too, which mean nothing here.
func openSession(t *testing.T, client *http.Client, url, token string) io.ReadWriteCloser {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), "POST", url, nil)
	harness.Must(t, err)
	req.Header = http.Header{
		"Connection": {"Upgrade"}, "Upgrade": {"SPDY/3.1"}, "Authorization": {"Bearer " + token},
		"Sec-Websocket-Protocol": {"SPDY/3.1+portforward.k8s.io"},
	}
	response, err := client.Do(req) //nolint:bodyclose // the caller does
	harness.Must(t, err)
	stream, ok := response.Body.(io.ReadWriteCloser)
	if !ok {
		t.Fatalf("%s gives %s", url, response.Status)
	}
	return stream
}

func TestStreamsReachTheirTargets(t *testing.T) {
	c := shared(t)
	a, client := connect(t, c.APIServer), c.Client(t)
	port := addEchoNode(t, client)
	createPod(t, "echo", "echo", nil, corev1.PodStatus{Phase: corev1.PodRunning, PodIP: harness.HostIP})
	createPod(t, "inward", "", nil, corev1.PodStatus{Phase: corev1.PodRunning, PodIP: "127.0.0.1"})
	for service, pod := range map[string]string{"echo": "echo", "forged": "inward"} {
		_, err := client.CoreV1().Services("default").Create(t.Context(), nodePortService(service), create)
		harness.Must(t, err)
		_, err = client.DiscoveryV1().EndpointSlices("default").Create(t.Context(), &discoveryv1.EndpointSlice{
			ObjectMeta:  metav1.ObjectMeta{Name: service, Labels: map[string]string{discoveryv1.LabelServiceName: service}},
			AddressType: discoveryv1.AddressTypeIPv4, Ports: []discoveryv1.EndpointPort{{Port: &port}},
			Endpoints: []discoveryv1.Endpoint{{Addresses: []string{harness.HostIP}, TargetRef: &corev1.ObjectReference{Kind: "Pod", Namespace: "default", Name: pod}}},
		}, create)
		harness.Must(t, err)
	}

	const in = "/api/v1/namespaces/default/"
	for target, want := range map[string]string{
		in + "pods/echo/log?tailLines=3&follow=1":              "200 apiserver asks for /containerLogs/default/echo/web?follow=true&tailLines=3",
		in + "pods/echo/log?tailLines=-1":                      "422",
		in + "pods/echo/log?container=other":                   "400",
		in + "pods/inward/log":                                 "204",
		in + "pods/echo/exec?command=ls":                       "400",
		"/api/v1/nodes/echo/proxy/stats/?a=b":                  "200 apiserver asks for /stats/?a=b",
		in + fmt.Sprintf("pods/https:echo:%d/proxy/a", port):   "200 nobody asks for /a",
		in + fmt.Sprintf("pods/https:inward:%d/proxy/a", port): "400",
		in + "services/https:echo:80/proxy/a":                  "200 nobody asks for /a",
		in + "services/https:forged:80/proxy/a":                "503",
		in + "services/https:echo:81/proxy/a":                  "503",
	} {
		r := a.sendAccepting(t, "*/*", "GET", target, nil)
		if got := fmt.Sprintf("%d %s", r.code, r.raw); !strings.HasPrefix(got, want) {
			t.Errorf("%s gives %s, want %s", target, got, want)
		}
	}

	for target, want := range map[string]string{
		"exec?command=ls&command=-l&stdout=true": "/exec/default/echo/web?command=ls&command=-l&output=1",
		"attach?stdin=true&tty=true":             "/attach/default/echo/web?input=1&tty=1",
		"portforward":                            "/portForward/default/echo",
	} {
		stream := openSession(t, a.client, a.url+in+"pods/echo/"+target, "private")
		requireEcho(t, stream, want)
		stream.Close()
	}

	dialer := websocket.Dialer{TLSClientConfig: a.client.Transport.(*http.Transport).TLSClientConfig, Subprotocols: []string{"SPDY/3.1+portforward.k8s.io"}}
	socket, response, err := dialer.DialContext(t.Context(), "wss"+strings.TrimPrefix(a.url, "https")+in+"pods/echo/portforward", nil)
	harness.Must(t, err)
	defer response.Body.Close()
	defer socket.Close()
	if socket.Subprotocol() != dialer.Subprotocols[0] {
		t.Errorf("the tunnel speaks %q", socket.Subprotocol())
	}
	requireEcho(t, tunnel{websocket.JoinMessages(socket, ""), socket}, "/portForward/default/echo")
}

func TestADrainEndsAndAuditsEverySession(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	c.StartEtcd(t, harness.NoFsync)
	file := func(name, content string) string { return harness.WriteFile(t, filepath.Join(c.Dir, name), content) }
	log := file("audit.log", "")
	c.StartAPIServer(t, harness.Kermo, withoutAdmission, "--token-auth-file="+file("tokens", "root-token,root,0,system:masters"), "--audit-log-path="+log,
		"--audit-policy-file="+file("policy", "{apiVersion: audit.k8s.io/v1, kind: Policy, rules: [{level: Metadata, users: [root], omitStages: [RequestReceived, ResponseStarted]}]}"))
	addEchoNode(t, c.Client(t))
	connect(t, c.APIServer).must(t, "POST", "/api/v1/namespaces/default/pods", fromYAML(t, `{metadata: {name: echo}, spec: {nodeName: echo, containers: [{name: web, image: web}]}}`))

	byToken := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: c.CA.Pool()}}}
	var sessions []io.ReadWriteCloser
	for target, want := range map[string]string{"exec?command=sh": "/exec/default/echo/web?command=sh", "portforward": "/portForward/default/echo"} {
		stream := openSession(t, byToken, c.URL+"/api/v1/namespaces/default/pods/echo/"+target, "root-token")
		defer stream.Close()
		requireEcho(t, stream, want)
		sessions = append(sessions, stream)
	}
	c.Signal(syscall.SIGTERM)
	for _, stream := range sessions {
		_, _ = io.Copy(io.Discard, stream) // it ends at the latest with the process
	}
	c.Wait(t)
	// Only a session that ended before the process did can have been audited to its end.
	events, err := os.ReadFile(log)
	if harness.Must(t, err); strings.Count(string(events), `"stage":"ResponseComplete"`) != len(sessions) {
		t.Errorf("the audit log holds:\n%s", events)
	}
}

type tunnel struct {
	io.Reader
	socket *websocket.Conn
}

func (t tunnel) Write(data []byte) (int, error) {
	return len(data), t.socket.WriteMessage(websocket.BinaryMessage, data)
}

func requireEcho(t *testing.T, stream io.ReadWriter, target string) {
	t.Helper()
	_, err := io.WriteString(stream, "hello\n")
	harness.Must(t, err)
	lines := bufio.NewReader(stream)
	for _, want := range []string{"apiserver asks for " + target + "\n", "hello\n"} {
		if got, err := lines.ReadString('\n'); got != want {
			t.Fatalf("the stream gives %q and %v, want %q", got, err, want)
		}
	}
}
