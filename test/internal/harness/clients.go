package harness

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// An APIServer is one apiserver of a cluster, and the source of clients for it.
type APIServer struct {
	Daemon
	Impl            Impl   // Kermo or Upstream
	AdminKubeconfig string // a file with the credentials of Config

	cluster *Cluster
	admin   KeyPair
}

// Anonymous returns a client configuration with no credentials and no rate limit. Set BearerToken on
// it to use a token.
func (s *APIServer) Anonymous() *rest.Config {
	return &rest.Config{Host: s.URL, QPS: -1, TLSClientConfig: rest.TLSClientConfig{CAData: s.cluster.CA.Cert}}
}

// ConfigWith returns a configuration that presents the given certificate.
func (s *APIServer) ConfigWith(pair KeyPair) *rest.Config {
	config := s.Anonymous()
	config.CertData, config.KeyData = pair.Cert, pair.Key
	return config
}

// Config returns the configuration of a member of system:masters.
func (s *APIServer) Config() *rest.Config { return s.ConfigWith(s.admin) }

// ConfigFor returns the configuration of any user, such as ("system:node:w1", "system:nodes").
func (s *APIServer) ConfigFor(t testing.TB, user string, groups ...string) *rest.Config {
	t.Helper()
	return s.ConfigWith(s.cluster.CA.Client(t, user, groups...))
}

// Client returns an administrator's typed client.
func (s *APIServer) Client(t testing.TB) *kubernetes.Clientset {
	t.Helper()
	return Clientset(t, s.Config())
}

// Dynamic returns an administrator's dynamic client.
func (s *APIServer) Dynamic(t testing.TB) *dynamic.DynamicClient {
	t.Helper()
	client, err := dynamic.NewForConfig(s.Config())
	Must(t, err)
	return client
}

// Clientset returns the typed client for a configuration.
func Clientset(t testing.TB, config *rest.Config) *kubernetes.Clientset {
	t.Helper()
	client, err := kubernetes.NewForConfig(config)
	Must(t, err)
	return client
}

// Kubeconfig writes a configuration's address and credentials to a new file, and returns its path.
func Kubeconfig(t testing.TB, config *rest.Config) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "kubeconfig")
	Must(t, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{"test": {Server: config.Host, CertificateAuthorityData: config.CAData}},
		AuthInfos: map[string]*clientcmdapi.AuthInfo{
			"test": {ClientCertificateData: config.CertData, ClientKeyData: config.KeyData, Token: config.BearerToken},
		},
		Contexts:       map[string]*clientcmdapi.Context{"test": {Cluster: "test", AuthInfo: "test"}},
		CurrentContext: "test",
	}, path))
	return path
}

// KubectlCommand prepares real kubectl with a kubeconfig, for a test that expects failure or streams.
func KubectlCommand(t testing.TB, kubeconfig string, args ...string) *exec.Cmd {
	t.Helper()
	own := []string{"--kubeconfig=" + kubeconfig, "--cache-dir=" + filepath.Join(filepath.Dir(kubeconfig), "kubectl-cache")}
	return exec.CommandContext(t.Context(), Bin(t, "kubectl"), append(own, args...)...)
}

// Kubectl runs real kubectl as an administrator and returns its standard output. It must succeed.
func (s *APIServer) Kubectl(t testing.TB, args ...string) string {
	t.Helper()
	return s.KubectlWithInput(t, "", args...)
}

// KubectlWithInput is Kubectl with a standard input, as for "apply", "-f", "-".
func (s *APIServer) KubectlWithInput(t testing.TB, input string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := KubectlCommand(t, s.AdminKubeconfig, args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	stdout, err := cmd.Output()
	if err != nil {
		t.Fatalf("kubectl %s: %v\n%s%s", strings.Join(args, " "), err, stdout, &stderr)
	}
	return string(stdout)
}
