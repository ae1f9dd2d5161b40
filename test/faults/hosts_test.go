//go:build faults

package faults

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

var (
	controlPlanes = []string{"cp1", "cp2", "cp3"}
	workers       = []string{"w1", "w2", "w3"}
	hosts         = slices.Concat(controlPlanes, workers)
	addresses     = map[string]string{
		"cp1": "10.199.0.11", "cp2": "10.199.0.12", "cp3": "10.199.0.13", "w1": "10.199.0.101", "w2": "10.199.0.102", "w3": "10.199.0.103",
	}
)

const diskSize = "size=2g"

// The timings are short, so that a fault of half a minute reaches eviction.
const clusterConfig = `apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
apiServer:
  extraArgs:
  - {name: default-not-ready-toleration-seconds, value: "5"}
  - {name: default-unreachable-toleration-seconds, value: "5"}
controllerManager:
  extraArgs:
  - {name: node-monitor-grace-period, value: 30s}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
evictionPressureTransitionPeriod: 5s
crashLoopBackOff: {maxContainerRestartPeriod: 5s}
`

// site is three control-plane hosts and three workers. Each has a file system of its own, which can fill up.
type site struct {
	*localcluster.Cluster
	client *kubernetes.Clientset
	truth  *ledger
	// servers are reached from their own hosts, so that one that is cut off from the rest is still asked.
	servers []server
	// lines are the test's own connections on each host.
	lines    map[string]*record[net.Conn]
	upgraded map[string]bool // the components that run the next release
	injected map[string]int  // by kind of fault
}

func newSite(t *testing.T) *site {
	s := &site{Cluster: localcluster.Up(t, localcluster.Options{
		Workers: len(workers), ControlPlanes: 3, Config: clusterConfig,
		Prepare: func(c *localcluster.Cluster) {
			for _, host := range hosts {
				disk := c.OnDisk(host, "/")
				harness.Must(t, os.MkdirAll(disk, 0o700))
				harness.Must(t, unix.Mount("tmpfs", disk, "tmpfs", 0, diskSize+",mode=755"))
				t.Cleanup(func() { harness.Must(t, unix.Unmount(disk, unix.MNT_DETACH)) })
			}
		},
	})}
	s.client, s.lines = harness.Clientset(t, s.Config(t)), map[string]*record[net.Conn]{}
	s.upgraded, s.injected = map[string]bool{}, map[string]int{}
	for _, host := range hosts {
		s.lines[host] = new(record[net.Conn])
	}
	etcd := clientv3.Config{TLS: s.etcdTLS(t), DialOptions: []grpc.DialOption{grpc.WithContextDialer(s.dialAtHome)}}
	for _, host := range controlPlanes {
		config := rest.CopyConfig(s.Config(t))
		config.Host = "https://" + addresses[host] + ":6443"
		config.Dial = func(ctx context.Context, _, address string) (net.Conn, error) { return s.dialAtHome(ctx, address) }
		s.servers = append(s.servers, serverAt(t, config))
		etcd.Endpoints = append(etcd.Endpoints, "https://"+addresses[host]+":2379")
	}
	s.truth = openLedger(t, etcd)
	s.deploy(t)
	s.settle(t)
	return s
}

// dialAtHome connects to a host's address from that host.
func (s *site) dialAtHome(ctx context.Context, address string) (net.Conn, error) {
	for host, own := range addresses {
		if strings.HasPrefix(address, own+":") {
			conn, err := s.Dial(ctx, host, address)
			if err == nil {
				s.lines[host].add(conn)
			}
			return conn, err
		}
	}
	return nil, fmt.Errorf("%s is on no host", address)
}

// cutPower also closes the test's connections on the host. They would stay silent for ever, in a network that is gone.
func (s *site) cutPower(t *testing.T, host string) {
	s.Local(t, "stop", host)
	for _, conn := range s.lines[host].all() {
		_ = conn.Close() // most are closed already
	}
}

func (s *site) etcdTLS(t *testing.T) *tls.Config {
	pki := s.OnDisk("cp1", "/etc/kubernetes/pki")
	pair, err := tls.LoadX509KeyPair(pki+"/apiserver-etcd-client.crt", pki+"/apiserver-etcd-client.key")
	harness.Must(t, err)
	authority, err := os.ReadFile(pki + "/etcd/ca.crt")
	harness.Must(t, err)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority)
	return &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{pair}}
}

// A process is one of the cluster's. The suite has a PID namespace of its own, so it sees no others.
type process struct {
	pid  int
	args []string
}

func processes() (found []process) {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline") // the pattern is sound
	for _, path := range paths {
		if command, _ := os.ReadFile(path); len(command) > 0 { // else it has ended
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			found = append(found, process{pid, strings.Split(strings.TrimSuffix(string(command), "\x00"), "\x00")})
		}
	}
	return found
}

// read returns a file of the process, or "" if that has ended.
func (p process) read(name string) string {
	data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", p.pid, name))
	return string(data)
}

func (p process) is(program string) bool {
	if program == "agent" {
		return p.is("kermoadm") && slices.Contains(p.args, "agent")
	}
	return strings.TrimPrefix(strings.TrimPrefix(filepath.Base(p.args[0]), "kermo-"), "kube-") == program
}

func (p process) on(host string) bool {
	groups := p.read("cgroup")
	return strings.Contains(groups, "/"+host+"/") || strings.Contains(groups, "/"+host+"\n")
}

// running returns the processes of one program on one host.
func running(host, program string) []process {
	return slices.DeleteFunc(processes(), func(p process) bool { return !p.is(program) || !p.on(host) })
}
