package kubelet

import (
	"archive/tar"
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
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
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

// sign plays the controllers: it approves and signs the next request of a user for a signer. The
// certificate lasts an hour, of which age has passed.
func (s *scene) sign(user, signer string, age time.Duration) {
	s.Helper()
	requests := s.client.CertificatesV1().CertificateSigningRequests()
	var csr *certificatesv1.CertificateSigningRequest
	harness.Eventually(s, user+" asks "+signer+" for a certificate", func() error {
		for _, candidate := range made(requests.List(s.Context(), metav1.ListOptions{}))(s).Items {
			if candidate.Spec.Username == user && candidate.Spec.SignerName == signer && len(candidate.Status.Conditions) == 0 {
				csr = &candidate
				return nil
			}
		}
		return errors.New("there is no such request")
	})
	block, _ := pem.Decode(csr.Spec.Request)
	asked, ca := made(x509.ParseCertificateRequest(block.Bytes))(s), s.cluster.CA.TLS(s)
	der := made(x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: asked.Subject, DNSNames: asked.DNSNames, IPAddresses: asked.IPAddresses,
		NotBefore: time.Now().Add(-age), NotAfter: time.Now().Add(time.Hour - age),
	}, ca.Leaf, asked.PublicKey, ca.PrivateKey))(s)
	csr.Status.Conditions = []certificatesv1.CertificateSigningRequestCondition{{Type: certificatesv1.CertificateApproved, Status: corev1.ConditionTrue}}
	csr = made(requests.UpdateApproval(s.Context(), csr.Name, csr, metav1.UpdateOptions{}))(s)
	csr.Status.Certificate = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	made(requests.UpdateStatus(s.Context(), csr, metav1.UpdateOptions{}))(s)
}

func TestNodeJoinsWithATokenAndRenewsItsCertificates(t *testing.T) {
	t.Parallel()
	c := cluster(t)
	s := newScene(t, c, nodes.New(t, c, harness.Default, "rotateCertificates: true\nserverTLSBootstrap: true\nnodeLeaseDurationSeconds: 4"))
	s.cluster.Kubectl(t, "-n", "kube-system", "create", "secret", "generic", "bootstrap-token-abcdef", "--type=bootstrap.kubernetes.io/token",
		"--from-literal=token-id=abcdef", "--from-literal=token-secret=0123456789abcdef", "--from-literal=usage-bootstrap-authentication=true")
	s.kubectl("create", "clusterrolebinding", "bootstrap", "--clusterrole=system:node-bootstrapper", "--group=system:bootstrappers")
	token := c.Anonymous()
	token.BearerToken = "abcdef.0123456789abcdef"
	bootstrap, user := harness.Kubeconfig(t, token), "system:node:"+s.node.Name
	s.node.Kubelet.SetFlags("--bootstrap-kubeconfig="+bootstrap, "--kubeconfig="+s.node.Path("kubelet.conf"), "--register-with-taints=new=yes:NoSchedule")
	network := s.node.Path("net.d", "10-test.conflist")
	plugins := made(os.ReadFile(network))(t)
	harness.Must(t, os.Remove(network))
	s.node.PowerOn(t)

	s.sign("system:bootstrap:abcdef", certificatesv1.KubeAPIServerClientKubeletSignerName, 55*time.Minute)
	s.sign(user, certificatesv1.KubeAPIServerClientKubeletSignerName, 0)
	node := s.awaitNode("waits for its network", func(n *corev1.Node) bool {
		return strings.Contains(fmt.Sprint(n.Status.Conditions), "NetworkPluginNotReady")
	})
	s.contains("the taints", fmt.Sprint(node.Spec.Taints), "new yes NoSchedule")
	s.create("early", `{}`)
	s.awaitEvent("NetworkNotReady")
	harness.WriteFile(t, network, plugins)
	s.awaitNode("is ready", nodeIs(corev1.NodeReady))
	s.await("early", "is ready", ready)

	s.sign(user, certificatesv1.KubeletServingSignerName, 55*time.Minute)
	s.sign(user, certificatesv1.KubeletServingSignerName, 0)
	harness.Eventually(t, "the kubelet serves the cluster's renewed certificate", func() error {
		conn, err := tls.Dial("tcp", s.node.IP+":10250", &tls.Config{RootCAs: c.CA.Pool()})
		if err != nil {
			return err
		}
		defer conn.Close()
		if left := time.Until(conn.ConnectionState().PeerCertificates[0].NotAfter); left < 30*time.Minute {
			return fmt.Errorf("it has %v left", left)
		}
		return nil
	})
	current := made(os.Readlink(s.node.Path("lib/kubelet/pki/kubelet-client-current.pem")))(t)
	pair := s.node.Path("lib/kubelet/pki", filepath.Base(current))
	if left := time.Until(made(tls.LoadX509KeyPair(pair, pair))(t).Leaf.NotAfter); left < 30*time.Minute {
		t.Errorf("the client certificate on disk has %v left: it is not the renewed one", left)
	}

	s.node.Kubelet.End(t, syscall.SIGTERM)
	harness.Must(t, os.Remove(bootstrap))
	restart := time.Now()
	s.node.Kubelet.Start(t)
	harness.Eventually(t, "the lease is renewed without the token", func() error {
		lease, err := s.client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(t.Context(), s.node.Name, metav1.GetOptions{})
		if err == nil && lease.Spec.RenewTime.Time.Before(restart) {
			err = fmt.Errorf("it was renewed at %v", lease.Spec.RenewTime)
		}
		return err
	})
}

