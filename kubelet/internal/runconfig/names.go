package runconfig

import (
	"fmt"
	"os"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// What resolvers accept.
const maxServers, maxSearches = 3, 32

func (b *Builder) dns(pod *corev1.Pod) (*runtimeapi.DNSConfig, error) {
	config := &runtimeapi.DNSConfig{}
	policy := pod.Spec.DNSPolicy
	if policy != corev1.DNSNone && b.ResolvConf != "" {
		data, err := os.ReadFile(b.ResolvConf)
		if err != nil {
			return nil, fmt.Errorf("reading the kubelet's resolvConf: %w", err)
		}
		config = parseResolvConf(string(data))
	}
	cluster := policy == corev1.DNSClusterFirstWithHostNet || policy == corev1.DNSClusterFirst && !pod.Spec.HostNetwork
	switch {
	case cluster && len(b.ClusterDNS) > 0:
		config.Servers, config.Options = slices.Clone(b.ClusterDNS), []string{"ndots:5"}
		if d := b.ClusterDomain; d != "" {
			config.Searches = append([]string{pod.Namespace + ".svc." + d, "svc." + d, d}, config.Searches...)
		}
	case cluster:
		b.Events.Pod(pod).Warn("MissingClusterDNS", "The kubelet has no clusterDNS, so this pod uses the node's resolvers")
		fallthrough
	default:
		// With no servers the runtime would hand the pod the host's file after all.
		if policy != corev1.DNSNone && b.ResolvConf == "" {
			config.Servers, config.Searches = []string{"127.0.0.1"}, []string{"."}
		}
	}
	if own := pod.Spec.DNSConfig; own != nil {
		config.Servers = append(config.Servers, own.Nameservers...)
		config.Searches = append(config.Searches, own.Searches...)
		for _, option := range own.Options {
			text := option.Name
			if option.Value != nil && *option.Value != "" {
				text += ":" + *option.Value
			}
			config.Options = withOption(config.Options, text)
		}
	}
	servers, searches := unique(config.Servers), unique(config.Searches)
	config.Servers, config.Searches = servers[:min(len(servers), maxServers)], searches[:min(len(searches), maxSearches)]
	if len(servers) > maxServers || len(searches) > maxSearches {
		b.Events.Pod(pod).Warn("DNSConfigForming", "Resolvers read only %d name servers and %d search domains; left out: %v",
			maxServers, maxSearches, slices.Concat(servers[len(config.Servers):], searches[len(config.Searches):]))
	}
	return config, nil
}

func parseResolvConf(text string) *runtimeapi.DNSConfig {
	config := &runtimeapi.DNSConfig{}
	for line := range strings.Lines(text) {
		if i := strings.IndexAny(line, "#;"); i >= 0 {
			line = line[:i]
		}
		fields := strings.Fields(line)
		if len(fields) < 2 {
			continue
		}
		switch fields[0] {
		case "nameserver":
			config.Servers = append(config.Servers, fields[1])
		case "search":
			config.Searches = nil // the last line counts
			for _, domain := range fields[1:] {
				if domain != "." {
					config.Searches = append(config.Searches, strings.TrimSuffix(domain, "."))
				}
			}
		case "options":
			for _, option := range fields[1:] {
				config.Options = withOption(config.Options, option)
			}
		}
	}
	return config
}

// withOption adds an option such as "ndots:2" in place of any other of its name.
func withOption(options []string, option string) []string {
	name, _, _ := strings.Cut(option, ":")
	return append(slices.DeleteFunc(options, func(o string) bool { return o == name || strings.HasPrefix(o, name+":") }), option)
}

func unique(list []string) []string {
	var out []string
	for _, item := range list {
		if !slices.Contains(out, item) {
			out = append(out, item)
		}
	}
	return out
}

// writeHosts writes the pod's /etc/hosts and returns its path on the host. It writes in place,
// because running containers have the file mounted.
func (b *Builder) writeHosts(pod *corev1.Pod) (string, error) {
	text := "# Kubernetes-managed hosts file" // tools look for these words
	if pod.Spec.HostNetwork {
		own, err := os.ReadFile("/etc/hosts")
		if err != nil && !os.IsNotExist(err) {
			return "", err
		}
		text += " (host network).\n" + string(own) + "\n"
	} else {
		text += ".\n127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n" +
			"fe00::0\tip6-localnet\nfe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n"
		host, full := b.hostnames(pod)
		for _, ip := range pod.Status.PodIPs {
			text += ip.IP + "\t" + strings.TrimPrefix(full+"\t"+host, "\t") + "\n"
		}
	}
	for _, alias := range pod.Spec.HostAliases {
		text += alias.IP + "\t" + strings.Join(alias.Hostnames, "\t") + "\n"
	}
	path := b.Dirs.Pod(pod.UID, "etc-hosts")
	if old, err := os.ReadFile(path); err == nil && string(old) == text {
		return path, nil
	}
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		return "", err
	}
	return path, os.Chmod(path, 0o644)
}
