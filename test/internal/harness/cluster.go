package harness

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"testing"
	"time"
)

// The address ranges of every cluster.
const (
	ServiceCIDR = "10.96.0.0/12"
	PodCIDR     = "10.244.0.0/16"
)

// A Cluster is a PKI and the daemons started on it. Clusters can run side by side.
//
// It embeds its first apiserver, so c.Client(t), c.Kubectl(t, ...) and c.Restart(t) go to that one.
type Cluster struct {
	*APIServer
	Etcd *Daemon

	Dir                      string // stands for /etc/kubernetes
	CA, FrontProxyCA, EtcdCA *CA

	apiservers int
}

// A Daemon is a process that serves HTTPS.
type Daemon struct {
	*Process
	URL string
}

// Start returns a cluster with etcd, which does not fsync, and one Default apiserver with the extra flags.
func Start(t testing.TB, apiserverFlags ...string) *Cluster {
	t.Helper()
	c := New(t)
	c.StartEtcd(t, NoFsync)
	c.StartAPIServer(t, Default, apiserverFlags...)
	return c
}

// New returns a cluster in which nothing runs yet.
func New(t testing.TB) *Cluster {
	t.Helper()
	if !confined() {
		t.Fatal("call harness.Main from TestMain before starting a cluster")
	}
	c := &Cluster{Dir: t.TempDir()}
	c.writePKI(t)
	return c
}

// PKI returns the path of a file of kubeadm's pki folder, such as "ca.crt" or "etcd/ca.key".
func (c *Cluster) PKI(name string) string { return filepath.Join(c.Dir, "pki", name) }

// NoFsync is the etcd flag for tests that do not cut its power.
const NoFsync = "--unsafe-no-fsync"

// StartEtcd starts the cluster's one etcd member.
func (c *Cluster) StartEtcd(t testing.TB, flags ...string) *Daemon {
	t.Helper()
	url, peerURL := localURL(Port()), fmt.Sprintf("http://127.0.0.1:%d", Port())
	p := NewProcess(t, Bin(t, "etcd"),
		"--name=etcd", "--data-dir="+filepath.Join(c.Dir, "etcd"), "--log-level=error",
		"--listen-client-urls="+url, "--advertise-client-urls="+url,
		"--listen-peer-urls="+peerURL, "--initial-advertise-peer-urls="+peerURL, "--initial-cluster=etcd="+peerURL,
		"--cert-file="+c.PKI("etcd/server.crt"), "--key-file="+c.PKI("etcd/server.key"),
		"--client-cert-auth=true", "--trusted-ca-file="+c.PKI("etcd/ca.crt"),
		"--snapshot-count=10000", "--watch-progress-notify-interval=5s",
		"--heartbeat-interval=20", "--election-timeout=100", // a lone member need not wait a second to elect itself
	)
	p.SetFlags(flags...)
	p.Ready = answersOK(url+"/health", c.EtcdTLS(t))
	p.Start(t)
	c.Etcd = &Daemon{Process: p, URL: url}
	return c.Etcd
}

// EtcdTLS is what a client of c.Etcd.URL needs.
func (c *Cluster) EtcdTLS(t testing.TB) *tls.Config {
	t.Helper()
	return &tls.Config{RootCAs: c.EtcdCA.Pool(), Certificates: []tls.Certificate{c.EtcdCA.Client(t, "test").TLS(t)}}
}

// StartAPIServer starts one more apiserver on the cluster's etcd, and waits for /readyz.
// For the extra flags, here and below, see [Process.SetFlags].
func (c *Cluster) StartAPIServer(t testing.TB, impl Impl, flags ...string) *APIServer {
	t.Helper()
	s := c.NewAPIServer(t, impl, flags...)
	s.Start(t)
	return s
}

// NewAPIServer prepares an apiserver without starting it.
func (c *Cluster) NewAPIServer(t testing.TB, impl Impl, flags ...string) *APIServer {
	t.Helper()
	c.apiservers++
	port := Port()
	p := NewProcess(t, impl.Binary(t, "apiserver"),
		fmt.Sprintf("--advertise-address=192.0.2.%d", c.apiservers), fmt.Sprintf("--secure-port=%d", port),
		"--allow-privileged=true", "--authorization-mode=Node,RBAC", "--client-ca-file="+c.PKI("ca.crt"),
		"--enable-admission-plugins=NodeRestriction", "--enable-bootstrap-token-auth=true",
		"--etcd-servers="+c.Etcd.URL, "--etcd-cafile="+c.PKI("etcd/ca.crt"),
		"--etcd-certfile="+c.PKI("apiserver-etcd-client.crt"), "--etcd-keyfile="+c.PKI("apiserver-etcd-client.key"),
		"--kubelet-client-certificate="+c.PKI("apiserver-kubelet-client.crt"),
		"--kubelet-client-key="+c.PKI("apiserver-kubelet-client.key"),
		"--kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname",
		"--proxy-client-cert-file="+c.PKI("front-proxy-client.crt"), "--proxy-client-key-file="+c.PKI("front-proxy-client.key"),
		"--requestheader-allowed-names=front-proxy-client", "--requestheader-client-ca-file="+c.PKI("front-proxy-ca.crt"),
		"--requestheader-extra-headers-prefix=X-Remote-Extra-", "--requestheader-group-headers=X-Remote-Group",
		"--requestheader-username-headers=X-Remote-User",
		"--service-account-issuer=https://kubernetes.default.svc.cluster.local",
		"--service-account-key-file="+c.PKI("sa.pub"), "--service-account-signing-key-file="+c.PKI("sa.key"),
		"--service-cluster-ip-range="+ServiceCIDR,
		"--tls-cert-file="+c.PKI("apiserver.crt"), "--tls-private-key-file="+c.PKI("apiserver.key"),
	)
	p.SetFlags(flags...)
	s := &APIServer{Daemon: Daemon{Process: p, URL: localURL(port)}, Impl: impl.Resolve("apiserver"), cluster: c}
	s.admin = c.CA.Client(t, "kubernetes-super-admin", "system:masters")
	s.AdminKubeconfig = Kubeconfig(t, s.Config())
	p.Ready = answersOK(s.URL+"/readyz", &tls.Config{RootCAs: c.CA.Pool(), Certificates: []tls.Certificate{s.admin.TLS(t)}})
	if c.APIServer == nil {
		c.APIServer = s
	}
	return s
}

