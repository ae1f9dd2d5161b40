package kubelet

import (
	"fmt"
	"net/http"
	"os/exec"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
)

func TestNoPathOfTheServerIsOpenToTenantsOrOtherNodes(t *testing.T) {
	s := onCommonNode(t)
	s.awaitNode("is ready", nodeIs(corev1.NodeReady))
	s.kubectl("create", "rolebinding", "viewer", "--clusterrole=system:aggregate-to-view", "--user=viewer")
	s.kubectl("create", "rolebinding", "editor", "--clusterrole=system:aggregate-to-edit", "--user=editor")
	callers := map[string]*rest.Config{
		"nobody": s.cluster.Anonymous(), "a user without a role": s.cluster.ConfigFor(t, "no-role"),
		"a viewer": s.cluster.ConfigFor(t, "viewer"), "an editor": s.cluster.ConfigFor(t, "editor"),
		"another node": s.cluster.ConfigFor(t, "system:node:other", "system:nodes"),
	}
	pod := "/" + s.namespace + "/p"
	for who, config := range callers {
		want := http.StatusForbidden
		if who == "nobody" {
			want = http.StatusUnauthorized
		}
		for _, path := range []string{
			"/", "/pods", "/runningpods/", "/configz", "/healthz", "/livez", "/readyz", "/metrics", "/metrics/resource", "/metrics/cadvisor",
			"/stats/summary", "/logs/", "/debug/pprof/", "/debug/flags/v",
			"/containerLogs" + pod + "/c", "/exec" + pod + "/c", "/attach" + pod + "/c", "/portForward" + pod,
		} {
			for _, method := range []string{http.MethodGet, http.MethodPost} {
				code, _ := s.ask(config, method, path)
				equal(t, "the answer to "+who+" at "+method+" "+path, code, want)
			}
		}
	}
}

func TestServerRefusesARevokedCertificate(t *testing.T) {
	s := onCommonNode(t)
	s.awaitNode("is ready", nodeIs(corev1.NodeReady))
	stolen := s.cluster.CA.Client(t, "root", "system:masters")
	code, _ := s.ask(s.cluster.ConfigWith(stolen), http.MethodGet, "/pods")
	equal(t, "the answer before", code, http.StatusOK)

	file := harness.WriteFile(t, filepath.Join(t.TempDir(), "stolen.crt"), stolen.Cert)
	made(exec.Command(harness.Bin(t, "kermoadm"), "certs", "revoke", file, "--kubeconfig", s.cluster.AdminKubeconfig).Output())(t)
	harness.Eventually(t, "the kubelet refuses it", func() error {
		if code, _ := s.ask(s.cluster.ConfigWith(stolen), http.MethodGet, "/pods"); code != http.StatusUnauthorized {
			return fmt.Errorf("status %d", code)
		}
		return nil
	})
	code, _ = s.ask(s.cluster.Config(), http.MethodGet, "/pods")
	equal(t, "the answer to another administrator", code, http.StatusOK)
}
