//go:build slow

package e2e

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	certutil "k8s.io/client-go/util/cert"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

// The suite's own network plays the site, and has no link out.
func TestASiteWithItsOwnBalancerEtcdAndMirror(t *testing.T) {
	balancer, balanced := serveBalancer(t)
	etcd := serveEtcd(t)
	mirror, authority := serveMirror(t)
	c := cluster{localcluster.Up(t, localcluster.Options{Workers: 1, Uplink: true, Config: fmt.Sprintf(`
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
controlPlaneEndpoint: %s
etcd: {external: {endpoints: [%q]}}
---
apiVersion: kermoadm.kermo.dev/v1alpha1
kind: KermoConfiguration
registries: [{name: images.example.test, mirrors: [%q], ca: %q}]
`, balancer, etcd, mirror, authority)})}

	mustContain(t, c.Exec(t, "w1", "cat", "/etc/kubernetes/kubelet.conf"), "https://"+balancer)
	if manifests := c.Exec(t, "cp1", "ls", "/etc/kubernetes/manifests"); strings.Contains(manifests, "etcd") || balanced.Load() == 0 {
		t.Errorf("the balancer carried %d connections, and the static pods are:\n%s", balanced.Load(), manifests)
	}
	mustContain(t, c.runPod(t, "mirrored", "images.example.test/demo:1", "echo", "it runs"), "it runs")

	_, err := c.TryExec(t, "cp1", "env", "HTTPS_PROXY=http://127.0.0.1:3128", "kermoadm", "init", "--dry-run")
	mustFail(t, err, "[HTTPProxy]", "to NO_PROXY")

	t.Run("the CA is replaced as the manual says", c.authorityIsReplaced)
}

// serveBalancer leads to cp1's apiserver, through the network of the cluster's hub.
func serveBalancer(t *testing.T) (address string, connections *atomic.Int32) {
	address, connections = fmt.Sprint(harness.HostIP, ":", harness.Port()), new(atomic.Int32)
	listener, err := net.Listen("tcp", address)
	harness.Must(t, err)
	t.Cleanup(func() { listener.Close() })
	carry := func(client net.Conn) {
		defer client.Close()
		commands, _ := filepath.Glob("/proc/[0-9]*/cmdline")
		for _, path := range commands {
			if command, _ := os.ReadFile(path); !strings.HasSuffix(string(command), "\x00local\x00hub\x00") {
				continue
			}
			server, err := localcluster.TransportOf(filepath.Dir(path)).DialContext(t.Context(), "tcp", nodeAddresses["cp1"]+":6443")
			if err != nil {
				return
			}
			connections.Add(1)
			go func() {
				defer server.Close()
				_, _ = io.Copy(server, client) // either side may end it
			}()
			_, _ = io.Copy(client, server)
			return
		}
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go carry(client)
		}
	}()
	return address, connections
}

func serveEtcd(t *testing.T) (clients string) {
	clients = fmt.Sprint("http://", harness.HostIP, ":", harness.Port())
	etcd := exec.CommandContext(t.Context(), harness.Bin(t, "etcd"), "--data-dir", t.TempDir(), "--listen-client-urls", clients,
		"--advertise-client-urls", clients, "--listen-peer-urls", fmt.Sprint("http://127.0.0.1:", harness.Port()))
	harness.Must(t, etcd.Start())
	t.Cleanup(func() { _ = etcd.Wait() }) // it reports being killed
	return clients
}

// serveMirror has a certificate that no host trusts.
func serveMirror(t *testing.T) (address, authority string) {
	registry := &url.URL{Scheme: "http", Host: fmt.Sprint("127.0.0.1:", serveRegistry(t, harness.Bin(t, "images/demo.tar")))}
	mirror := httptest.NewUnstartedServer(httputil.NewSingleHostReverseProxy(registry))
	listener, err := net.Listen("tcp", harness.HostIP+":0")
	harness.Must(t, errors.Join(err, mirror.Listener.Close()))
	certificate, key, err := certutil.GenerateSelfSignedCertKey(harness.HostIP, nil, nil)
	harness.Must(t, err)
	pair, err := tls.X509KeyPair(certificate, key)
	harness.Must(t, err)
	mirror.Listener, mirror.TLS = listener, &tls.Config{Certificates: []tls.Certificate{pair}}
	mirror.StartTLS()
	t.Cleanup(mirror.Close)
	return mirror.URL, string(certificate)
}

func (c cluster) authorityIsReplaced(t *testing.T) {
	manual, err := os.ReadFile(filepath.Join(harness.Root(t), "docs/certificates.md"))
	harness.Must(t, err)
	steps := regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(string(manual), -1)
	if len(steps) != 7 {
		t.Fatalf("the manual has %d steps", len(steps))
	}
	run := func(node, script string) {
		c.Exec(t, node, "timeout", "3m", "sh", "-ec", "cd /root\n"+steps[1][1]+script)
	}
	step := func(number int) string { return steps[number-1][1] }
	reboot := func(node string) {
		c.Local(t, "stop", node)
		c.Local(t, "up")
	}
	oldAdmin := c.Exec(t, "cp1", "cat", "/etc/kubernetes/admin.conf")

	run("cp1", step(1))
	for _, name := range []string{"/root/old.crt", "/root/new.crt"} {
		harness.WriteFile(t, c.OnDisk("w1", name), c.Exec(t, "cp1", "cat", name)+"\n")
	}
	run("cp1", step(3))
	reboot("cp1")
	run("cp1", step(4))
	for _, node := range []string{"cp1", "w1"} {
		run(node, step(3))
		reboot(node)
	}
	run("cp1", step(5))
	reboot("cp1")
	join := c.Exec(t, "cp1", "kermoadm", "token", "create", "--print-join-command")
	for _, node := range []string{"cp1", "w1"} {
		run(node, step(6)+join)
	}
	run("cp1", step(7)+"announce")
	reboot("cp1")
	run("w1", step(7))
	reboot("w1")

	c.deploysAgain(t, "afterwards")
	harness.WriteFile(t, c.OnDisk("cp1", "/root/old.conf"), oldAdmin)
	_, err = c.TryExec(t, "cp1", "kubectl", "--kubeconfig=/root/old.conf", "--insecure-skip-tls-verify", "get", "nodes")
	mustFail(t, err, "You must be logged in")
}