// StartScheduler starts a scheduler that talks to this apiserver, and waits for its /healthz.
func (s *APIServer) StartScheduler(t testing.TB, impl Impl, flags ...string) *Daemon {
	t.Helper()
	d := s.NewScheduler(t, impl, flags...)
	d.Start(t)
	return d
}

// NewScheduler prepares a scheduler without starting it.
func (s *APIServer) NewScheduler(t testing.TB, impl Impl, flags ...string) *Daemon {
	t.Helper()
	d := s.newComponent(t, impl, "scheduler")
	d.SetFlags(flags...)
	return d
}

// StartControllerManager starts a controller-manager that talks to this apiserver, and waits for its /healthz.
func (s *APIServer) StartControllerManager(t testing.TB, impl Impl, flags ...string) *Daemon {
	t.Helper()
	d := s.NewControllerManager(t, impl, flags...)
	d.Start(t)
	return d
}

// NewControllerManager prepares a controller-manager without starting it.
func (s *APIServer) NewControllerManager(t testing.TB, impl Impl, flags ...string) *Daemon {
	t.Helper()
	c, d := s.cluster, s.newComponent(t, impl, "controller-manager")
	d.SetFlags(
		"--allocate-node-cidrs=true", "--cluster-cidr="+PodCIDR, "--service-cluster-ip-range="+ServiceCIDR,
		"--cluster-name=kubernetes", "--controllers=*,bootstrapsigner,tokencleaner",
		"--client-ca-file="+c.PKI("ca.crt"), "--requestheader-client-ca-file="+c.PKI("front-proxy-ca.crt"),
		"--cluster-signing-cert-file="+c.PKI("ca.crt"), "--cluster-signing-key-file="+c.PKI("ca.key"),
		"--root-ca-file="+c.PKI("ca.crt"), "--service-account-private-key-file="+c.PKI("sa.key"),
		"--use-service-account-credentials=true",
	)
	if impl.Resolve("controller-manager") == Upstream {
		d.SetFlags("--flex-volume-plugin-dir=" + t.TempDir()) // or it makes a folder under /usr
	}
	d.SetFlags(flags...)
	return d
}

// StartCloudControllerManager starts Kermo's as the administrator, since no default role is bound to it.
func (s *APIServer) StartCloudControllerManager(t testing.TB, flags ...string) *Daemon {
	t.Helper()
	d, admin := s.newComponent(t, Kermo, "cloud-controller-manager"), s.cluster.AdminKubeconfig
	d.SetFlags("--kubeconfig="+admin, "--authentication-kubeconfig="+admin, "--authorization-kubeconfig="+admin)
	d.SetFlags("--cloud-config=" + WriteFile(t, filepath.Join(t.TempDir(), "cloud.yaml"), "addressPool: [10.0.1.200/31]\n"))
	d.SetFlags(flags...)
	d.Start(t)
	return d
}

func (s *APIServer) newComponent(t testing.TB, impl Impl, daemon string) *Daemon {
	t.Helper()
	kubeconfig, port := Kubeconfig(t, s.ConfigFor(t, "system:kube-"+daemon)), Port()
	p := NewProcess(t, impl.Binary(t, daemon),
		"--kubeconfig="+kubeconfig, "--authentication-kubeconfig="+kubeconfig, "--authorization-kubeconfig="+kubeconfig,
		"--bind-address=127.0.0.1", fmt.Sprintf("--secure-port=%d", port), "--leader-elect=true",
	)
	// Under kubeadm these two serve with a self-signed certificate.
	p.Ready = answersOK(localURL(port)+"/healthz", &tls.Config{InsecureSkipVerify: true})
	return &Daemon{Process: p, URL: localURL(port)}
}

func localURL(port int) string { return fmt.Sprintf("https://127.0.0.1:%d", port) }

func answersOK(url string, config *tls.Config) func() error {
	client := &http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{TLSClientConfig: config, IdleConnTimeout: time.Second}}
	return func() error {
		response, err := client.Get(url)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		if response.StatusCode != http.StatusOK {
			return fmt.Errorf("%s: %s: %s", url, response.Status, body)
		}
		return err
	}
}
