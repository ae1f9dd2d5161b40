// Package config holds the settings of init and join, in the shape of kubeadm's v1beta4
// configuration file. A field that is not declared here is one that kermoadm does not act on.
package config

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// APIVersion is that of the three kubeadm kinds.
const APIVersion = "kubeadm.k8s.io/v1beta4"

// Settings are the documents of one configuration file.
type Settings struct {
	Init    Init
	Join    Join
	Cluster Cluster
	// These pass through to their daemons, which know their own fields best.
	Kubelet, Proxy Component
}

// Component is a KubeletConfiguration or a KubeProxyConfiguration.
type Component map[string]any

// Init is an InitConfiguration: what is particular to the first node.
type Init struct {
	metav1.TypeMeta  `json:",inline"`
	Run              `json:",inline"`
	BootstrapTokens  []Token  `json:"bootstrapTokens,omitempty"`
	LocalAPIEndpoint Endpoint `json:"localAPIEndpoint"`
	CertificateKey   string   `json:"certificateKey,omitempty"`
	// LoadBalancerPool is Kermo's own. With it, the cloud controller manager is an add-on.
	LoadBalancerPool []string `json:"loadBalancerPool,omitempty"`
}

// Join is a JoinConfiguration.
type Join struct {
	metav1.TypeMeta `json:",inline"`
	Run             `json:",inline"`
	Discovery       Discovery         `json:"discovery"`
	ControlPlane    *JoinControlPlane `json:"controlPlane,omitempty"`
}

// Run is what init and join have in common.
type Run struct {
	Node       Node     `json:"nodeRegistration"`
	DryRun     bool     `json:"dryRun,omitempty"`
	SkipPhases []string `json:"skipPhases,omitempty"`
	Timeouts   Timeouts `json:"timeouts"`
}

// Node says how this host joins the cluster.
type Node struct {
	Name      string `json:"name,omitempty"`
	CRISocket string `json:"criSocket,omitempty"`
	// Taints that are nil mean the default; an empty list means none.
	Taints                []corev1.Taint `json:"taints"`
	KubeletExtraArgs      []Arg          `json:"kubeletExtraArgs,omitempty"`
	IgnorePreflightErrors []string       `json:"ignorePreflightErrors,omitempty"`
}

// Timeouts bound the waits.
type Timeouts struct {
	ControlPlane metav1.Duration `json:"controlPlaneComponentHealthCheck"`
	Kubelet      metav1.Duration `json:"kubeletHealthCheck"`
	API          metav1.Duration `json:"kubernetesAPICall"`
	Etcd         metav1.Duration `json:"etcdAPICall"`
	TLSBootstrap metav1.Duration `json:"tlsBootstrap"`
	Discovery    metav1.Duration `json:"discovery"`
}

// Token is a bootstrap token. A TTL of zero means for ever, and none means a day.
type Token struct {
	Token       string           `json:"token,omitempty"`
	Description string           `json:"description,omitempty"`
	TTL         *metav1.Duration `json:"ttl,omitempty"`
	Usages      []string         `json:"usages,omitempty"`
	Groups      []string         `json:"groups,omitempty"`
}

// Endpoint is where this host's apiserver listens.
type Endpoint struct {
	AdvertiseAddress string `json:"advertiseAddress,omitempty"`
	BindPort         int32  `json:"bindPort,omitempty"`
}

// Discovery says how a joining node comes to trust the cluster.
type Discovery struct {
	BootstrapToken struct {
		Token                    string   `json:"token,omitempty"`
		APIServerEndpoint        string   `json:"apiServerEndpoint,omitempty"`
		CACertHashes             []string `json:"caCertHashes,omitempty"`
		UnsafeSkipCAVerification bool     `json:"unsafeSkipCAVerification,omitempty"`
	} `json:"bootstrapToken"`
	TLSBootstrapToken string `json:"tlsBootstrapToken,omitempty"`
}

// JoinControlPlane makes a joining node part of the control plane.
type JoinControlPlane struct {
	LocalAPIEndpoint Endpoint `json:"localAPIEndpoint"`
	CertificateKey   string   `json:"certificateKey,omitempty"`
}

