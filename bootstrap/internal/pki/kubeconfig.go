package pki

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/staging/kube"
)

// Kubeconfig renders a kubeconfig with one context.
func Kubeconfig(clusterName, server string, authority []byte, userName string, user *clientcmdapi.AuthInfo) ([]byte, error) {
	context := userName + "@" + clusterName
	return clientcmd.Write(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{clusterName: {Server: server, CertificateAuthorityData: authority}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{userName: user},
		Contexts:       map[string]*clientcmdapi.Context{context: {Cluster: clusterName, AuthInfo: userName}},
		CurrentContext: context,
	})
}

// KubeconfigPair returns the client certificate of a kubeconfig's current context.
func KubeconfigPair(path string) (tls.Certificate, error) {
	connection, err := kube.LoadConfig(path, "")
	if err == nil {
		err = rest.LoadTLSFiles(connection)
	}
	if err != nil {
		return tls.Certificate{}, err
	}
	return tls.X509KeyPair(connection.CertData, connection.KeyData)
}

func (s Store) newIdentity(template x509.Certificate) (*clientcmdapi.AuthInfo, error) {
	key, encodedKey, err := s.newKey()
	if err != nil {
		return nil, err
	}
	certificate, err := s.sign(ClusterCA, template, key)
	return &clientcmdapi.AuthInfo{ClientCertificateData: certificate, ClientKeyData: encodedKey}, err
}

func (s Store) kubeconfigFor(server, name string, user *clientcmdapi.AuthInfo) ([]byte, error) {
	authority, err := os.ReadFile(s.Path(ClusterCA + ".crt"))
	if err != nil {
		return nil, err
	}
	return Kubeconfig(s.Cluster.ClusterName, server, authority, name, user)
}

// UserKubeconfig issues a kubeconfig for a person or a program.
func (s Store) UserKubeconfig(server, name string, groups []string) ([]byte, error) {
	user, err := s.newIdentity(client(name, groups...))
	if err != nil {
		return nil, err
	}
	return s.kubeconfigFor(server, name, user)
}

// An existing kubeconfig keeps all but its certificate and key.
func (s Store) issueKubeconfig(leaf Leaf, template x509.Certificate) error {
	user, err := s.newIdentity(template)
	if err != nil {
		return err
	}
	path := s.Location(leaf)
	if leaf.pair != "" && !files.Exists(path) || s.namesPair(leaf) {
		if err := files.Write(s.Root.Path(leaf.pair), slices.Concat(user.ClientCertificateData, user.ClientKeyData), 0o600); err != nil || files.Exists(path) {
			return err
		}
		user = &clientcmdapi.AuthInfo{ClientCertificate: leaf.pair, ClientKey: leaf.pair}
	}
	var data []byte
	if files.Exists(path) {
		data, err = withIdentity(path, user)
	} else {
		data, err = s.kubeconfigFor(leaf.server, template.Subject.CommonName, user)
	}
	if err != nil {
		return err
	}
	return files.Write(path, data, 0o600)
}

// namesPair tells our daemons' kubeconfigs from kubeadm's, which hold the certificate themselves.
func (s Store) namesPair(leaf Leaf) bool {
	_, user, err := currentUser(s.Location(leaf))
	return err == nil && leaf.pair != "" && user.ClientCertificate == leaf.pair
}

func (s Store) kubeconfigPair(leaf Leaf) (tls.Certificate, error) {
	if s.namesPair(leaf) {
		return tls.LoadX509KeyPair(s.Root.Path(leaf.pair), s.Root.Path(leaf.pair))
	}
	return KubeconfigPair(s.Location(leaf))
}

func currentUser(path string) (*clientcmdapi.Config, *clientcmdapi.AuthInfo, error) {
	kubeconfig, err := kube.ReadKubeconfig(path)
	if err != nil {
		return nil, nil, err
	}
	context := kubeconfig.Contexts[kubeconfig.CurrentContext]
	if context == nil || kubeconfig.AuthInfos[context.AuthInfo] == nil {
		return nil, nil, fmt.Errorf("%s has no current user", path)
	}
	return kubeconfig, kubeconfig.AuthInfos[context.AuthInfo], nil
}

func withIdentity(path string, identity *clientcmdapi.AuthInfo) ([]byte, error) {
	kubeconfig, user, err := currentUser(path)
	if err != nil {
		return nil, err
	}
	user.ClientCertificate, user.ClientCertificateData = "", identity.ClientCertificateData
	user.ClientKey, user.ClientKeyData = "", identity.ClientKeyData
	return clientcmd.Write(*kubeconfig)
}

// KubeletHasIdentity reports whether the kubelet's kubeconfig leads to a certificate that is in date.
func (s Store) KubeletHasIdentity() bool {
	pair, err := KubeconfigPair(s.Root.Path(layout.KubeletKubeconfig))
	return err == nil && s.Now.After(pair.Leaf.NotBefore) && s.Now.Before(pair.Leaf.NotAfter)
}

// EnsureKubelet gives the first node's kubelet its identity, which other nodes ask the cluster
// for. It goes where a kubelet keeps the ones that it renews for itself.
func (s Store) EnsureKubelet(node, server string) error {
	if s.KubeletHasIdentity() {
		return nil
	}
	name := "system:node:" + node
	identity, err := s.newIdentity(client(name, "system:nodes"))
	if err != nil {
		return err
	}
	current := s.Root.Path(layout.KubeletClientCert)
	dated := "kubelet-client-" + s.Now.Format("2006-01-02-15-04-05") + ".pem"
	if err := files.Write(filepath.Join(filepath.Dir(current), dated), slices.Concat(identity.ClientCertificateData, identity.ClientKeyData), 0o600); err != nil {
		return err
	}
	if err := errors.Join(files.Remove(current), os.Symlink(dated, current)); err != nil {
		return err
	}
	data, err := s.kubeconfigFor(server, name, &clientcmdapi.AuthInfo{ClientCertificate: current, ClientKey: current})
	if err != nil {
		return err
	}
	return files.Write(s.Root.Path(layout.KubeletKubeconfig), data, 0o600)
}
