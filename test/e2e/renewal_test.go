//go:build slow

package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

func withLifetime(t *testing.T, lifetime time.Duration) cluster {
	return cluster{localcluster.Up(t, localcluster.Options{Workers: 1, Config: fmt.Sprintf(`
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
certificateValidityPeriod: %[1]v
controllerManager:
  extraArgs:
    - {name: cluster-signing-duration, value: %[1]v}
`, lifetime)})}
}

// currentAdmin reads cp1's admin.conf for each request, as each run of kubectl there does.
type currentAdmin struct {
	path string
	node *http.Transport
}

func (a currentAdmin) RoundTrip(request *http.Request) (*http.Response, error) {
	config, err := clientcmd.BuildConfigFromFlags("", a.path)
	if err != nil {
		return nil, err
	}
	transport := a.node.Clone()
	if transport.TLSClientConfig, err = rest.TLSConfigFor(config); err != nil {
		return nil, err
	}
	return transport.RoundTrip(request)
}

// servedUntil returns the end of the certificate at a port, which the given CA must vouch for now.
func (c cluster) servedUntil(t *testing.T, address, authority string) (end time.Time) {
	pem, err := os.ReadFile(c.OnDisk("cp1", "/etc/kubernetes/pki/"+authority))
	harness.Must(t, err)
	transport := c.Transport(t, "cp1")
	transport.TLSClientConfig = &tls.Config{RootCAs: x509.NewCertPool(), VerifyConnection: func(state tls.ConnectionState) error {
		end = state.PeerCertificates[0].NotAfter
		return nil
	}}
	transport.TLSClientConfig.RootCAs.AppendCertsFromPEM(pem)
	if _, err := localcluster.Get(transport, "https://"+address); end.IsZero() {
		t.Errorf("%s serves no good certificate: %v", address, err)
	}
	return end
}

func (c cluster) onControlPlane(t *testing.T, args ...string) string {
	t.Helper()
	return c.Exec(t, "cp1", append([]string{"kubectl"}, args...)...)
}

func (c cluster) deploysAgain(t *testing.T, name string) {
	t.Helper()
	c.onControlPlane(t, "create", "deployment", name, "--image", localcluster.DemoImage)
	c.onControlPlane(t, "rollout", "status", "deployment/"+name, "--timeout=90s")
	mustContain(t, c.onControlPlane(t, "logs", "deployment/"+name), "is listening")
}

func TestAClusterOutlivesItsCertificates(t *testing.T) {
	const lifetime = 90 * time.Second
	born := time.Now()
	c := withLifetime(t, lifetime)
	c.deploysAgain(t, "first")
	pod := strings.TrimPrefix(c.onControlPlane(t, "get", "pods", "-o=name"), "pod/")
	containers := func() string {
		return c.onControlPlane(t, "get", "pods", "-n", "kube-system", "-o=jsonpath={..containerID}")
	}
	before := containers()

	admin, server := currentAdmin{c.OnDisk("cp1", "/etc/kubernetes/admin.conf"), c.Transport(t, "cp1")}, "https://"+nodeAddresses["cp1"]+":6443"
	loads := []*traffic{
		startTraffic(t, "writes", 500*time.Millisecond, writer(admin, server, "", "written")),
		startTraffic(t, "logs, which pass through the kubelet", time.Second, getter(admin, server+"/api/v1/namespaces/default/pods/"+pod+"/log")),
	}
	time.Sleep(time.Until(born.Add(3*lifetime + 10*time.Second))) // here, time is the condition
	c.deploysAgain(t, "last")
	for _, load := range loads {
		load.mustNeverFail(t)
	}

	for address, authority := range map[string]string{
		nodeAddresses["cp1"] + ":6443": "ca.crt", nodeAddresses["cp1"] + ":10250": "ca.crt", nodeAddresses["w1"] + ":10250": "ca.crt",
		nodeAddresses["cp1"] + ":2379": "etcd/ca.crt", nodeAddresses["cp1"] + ":2380": "etcd/ca.crt",
	} {
		if end := c.servedUntil(t, address, authority); time.Until(end) > lifetime {
			t.Errorf("the certificate at %s lasts until %v, so it proves nothing", address, end)
		}
	}
	if table := c.Exec(t, "cp1", "kermoadm", "certs", "check-expiration"); strings.Contains(table, "<expired>") {
		t.Error(table)
	}
	c.Exec(t, "cp1", "kermo-etcd-ops", "status")
	if after := containers(); after != before {
		t.Errorf("the system's containers went from\n%s\nto\n%s", before, after)
	}
	// Nor did a daemon have to report that it was turned away.
	for _, pattern := range []string{"kermo-*.log", "pods/kube-system_*/*/*.log"} {
		logs, _ := filepath.Glob(c.Log("*", pattern))
		if len(logs) == 0 {
			t.Errorf("no log matches %s", pattern)
		}
		for _, path := range logs {
			log, err := os.ReadFile(path)
			harness.Must(t, err)
			if refused := regexp.MustCompile(`.*(Unauthorized|provide credentials|certificate has expired).*`).Find(log); refused != nil {
				t.Errorf("%s: %s", path, refused)
			}
		}
	}
}

func TestAClusterThatWasOffPastExpiryRecovers(t *testing.T) {
	const lifetime = time.Minute
	c := withLifetime(t, lifetime)
	c.onControlPlane(t, "create", "configmap", "kept")
	c.Local(t, "stop", "w1")
	c.Local(t, "stop", "cp1")
	time.Sleep(lifetime + time.Second) // here, time is the condition
	c.Local(t, "start", "cp1")
	c.Local(t, "start", "w1")
	restarted := time.Now()
	harness.Eventually(t, "the control plane is back", func() error {
		_, err := c.TryExec(t, "cp1", "kubectl", "get", "configmap", "kept", "--request-timeout=5s")
		return err
	})
	_, err := localcluster.Run(c.KubectlCommand(t, "get", "nodes"))
	mustFail(t, err, "You must be logged in")
	harness.Eventually(t, "the worker says what it needs", func() error {
		if log, err := os.ReadFile(c.Log("w1", "kermo-kubelet.log")); !strings.Contains(string(log), "join the node again") {
			return fmt.Errorf("its log does not (error %v)", err) //nolint:errorlint // err is mostly nil
		}
		return nil
	})
	renewed, err := time.Parse(time.RFC3339, c.onControlPlane(t, "get", "lease", "-n", "kube-node-lease", "w1", "-o=jsonpath={.spec.renewTime}"))
	if err != nil || renewed.After(restarted) {
		t.Errorf("the worker was let in with an expired certificate at %v (error %v)", renewed, err)
	}

	c.Exec(t, "w1", strings.Fields(c.Exec(t, "cp1", "kermoadm", "token", "create", "--print-join-command"))...)
	c.deploysAgain(t, "afterwards")
	c.Local(t, "up")
	c.Kubectl(t, "get", "nodes")
}
