package certs

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"os"
	"sync"

	"go.uber.org/zap"
	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"kermo.dev/kubelet/internal/config"
	"kermo.dev/kubelet/internal/layout"
	"kermo.dev/staging/kube"
)

// Client is the kubelet's identity toward the API. Conn exists from the start, so that nothing has
// to wait for a bootstrap; its calls fail until Ready is closed.
type Client struct {
	Conn  *kube.Conn
	Ready chan struct{}

	rotator *rotator // nil if the kubeconfig is used as it is
	rotate  bool
}

// NewClient reads the kubeconfigs. It sends nothing.
func NewClient(log *zap.Logger, c *config.Config) (*Client, error) {
	client := &Client{Ready: make(chan struct{}), rotate: c.RotateCertificates}
	markReady := sync.OnceFunc(func() { close(client.Ready) })
	own, ownErr := kube.LoadConfig(c.Kubeconfig, "")
	if ownErr == nil {
		ownErr = rest.LoadTLSFiles(rest.CopyConfig(own))
	}
	var bootstrap *rest.Config
	if c.BootstrapKubeconfig != "" {
		// kubeadm removes the file once the node has joined, and leaves the flag.
		var err error
		if bootstrap, err = kube.LoadConfig(c.BootstrapKubeconfig, ""); err != nil && ownErr != nil {
			return nil, fmt.Errorf("neither --kubeconfig nor --bootstrap-kubeconfig is usable: %w", errors.Join(ownErr, err))
		}
	} else if ownErr != nil {
		return nil, ownErr
	}
	connect := func(config *rest.Config) (err error) {
		config.QPS, config.Burst = float32(*c.KubeAPIQPS), int(c.KubeAPIBurst)
		client.Conn, err = kube.NewConn(config)
		return err
	}
	if ownErr == nil && (own.CertFile == "" && own.CertData == nil || bootstrap == nil && !c.RotateCertificates) {
		markReady()
		return client, connect(own)
	}

	r := &rotator{
		log: log, dir: c.CertDir, role: "client", node: c.NodeName,
		signer: certificatesv1.KubeAPIServerClientKubeletSignerName, usage: certificatesv1.UsageClientAuth,
		hosts: func() []string { return nil },
	}
	client.rotator = r
	r.load()
	server := bootstrap
	if ownErr == nil {
		server = own
		if err := r.adopt(own); err != nil {
			return nil, fmt.Errorf("the client certificate of %s: %w", c.Kubeconfig, err)
		}
	}
	if err := connect(withCertificateOf(r, server)); err != nil {
		return nil, err
	}
	fallback := client.Conn
	if bootstrap != nil {
		var err error
		if fallback, err = kube.NewConn(bootstrap); err != nil {
			return nil, err
		}
	} else if r.usable() == nil {
		return nil, fmt.Errorf("the client certificate of %s has expired: give --bootstrap-kubeconfig a new token, or join the node again", c.Kubeconfig)
	}
	r.conn = func() *kube.Conn {
		if r.usable() == nil {
			return fallback
		}
		return client.Conn
	}
	r.renewed = func() error {
		client.Conn.Reconnect()
		defer markReady()
		if ownErr == nil {
			return nil
		}
		return writeKubeconfig(c.Kubeconfig, server, r.file("current"))
	}
	if r.usable() != nil {
		return client, r.renewed()
	}
	return client, nil
}

// Run gets the first certificate and, with rotateCertificates, renews it until ctx ends.
func (c *Client) Run(ctx context.Context) {
	if c.rotator != nil {
		c.rotator.run(ctx, !c.rotate)
	}
}

// adopt takes a kubeconfig's certificate if it is newer than the one in the folder.
func (r *rotator) adopt(config *rest.Config) error {
	config = rest.CopyConfig(config)
	if err := rest.LoadTLSFiles(config); err != nil {
		return err
	}
	cert, err := tls.X509KeyPair(config.CertData, config.KeyData)
	if err != nil {
		return err
	}
	if have := r.usable(); have != nil && !cert.Leaf.NotBefore.After(have.Leaf.NotBefore) {
		return nil
	}
	return r.save(config.CertData, config.KeyData)
}

// withCertificateOf returns a configuration for the same server that presents the rotator's certificate.
func withCertificateOf(r *rotator, server *rest.Config) *rest.Config {
	config := rest.AnonymousClientConfig(server)
	config.Wrap(func(inner http.RoundTripper) http.RoundTripper {
		if transport, ok := inner.(*http.Transport); ok {
			if transport.TLSClientConfig == nil {
				transport.TLSClientConfig = &tls.Config{}
			}
			transport.TLSClientConfig.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
				if cert := r.usable(); cert != nil {
					return cert, nil
				}
				return nil, errors.New("the kubelet has no valid client certificate yet")
			}
		}
		return inner
	})
	return config
}

func writeKubeconfig(path string, server *rest.Config, pair string) error {
	data, err := clientcmd.Write(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{"default-cluster": {
			Server: server.Host, TLSServerName: server.ServerName, InsecureSkipTLSVerify: server.Insecure,
			CertificateAuthority: server.CAFile, CertificateAuthorityData: server.CAData,
		}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"default-auth": {ClientCertificate: pair, ClientKey: pair}},
		Contexts:       map[string]*clientcmdapi.Context{"default-context": {Cluster: "default-cluster", AuthInfo: "default-auth"}},
		CurrentContext: "default-context",
	})
	if err != nil {
		return err
	}
	if old, err := os.ReadFile(path); err == nil && string(old) == string(data) {
		return nil
	}
	return layout.WriteFile(path, data, 0o600)
}