func TestStaticPodStartsWhileEveryAPIServerHangs(t *testing.T) {
	t.Parallel()
	c := cluster(t)
	s := newScene(t, c, nodes.New(t, c, harness.Default, "rotateCertificates: true"))
	silent := made(net.Listen("tcp", "127.0.0.1:0"))(t)
	defer silent.Close()
	hanging := c.Anonymous()
	hanging.Host, hanging.BearerToken = "https://"+silent.Addr().String(), "abcdef.0123456789abcdef"
	s.node.Kubelet.SetFlags("--bootstrap-kubeconfig="+harness.Kubeconfig(t, hanging), "--kubeconfig="+s.node.Path("kubelet.conf"))
	port := harness.Port()
	s.writeManifest("static.yaml", "static", s.hostServer(port))
	s.node.PowerOn(t)
	s.awaitAnswer(fmt.Sprintf("http://%s:%d", s.node.IP, port))
}

// startRegistry serves the demo image as private/demo:1 to the user "ci", and never answers for other images.
func (s *scene) startRegistry() (host string) {
	blobs := map[string][]byte{}
	archive := made(os.Open(harness.Bin(s, "images/demo.tar")))(s)
	defer archive.Close()
	for files := tar.NewReader(archive); ; {
		header, err := files.Next()
		if err != nil {
			break
		}
		blobs[filepath.Base(header.Name)] = made(io.ReadAll(files))(s)
	}
	var index struct {
		Manifests []struct{ MediaType, Digest string }
	}
	harness.Must(s, json.Unmarshal(blobs["index.json"], &index))
	manifest := index.Manifests[0]
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		digest := strings.Replace(filepath.Base(r.URL.Path), "1", manifest.Digest, strings.Count(r.URL.Path, "/manifests/1"))
		switch user, password, _ := r.BasicAuth(); {
		case !strings.HasPrefix(r.URL.Path, "/v2/private/demo/"):
			<-r.Context().Done()
		case user != "ci" || password != "sesame":
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		default:
			w.Header().Set("Content-Type", manifest.MediaType)
			w.Header().Set("Docker-Content-Digest", digest)
			http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(blobs[strings.TrimPrefix(digest, "sha256:")]))
		}
	}))
	s.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	host = server.Listener.Addr().String()
	harness.WriteFile(s, s.node.Path("registries", host, "hosts.toml"), fmt.Sprintf("server = %q\n", server.URL))
	return host
}

func TestImagesArePulledByPolicyWithSecrets(t *testing.T) {
	s := onCommonNode(t)
	host := s.startRegistry()
	s.kubectl("create", "secret", "docker-registry", "pull", "--docker-server="+host, "--docker-username=ci", "--docker-password=sesame")
	image := host + "/private/demo:1"
	s.create("never", fmt.Sprintf(`containers: [{image: %q, imagePullPolicy: Never}]`, host+"/absent:1"))
	s.run("allowed", fmt.Sprintf(`{imagePullSecrets: [{name: pull}], containers: [{image: %q}]}`, image))
	s.create("denied", fmt.Sprintf(`containers: [{image: %q, imagePullPolicy: Always}]`, image))
	s.await("never", "says that it has no image", waiting("ErrImageNeverPull"))
	s.await("denied", "cannot pull", waiting("ErrImagePull", "ImagePullBackOff"))
	s.kubectl("set", "image", "pod/denied", "main="+host+"/stuck:1")
	harness.Eventually(t, "the pull of the new image has begun", func() error {
		if events := s.kubectl("get", "events", "--field-selector=reason=Pulling"); !strings.Contains(events, "/stuck:1") {
			return errors.New(events)
		}
		return nil
	})
	s.delete("denied")
	s.awaitGone("denied")
}

func TestRuntimeClassAndHostPort(t *testing.T) {
	s := onCommonNode(t)
	s.apply("apiVersion: node.k8s.io/v1\nkind: RuntimeClass\nmetadata: {name: other}\nhandler: other")
	port := harness.Port()
	spec := fmt.Sprintf(`{runtimeClassName: other, containers: [{ports: [{containerPort: 8080, hostPort: %d}]}]}`, port)
	pod := s.run("exposed", spec)
	equal(t, "the answer at the host's port", s.awaitAnswer(fmt.Sprintf("http://%s:%d", s.node.IP, port)), "exposed")
	handlers := map[string]string{}
	for _, sandbox := range s.node.Sandboxes(t) {
		handlers[sandbox.Metadata.Uid] = sandbox.RuntimeHandler
	}
	equal(t, "the runtime handler", handlers[string(pod.UID)], "other")
	s.create("second", spec)
	equal(t, "the reason", s.await("second", "is refused", inPhase(corev1.PodFailed)).Status.Reason, "NodePorts")
}

func TestServingPodGetsSIGTERMOnlyOnceConnectionsStop(t *testing.T) {
	s := onOwnNode(t, harness.Kermo, "")
	s.apply("apiVersion: v1\nkind: Service\nmetadata: {name: web}\nspec: {selector: {app: web}, ports: [{port: 8080}]}")
	url := "http://" + s.run("web", `containers: [{readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1, timeoutSeconds: 10}}]`).Status.PodIP + ":8080"
	// Like a proxy that hears of the deletion late, for longer than the least wait.
	s.delete("web")
	for began := time.Now(); time.Since(began) < 2500*time.Millisecond; time.Sleep(20 * time.Millisecond) {
		if _, err := fetch(url); err != nil {
			t.Fatalf("%v after the deletion: %v", time.Since(began), err)
		}
	}
	s.awaitGone("web")
}
