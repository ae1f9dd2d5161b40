//go:build slow

package scheduler

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/staging/kube"
	"kermo.dev/test/internal/harness"
)

func TestTheSchedulerFindsRemembersAndTurnsToAnotherAPIServer(t *testing.T) {
	c := harness.Start(t, withoutControllers, "--bind-address=127.0.0.1")
	list := filepath.Join(t.TempDir(), "apiservers")
	scheduler := c.NewScheduler(t, harness.Kermo)
	scheduler.Env = []string{kube.ServersFileVariable + "=" + list}
	scheduler.Start(t)

	// The servers of a cluster share one port.
	port := c.URL[strings.LastIndex(c.URL, ":")+1:]
	second, address := c.NewAPIServer(t, harness.Default, withoutControllers, "--bind-address=192.0.2.2", "--secure-port="+port), "192.0.2.2:"+port
	second.Launch(t)
	harness.Eventually(t, "the new server is remembered", func() error {
		if known, err := os.ReadFile(list); !strings.Contains(string(known), address) {
			return fmt.Errorf("the file has %q: %w", known, err)
		}
		return nil
	})
	config := c.Config()
	config.Host, config.ServerName = "https://"+address, "localhost"
	w := &world{c, t, harness.Clientset(t, config), metav1.NamespaceDefault}
	w.node("only", "4")
	w.pod("before", "1")
	w.wantOn("before", "only")

	c.Signal(syscall.SIGSTOP) // its kernel keeps the connections open, and accepts new ones
	silenced := time.Now()
	w.pod("during", "1")
	w.wantOn("during", "only")
	t.Logf("a pod was bound %v after the server went silent", time.Since(silenced))
	if strings.Contains(scheduler.Log(), "standing by") {
		t.Error("the silence cost the lease")
	}

	c.Kill()
	scheduler.Stop(t)
	scheduler.Start(t)
	w.pod("after", "1")
	w.wantOn("after", "only")
}