// Cluster is a ClusterConfiguration: what all control-plane nodes share.
type Cluster struct {
	metav1.TypeMeta      `json:",inline"`
	ClusterName          string          `json:"clusterName"`
	KubernetesVersion    string          `json:"kubernetesVersion"`
	ControlPlaneEndpoint string          `json:"controlPlaneEndpoint,omitempty"`
	Networking           Networking      `json:"networking"`
	Etcd                 Etcd            `json:"etcd"`
	APIServer            APIServer       `json:"apiServer"`
	ControllerManager    Daemon          `json:"controllerManager"`
	Scheduler            Daemon          `json:"scheduler"`
	DNS                  Addon           `json:"dns"`
	Proxy                Addon           `json:"proxy"`
	CertificatesDir      string          `json:"certificatesDir"`
	ImageRepository      string          `json:"imageRepository"`
	EncryptionAlgorithm  string          `json:"encryptionAlgorithm"`
	CertificateValidity  metav1.Duration `json:"certificateValidityPeriod"`
	CAValidity           metav1.Duration `json:"caCertificateValidityPeriod"`
	// Kermo is a document of its own, so that kubeadm can still read this one.
	Kermo Kermo `json:"-"`
}

// Kermo is a KermoConfiguration: the cluster's settings that kubeadm has no field for.
type Kermo struct {
	metav1.TypeMeta `json:",inline"`
	// FloatingAddress is held by one control-plane host at a time, whose apiserver is ready.
	FloatingAddress string `json:"floatingAddress,omitempty"`
	RunAs           string `json:"runAs"`
	// Registries are set up for containerd on every node, as it joins.
	Registries []Registry `json:"registries,omitempty"`
}

// Registry says how to pull the images whose names start with Name.
type Registry struct {
	Name    string   `json:"name"`
	Mirrors []string `json:"mirrors,omitempty"` // URLs, tried in order before the registry itself
	CA      string   `json:"ca,omitempty"`      // in PEM, for the registry and its mirrors
}

// The forms in which the control plane runs.
const (
	RunAsStaticPods = "static-pods"
	RunAsSystemd    = "systemd"
)

// Networking holds the address ranges: one each, or two with a comma between for dual stack.
type Networking struct {
	ServiceSubnet string `json:"serviceSubnet"`
	PodSubnet     string `json:"podSubnet,omitempty"`
	DNSDomain     string `json:"dnsDomain"`
}

// Etcd runs on the control-plane nodes, unless it is External.
type Etcd struct {
	Local    *LocalEtcd    `json:"local,omitempty"`
	External *ExternalEtcd `json:"external,omitempty"`
}

// LocalEtcd is a member on each control-plane node.
type LocalEtcd struct {
	DataDir        string          `json:"dataDir"`
	ExtraArgs      []Arg           `json:"extraArgs,omitempty"`
	ExtraEnvs      []corev1.EnvVar `json:"extraEnvs,omitempty"`
	ServerCertSANs []string        `json:"serverCertSANs,omitempty"`
	PeerCertSANs   []string        `json:"peerCertSANs,omitempty"`
}

// ExternalEtcd is a cluster that someone else runs.
type ExternalEtcd struct {
	Endpoints []string `json:"endpoints"`
	CAFile    string   `json:"caFile"`
	CertFile  string   `json:"certFile"`
	KeyFile   string   `json:"keyFile"`
}

// APIServer is a Daemon with more names for its certificate.
type APIServer struct {
	Daemon   `json:",inline"`
	CertSANs []string `json:"certSANs,omitempty"`
}

// Daemon holds the operator's additions to a static pod.
type Daemon struct {
	ExtraArgs    []Arg           `json:"extraArgs,omitempty"`
	ExtraVolumes []Volume        `json:"extraVolumes,omitempty"`
	ExtraEnvs    []corev1.EnvVar `json:"extraEnvs,omitempty"`
}

// Arg is a flag, without its dashes.
type Arg struct {
	Name  string `json:"name"`
	Value string `json:"value"`
}

// Volume is a path of the host in a static pod.
type Volume struct {
	Name      string              `json:"name"`
	HostPath  string              `json:"hostPath"`
	MountPath string              `json:"mountPath"`
	ReadOnly  bool                `json:"readOnly,omitempty"`
	PathType  corev1.HostPathType `json:"pathType,omitempty"`
}

// Addon can be left out.
type Addon struct {
	Disabled bool `json:"disabled,omitempty"`
}
