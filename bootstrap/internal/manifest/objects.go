package manifest

import (
	"bytes"
	"embed"
	"strings"
	"text/template"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/yaml"

	"kermo.dev/bootstrap/internal/config"
)

//go:embed objects
var templates embed.FS

// The sets of API objects that init creates.
const (
	Access  = "access" // who may administer the cluster, and what a joining node may do
	Configs = "configs"
	Agent   = "agent" // what the agents need to elect the holder of the floating address
	Proxy   = "kube-proxy"
	Netd    = "netd"
	DNS     = "coredns"
	Cloud   = "cloud-controller-manager"
	Storage = "storage"
)

// EtcdEvents is the set that lets kermo-etcd-ops write Events.
const EtcdEvents = "etcd-ops"

// MetricsServer is a set that is created only when it is asked for.
const MetricsServer = "metrics-server"

// Objects renders one set as YAML documents. The authority is the cluster's CA, in PEM.
func Objects(set string, settings *config.Settings, authority []byte) ([]byte, error) {
	server := "https://" + settings.Cluster.Endpoint(settings.Init.LocalAPIEndpoint)
	clusterInfo, err := clientcmd.Write(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{"": {Server: server, CertificateAuthorityData: authority}},
	})
	if err != nil {
		return nil, err
	}
	parsed, err := template.New("").Funcs(template.FuncMap{"yaml": toYAML, "indent": indent}).ParseFS(templates, "objects/*")
	if err != nil {
		return nil, err
	}
	var text bytes.Buffer
	err = parsed.ExecuteTemplate(&text, set+".yaml", struct {
		Cluster             config.Cluster
		Server, ClusterInfo string
		Kubelet, Proxy      config.Component
		Pool                []string
	}{settings.Cluster, server, string(clusterInfo), KubeletConfig(settings), proxyConfig(settings), settings.Init.LoadBalancerPool})
	return text.Bytes(), err
}

func proxyConfig(settings *config.Settings) config.Component {
	return settings.Proxy.Over(config.Component{
		"apiVersion":       config.ProxyAPIVersion,
		"kind":             "KubeProxyConfiguration",
		"mode":             "nftables",
		"clusterCIDR":      settings.Cluster.Networking.PodSubnet,
		"clientConnection": object{"kubeconfig": "/var/lib/kube-proxy/kubeconfig.conf"},
	})
}

func toYAML(value any) (string, error) {
	data, err := yaml.Marshal(value)
	return string(data), err
}

// indent sets text as the value of an entry in a ConfigMap.
func indent(text string) string {
	return "|\n    " + strings.ReplaceAll(strings.TrimSpace(text), "\n", "\n    ")
}
