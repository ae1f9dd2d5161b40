//go:build slow

package kubelet

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/staging/kube"
	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

func TestLeaseAndPodWatchLeaveASilentAPIServer(t *testing.T) {
	beyondUpstream(t, "knows only the apiserver of its kubeconfig")
	t.Parallel()
	c := harness.Start(t, "--bind-address=127.0.0.1")
	// The servers of a cluster share one port.
	port := c.URL[strings.LastIndex(c.URL, ":")+1:]
	address := "192.0.2.2:" + port
	c.NewAPIServer(t, harness.Default, "--bind-address=192.0.2.2", "--secure-port="+port).Launch(t)
	s := newScene(t, c, nodes.New(t, c, harness.Kermo, ""))
	s.node.Kubelet.Env = []string{kube.ServersFileVariable + "=" + s.node.Path("apiservers")}
	s.node.PowerOn(t)
	harness.Eventually(t, "the kubelet knows the second server", func() error {
		if known, err := os.ReadFile(s.node.Path("apiservers")); !strings.Contains(string(known), address) {
			return errors.Join(fmt.Errorf("the file has %q", known), err)
		}
		return nil
	})
	config := c.Config()
	config.Host, config.ServerName = "https://"+address, "localhost"
	s.client = harness.Clientset(t, config)
	s.run("before", `{}`)
	check := s.undisturbed(ready, "before")

	c.Signal(syscall.SIGSTOP) // its kernel keeps the connections open, and accepts new ones
	defer c.Signal(syscall.SIGCONT)
	silenced := time.Now()
	s.create("during", `{}`)
	// Half the lease's 40 seconds: the node must be nowhere near counting as lost.
	const limit = 20 * time.Second
	harness.Within(t, limit, "the kubelet takes up a new pod", func() error {
		if s.get("during").Status.StartTime == nil {
			return errors.New("it has no start time")
		}
		return nil
	})
	t.Logf("a new pod was taken up %v after the server went silent", time.Since(silenced))
	harness.Within(t, limit-time.Since(silenced), "the lease is renewed", func() error {
		lease, err := s.client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(t.Context(), s.node.Name, metav1.GetOptions{})
		if err == nil && !lease.Spec.RenewTime.After(silenced) {
			err = fmt.Errorf("it last was at %v", lease.Spec.RenewTime)
		}
		return err
	})
	t.Logf("the lease was renewed %v after the server went silent", time.Since(silenced))
	s.await("during", "is ready", ready)
	check()
}
