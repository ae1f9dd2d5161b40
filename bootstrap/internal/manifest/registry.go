package manifest

import (
	"bytes"
	"cmp"
	"fmt"
	"path/filepath"
	"strings"

	"kermo.dev/bootstrap/internal/config"
)

const registryFolder = "/etc/containerd/certs.d"

// RegistryFiles are those by which containerd reaches a registry, by path. It reads them for each pull.
func RegistryFiles(registry config.Registry) map[string][]byte {
	folder := filepath.Join(registryFolder, registry.Name)
	files, trust := map[string][]byte{}, ""
	if registry.CA != "" {
		files[folder+"/ca.crt"] = []byte(registry.CA)
		trust = fmt.Sprintf("ca = %q\n", folder+"/ca.crt")
	}
	hosts := bytes.NewBufferString(trust)
	for _, mirror := range registry.Mirrors {
		fmt.Fprintf(hosts, "[host.%q]\ncapabilities = [\"pull\", \"resolve\"]\n%s", mirror, trust)
	}
	if len(registry.Mirrors) == 0 {
		hosts.WriteString("[host]\n")
	}
	files[folder+"/hosts.toml"] = hosts.Bytes()
	return files
}

// ProxyEnvironment passes the HTTP proxy of an environment on to containerd, which then still reaches
// the cluster's own names and ranges directly. It is nil if there is no proxy.
func ProxyEnvironment(getenv func(string) string, network config.Networking) []byte {
	value := func(name string) string { return cmp.Or(getenv(name), getenv(strings.ToLower(name))) }
	var text []byte
	for _, name := range []string{"HTTP_PROXY", "HTTPS_PROXY"} {
		if proxy := value(name); proxy != "" {
			text = fmt.Appendf(text, "%s=%q\n", name, proxy)
		}
	}
	if text == nil {
		return nil
	}
	direct := strings.Join([]string{value("NO_PROXY"), network.PodSubnet, network.ServiceSubnet, ".svc", "." + network.DNSDomain}, " ")
	return fmt.Appendf(text, "NO_PROXY=%q\n", strings.Join(strings.Fields(strings.ReplaceAll(direct, ",", " ")), ","))
}
