//go:build peer

package harness

import (
	"net"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestMain(m *testing.M) { Main(m) }

func TestOnlyTheLoopbackLinkIsUp(t *testing.T) {
	links, err := net.Interfaces()
	Must(t, err)
	for _, link := range links {
		if up := link.Flags&net.FlagUp != 0; up != (link.Name == "lo") {
			t.Errorf("link %s: up is %v", link.Name, up)
		}
	}
}

func TestUpstreamAcceptsTheFlagsAndThePKI(t *testing.T) {
	c := New(t)
	c.StartEtcd(t, NoFsync)
	c.StartAPIServer(t, Upstream)
	c.StartScheduler(t, Upstream)
	c.StartControllerManager(t, Upstream)
	client := c.Client(t)
	Eventually(t, "the controllers make the default service account", func() error {
		_, err := client.CoreV1().ServiceAccounts("default").Get(t.Context(), "default", metav1.GetOptions{})
		return err
	})
	if out := c.Kubectl(t, "auth", "whoami"); !strings.Contains(out, "system:masters") {
		t.Errorf("kubectl auth whoami printed:\n%s", out)
	}
}
