package api

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
)

// startCapped returns a cluster whose apiserver the kernel kills if it takes 256 MiB.
func startCapped(t *testing.T, flags ...string) *harness.Cluster {
	return startWithin(t, 256, flags...)
}

func startWithin(t *testing.T, mib int, flags ...string) *harness.Cluster {
	cluster := harness.Start(t, flags...)
	if os.Getenv("GORACE") != "" {
		t.Log("setting no cap: the race detector takes several times the memory")
		return cluster
	}
	_, dirs := harness.Cgroup(t, fmt.Sprint("capped", cluster.PID()))
	for _, dir := range dirs {
		for _, limit := range []string{"memory.max", "memory.limit_in_bytes"} {
			if _, err := os.Stat(filepath.Join(dir, limit)); err == nil {
				harness.Must(t, os.WriteFile(filepath.Join(dir, limit), fmt.Append(nil, mib<<20), 0))
				harness.Must(t, os.WriteFile(filepath.Join(dir, "cgroup.procs"), fmt.Append(nil, cluster.PID()), 0))
				return cluster
			}
		}
	}
	t.Fatal("the kernel has no memory cgroup")
	return nil
}

func TestClientsThatStallExhaustNothing(t *testing.T) {
	t.Parallel()
	cluster := startCapped(t, "--request-timeout=5s")
	maps := cluster.Client(t).CoreV1().ConfigMaps("default")
	for i := range 30 {
		_, err := setKey(t.Context(), maps, put(t, maps, fmt.Sprint("large-", i)).Name, "k", strings.Repeat("x", 500<<10))
		harness.Must(t, err)
	}
	cluster.Kubectl(t, "create", "role", "maps", "--verb=*", "--resource=configmaps")
	cluster.Kubectl(t, "create", "rolebinding", "maps", "--role=maps", "--user=slow")
	tenant, err := rest.TLSConfigFor(cluster.ConfigFor(t, "slow"))
	harness.Must(t, err)
	address, stranger := strings.TrimPrefix(cluster.URL, "https://"), &tls.Config{RootCAs: tenant.RootCAs}
	const target = " /api/v1/namespaces/default/configmaps HTTP/1.1\r\nHost: api\r\n"
	halfBody := "POST" + target + "Content-Length: 3000000\r\n\r\n{"
	var begun []net.Conn // requests whose head is complete
	for range 100 {
		silent, err := net.Dial("tcp", address)
		harness.Must(t, err)
		defer silent.Close()
		for _, stall := range []struct {
			as   *tls.Config
			sent string
		}{{stranger, "GET" + target}, {stranger, halfBody}, {tenant, halfBody}, {tenant, "GET" + target + "\r\n"}} {
			conn, err := tls.Dial("tcp", address, stall.as)
			harness.Must(t, err)
			defer conn.Close()
			_, err = io.WriteString(conn, stall.sent)
			if harness.Must(t, err); stall.sent == halfBody {
				begun = append(begun, conn)
			}
		}
	}
	_, err = maps.Get(t.Context(), put(t, maps, "meanwhile").Name, metav1.GetOptions{})
	harness.Must(t, err)
	// Nothing wants the body of these, and no request timeout applies to them.
	for _, path := range []string{defaultMaps + "?watch=1", defaultMaps + "?timeout=soon", defaultPods + "/a/proxy/"} {
		conn, err := tls.Dial("tcp", address, stranger)
		harness.Must(t, err)
		defer conn.Close()
		_, err = io.WriteString(conn, "GET "+path+" HTTP/1.1\r\nHost: api\r\nContent-Length: 9\r\n\r\n{")
		harness.Must(t, err)
		begun = append(begun, conn)
	}
	deadline := time.Now().Add(time.Minute)
	for _, conn := range begun {
		harness.Must(t, conn.SetReadDeadline(deadline))
		if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal("the server has not hung up on a body that stalls")
		}
	}
	harness.Eventually(t, "the tenant's seats are free again", func() error {
		for line := range strings.Lines(string(send(t, cluster.APIServer, http.MethodGet, "/metrics", "").body)) {
			if strings.HasPrefix(line, `apiserver_flowcontrol_current_executing_seats{flow_schema="global-default"`) && strings.HasSuffix(line, " 0\n") {
				return nil
			}
		}
		return io.ErrNoProgress
	})
}
