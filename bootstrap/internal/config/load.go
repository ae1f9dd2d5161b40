package config

import (
	"errors"
	"fmt"
	"slices"

	"kermo.dev/staging/configfile"
)

// harmless are kubeadm's fields whose loss costs no safety. Any other unknown field is refused: it
// may be a patch, or a misspelt extraArgs, that was meant to harden something.
var harmless = []string{
	"nodeRegistration.imagePullPolicy", "nodeRegistration.imagePullSerial", "timeouts.upgradeManifests", "caCertPath",
	"dns.imageRepository", "dns.imageTag", "etcd.local.imageRepository", "etcd.local.imageTag", "featureGates",
}

// Load lays the documents of a configuration file over the settings.
func (s *Settings) Load(path string) (warnings []error, err error) {
	documents, err := configfile.Read(path)
	if err != nil {
		return nil, err
	}
	if len(documents) == 0 {
		return nil, fmt.Errorf("%s holds no configuration", path)
	}
	seen := map[string]bool{}
	var failures []error
	for _, document := range documents {
		if seen[document.Kind] {
			return nil, document.Problem("kind", "a second %s", document.Kind)
		}
		seen[document.Kind] = true
		unknown, err := s.decode(document)
		failures = append(failures, err)
		for _, complaint := range unknown {
			var problem *configfile.Problem
			if errors.As(complaint, &problem) && slices.Contains(harmless, problem.Field) {
				warnings = append(warnings, document.Problem(problem.Field, "kermoadm does not act on this field"))
			} else {
				failures = append(failures, complaint)
			}
		}
		if document.Kind == s.Cluster.Kind && s.Cluster.ImageRepository == upstreamRepository {
			warnings = append(warnings, document.Problem("imageRepository", "Kermo's images are not there; using %s", DefaultRepository))
			s.Cluster.ImageRepository = DefaultRepository
		}
	}
	return warnings, errors.Join(failures...)
}

const upstreamRepository = "registry.k8s.io"

// LoadStored reads the ClusterConfiguration that init, Kermo's or kubeadm's, left in the cluster.
func (s *Settings) LoadStored(text string) (warnings []error, err error) {
	documents, err := configfile.Parse("the kubeadm-config ConfigMap", []byte(text))
	if err != nil {
		return nil, err
	}
	if len(documents) != 1 || documents[0].Kind != s.Cluster.Kind {
		return nil, errors.New("the kubeadm-config ConfigMap holds no ClusterConfiguration")
	}
	warnings, err = s.decode(documents[0])
	if s.Cluster.ImageRepository == upstreamRepository {
		s.Cluster.ImageRepository = DefaultRepository
	}
	return warnings, err
}

func (s *Settings) decode(document *configfile.Document) (unknown []error, err error) {
	var into any
	apiVersion := APIVersion
	switch document.Kind {
	case "InitConfiguration":
		into = &s.Init
	case "JoinConfiguration":
		into = &s.Join
	case "ClusterConfiguration":
		into = &s.Cluster
		if document.Has("etcd.external") && !document.Has("etcd.local") {
			s.Cluster.Etcd.Local = nil
		}
	case "KubeletConfiguration":
		into, apiVersion = &s.Kubelet, KubeletAPIVersion
	case "KubeProxyConfiguration":
		into, apiVersion = &s.Proxy, ProxyAPIVersion
	default:
		return nil, document.Problem("kind", "%q is not InitConfiguration, JoinConfiguration, ClusterConfiguration, KubeletConfiguration or KubeProxyConfiguration", document.Kind)
	}
	if document.APIVersion != apiVersion {
		return nil, document.Problem("apiVersion", "a %s must be %s, not %q", document.Kind, apiVersion, document.APIVersion)
	}
	return document.Decode(into)
}

// The versions of the daemons' own configuration files.
const (
	KubeletAPIVersion = "kubelet.config.k8s.io/v1beta1"
	ProxyAPIVersion   = "kubeproxy.config.k8s.io/v1alpha1"
)
