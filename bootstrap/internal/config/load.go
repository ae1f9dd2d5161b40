package config

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"sigs.k8s.io/yaml"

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

// LoadStored reads the entries of the ConfigMap that init, Kermo's or kubeadm's, left in the cluster.
func (s *Settings) LoadStored(entries map[string]string) (warnings []error, err error) {
	documents, err := configfile.Parse("the kubeadm-config ConfigMap", []byte(entries[s.Cluster.Kind]+"\n---\n"+entries[KermoKind]))
	if err != nil {
		return nil, err
	}
	if len(documents) == 0 || documents[0].Kind != s.Cluster.Kind {
		return nil, errors.New("the kubeadm-config ConfigMap holds no ClusterConfiguration")
	}
	for _, document := range documents {
		unknown, failure := s.decode(document)
		warnings, err = append(warnings, unknown...), errors.Join(err, failure)
	}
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
	case KermoKind:
		into, apiVersion = &s.Cluster.Kermo, KermoAPIVersion
	case "KubeletConfiguration":
		into, apiVersion = &s.Kubelet, KubeletAPIVersion
	case "KubeProxyConfiguration":
		into, apiVersion = &s.Proxy, ProxyAPIVersion
	default:
		return nil, document.Problem("kind", "%q is not InitConfiguration, JoinConfiguration, ClusterConfiguration, KermoConfiguration, KubeletConfiguration or KubeProxyConfiguration", document.Kind)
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

// The type of the settings that kubeadm lacks.
const (
	KermoAPIVersion = "kermoadm.kermo.dev/v1alpha1"
	KermoKind       = "KermoConfiguration"
)

// InitFile renders the settings as a configuration file for init.
func (s *Settings) InitFile() ([]byte, error) {
	documents := []any{s.Init, s.Cluster, s.Cluster.Kermo}
	for _, component := range []Component{s.Kubelet, s.Proxy} {
		if component != nil {
			documents = append(documents, component)
		}
	}
	texts := make([][]byte, len(documents))
	for i, document := range documents {
		var err error
		if texts[i], err = yaml.Marshal(document); err != nil {
			return nil, err
		}
	}
	return bytes.Join(texts, []byte("---\n")), nil
}

// LoadFile returns the defaults with a file laid over them. It is for the files that kermoadm wrote.
func LoadFile(path string) (*Settings, error) {
	settings := Default()
	if _, err := settings.Load(path); err != nil {
		return nil, err
	}
	return settings, settings.Cluster.Validate()
}
