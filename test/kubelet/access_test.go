package kubelet

import (
	"fmt"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

func TestNoPathOfTheServerIsOpenToTenantsOrOtherNodes(t *testing.T) {
	s := onCommonNode(t)
	s.awaitNode("is ready", nodeIs(corev1.NodeReady))
	s.kubectl("create", "rolebinding", "viewer", "--clusterrole=system:aggregate-to-view", "--user=viewer")
	s.kubectl("create", "rolebinding", "editor", "--clusterrole=system:aggregate-to-edit", "--user=editor")
	for _, role := range []string{"view", "edit", "admin"} { // together they are what the controller makes of the role admin
		s.cluster.Kubectl(t, "-n", "kube-public", "create", "rolebinding", "their-"+role, "--clusterrole=system:aggregate-to-"+role, "--user=their-admin")
	}
	harness.Eventually(t, "the roles work", func() error {
		_, err := harness.Clientset(t, s.cluster.ConfigFor(t, "their-admin")).RbacV1().Roles("kube-public").List(t.Context(), metav1.ListOptions{})
		return err
	})
	callers := map[string]*rest.Config{
		"nobody": s.cluster.Anonymous(), "a user without a role": s.cluster.ConfigFor(t, "no-role"),
		"a viewer": s.cluster.ConfigFor(t, "viewer"), "an editor": s.cluster.ConfigFor(t, "editor"),
		"another namespace's admin": s.cluster.ConfigFor(t, "their-admin"),
		"another node":              s.cluster.ConfigFor(t, "system:node:other", "system:nodes"),
	}
	pod := "/" + s.namespace + "/p"
	for who, config := range callers {
		refusal := http.StatusForbidden
		if who == "nobody" {
			refusal = http.StatusUnauthorized
		}
		for _, path := range []string{
			"/", "/nothing", "/pods", "/runningpods/", "/configz", "/healthz", "/livez", "/readyz", "/metrics", "/metrics/resource", "/metrics/cadvisor",
			"/stats/summary", "/logs/", "/debug/pprof/", "/debug/flags/v",
			"/containerLogs" + pod + "/c", "/exec" + pod + "/c", "/attach" + pod + "/c", "/portForward" + pod,
		} {
			want := refusal
			if path == "/" || path == "/nothing" || !onKermo() && (path == "/livez" || path == "/readyz") {
				want = http.StatusNotFound // there is no such path, for anyone
			}
			for _, method := range []string{http.MethodGet, http.MethodPost} {
				code, _ := s.ask(config, method, path)
				equal(t, "the answer to "+who+" at "+method+" "+path, code, want)
			}
		}
	}
}

func TestServerRefusesARevokedCertificate(t *testing.T) {
	beyondUpstream(t, "knows no revocation")
	s := onCommonNode(t)
	s.awaitNode("is ready", nodeIs(corev1.NodeReady))
	stolen := s.cluster.CA.Client(t, "root", "system:masters")
	code, _ := s.ask(s.cluster.ConfigWith(stolen), http.MethodGet, "/pods")
	equal(t, "the answer before", code, http.StatusOK)

	file := harness.WriteFile(t, filepath.Join(t.TempDir(), "stolen.crt"), stolen.Cert)
	made(exec.Command(harness.Bin(t, "kermoadm"), "certs", "revoke", file, "--kubeconfig", s.cluster.AdminKubeconfig).Output())(t)
	time.Sleep(2 * time.Second) // what the manual promises
	code, _ = s.ask(s.cluster.ConfigWith(stolen), http.MethodGet, "/pods")
	equal(t, "the answer afterwards", code, http.StatusUnauthorized)
	code, _ = s.ask(s.cluster.Config(), http.MethodGet, "/pods")
	equal(t, "the answer to another administrator", code, http.StatusOK)
}

func TestAKubeletThatStartsWithoutTheAPIAcceptsNoRevokedCertificate(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	s := newScene(t, c, nodes.Start(t, c, harness.Kermo, "authorization: {mode: AlwaysAllow}\n"))
	stolen := c.CA.Client(t, "root", "system:masters")
	file := harness.WriteFile(t, filepath.Join(t.TempDir(), "stolen.crt"), stolen.Cert)
	made(exec.Command(harness.Bin(t, "kermoadm"), "certs", "revoke", file, "--kubeconfig", c.AdminKubeconfig).Output())(t)

	c.Kill()
	s.node.Kubelet.Restart(t)
	harness.Eventually(t, "the port is open", func() error {
		conn, err := net.Dial("tcp", s.node.IP+":10250")
		if err == nil {
			conn.Close()
		}
		return err
	})
	code, _ := s.ask(c.ConfigWith(stolen), http.MethodGet, "/pods")
	equal(t, "the answer while the list is unknown", code, http.StatusServiceUnavailable)

	c.Start(t)
	harness.Eventually(t, "another administrator gets in", func() error {
		if code, _ := s.ask(c.Config(), http.MethodGet, "/pods"); code != http.StatusOK {
			return fmt.Errorf("status %d", code)
		}
		return nil
	})
	code, _ = s.ask(c.ConfigWith(stolen), http.MethodGet, "/pods")
	equal(t, "the answer once it is known", code, http.StatusUnauthorized)
}
