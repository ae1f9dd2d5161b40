package main

import (
	"slices"

	"github.com/spf13/pflag"
	certificatesv1 "k8s.io/api/certificates/v1"

	"kermo.dev/controller-manager/internal/controllers"
	"kermo.dev/controller-manager/internal/controllers/csr"
	"kermo.dev/staging/daemon"
	"kermo.dev/staging/leader"
	"kermo.dev/staging/serve"
)

const defaultWorkers = 10

type options struct {
	kubeconfig, master string
	qps                float32
	burst              int
	serving            serve.Options
	election           leader.Options

	controllers                 []string
	workers                     map[string]*int // by controller
	useAccounts, collectGarbage bool
	config                      controllers.Config

	// These become part of config in complete.
	allocateCIDRs                  bool
	clusterCIDRs, serviceCIDRs     string
	maskSize, maskSize4, maskSize6 int
	rootCAFile, tokenKeyFile       string
	anySigner                      keyPairFiles
	signers                        map[string]*keyPairFiles // by signer name
}

type keyPairFiles struct{ flag, cert, key string }

func defaultOptions() *options {
	return &options{
		serving: serve.Defaults(10257), election: leader.Defaults("kube-controller-manager"),
		workers: map[string]*int{}, config: controllers.Defaults(), anySigner: keyPairFiles{flag: "cluster-signing"},
		signers: map[string]*keyPairFiles{
			certificatesv1.KubeAPIServerClientSignerName:        {flag: "cluster-signing-kube-apiserver-client"},
			certificatesv1.KubeAPIServerClientKubeletSignerName: {flag: "cluster-signing-kubelet-client"},
			certificatesv1.KubeletServingSignerName:             {flag: "cluster-signing-kubelet-serving"},
			csr.LegacySigner:                                    {flag: "cluster-signing-legacy-unknown"},
		},
	}
}

func (o *options) addFlags(fs *pflag.FlagSet) {
	o.serving.AddFlags(fs)
	o.election.AddFlags(fs)
	fs.StringVar(&o.kubeconfig, "kubeconfig", "", "Kubeconfig with the controller-manager's identity. Without it, the pod's service account is used.")
	fs.StringVar(&o.master, "master", "", "Address of the apiserver, in place of the kubeconfig's.")
	fs.Float32Var(&o.qps, "kube-api-qps", 0, "Requests a second that each controller may send; 0 leaves it to the apiserver's flow control.")
	fs.IntVar(&o.burst, "kube-api-burst", 30, "Requests that each controller may send at once under --kube-api-qps.")

	fs.StringSliceVar(&o.controllers, "controllers", []string{"*"}, controllers.Usage())
	fs.BoolVar(&o.useAccounts, "use-service-account-credentials", false, "Give each controller its own service account in kube-system, and so only the rights that it needs.")
	fs.BoolVar(&o.collectGarbage, "enable-garbage-collector", true, "Delete objects whose owners are gone.")
	for _, entry := range controllers.All {
		o.workers[entry.Name] = new(defaultWorkers)
		if entry.WorkersFlag != "" {
			fs.IntVar(o.workers[entry.Name], entry.WorkersFlag, defaultWorkers, "Objects that the "+entry.Name+" controller works on at once.")
		}
	}

	c, nodes := &o.config, &o.config.Nodes
	fs.DurationVar(&nodes.MonitorPeriod, "node-monitor-period", nodes.MonitorPeriod, "How often the nodes' heartbeats are checked.")
	fs.DurationVar(&nodes.GracePeriod, "node-monitor-grace-period", nodes.GracePeriod, "How long a node may be silent before it counts as lost.")
	fs.DurationVar(&nodes.StartupGracePeriod, "node-startup-grace-period", nodes.StartupGracePeriod, "The same for a node that has never reported.")
	fs.Float64Var(&nodes.EvictionRate, "node-eviction-rate", nodes.EvictionRate, "Lost nodes a second, in each zone, whose pods are evicted.")
	fs.Float64Var(&nodes.SecondaryEvictionRate, "secondary-node-eviction-rate", nodes.SecondaryEvictionRate, "The same in a large zone that is unhealthy. In a small one, eviction stops.")
	fs.IntVar(&nodes.LargeZone, "large-cluster-size-threshold", nodes.LargeZone, "A zone with more nodes than this is large.")
	fs.Float64Var(&nodes.UnhealthyZone, "unhealthy-zone-threshold", nodes.UnhealthyZone, "A zone is unhealthy when this share of its nodes, and at least 3, are not ready.")

	fs.BoolVar(&o.allocateCIDRs, "allocate-node-cidrs", false, "Give each node a part of --cluster-cidr.")
	fs.StringVar(&o.clusterCIDRs, "cluster-cidr", "", "The range of pod addresses, or one for each family with a comma between.")
	fs.StringVar(&o.serviceCIDRs, "service-cluster-ip-range", "", "The ranges of Service addresses. No node gets a part of them, or a certificate for one.")
	fs.IntVar(&o.maskSize, "node-cidr-mask-size", 0, "Prefix length of a node's range in a cluster of one family.")
	fs.IntVar(&o.maskSize4, "node-cidr-mask-size-ipv4", 24, "Prefix length of a node's IPv4 range.")
	fs.IntVar(&o.maskSize6, "node-cidr-mask-size-ipv6", 64, "Prefix length of a node's IPv6 range.")

	fs.IntVar(&c.MaxEndpointsPerSlice, "max-endpoints-per-slice", c.MaxEndpointsPerSlice, "Most endpoints in one EndpointSlice.")
	fs.IntVar(&c.MaxMirroredAddresses, "mirroring-max-endpoints-per-subset", c.MaxMirroredAddresses, "Most addresses of an Endpoints subset that are copied into EndpointSlices.")
	fs.BoolVar(&c.Provision, "enable-dynamic-provisioning", c.Provision, "Ask provisioners for a volume when none fits a claim.")
	fs.BoolVar(&c.NeverForceDetach, "disable-force-detach-on-timeout", false, "Leave a mounted volume attached to an unhealthy node until that is declared out of service.")
	fs.IntVar(&c.TerminatedPods, "terminated-pod-gc-threshold", c.TerminatedPods, "Finished pods to keep before the oldest are deleted; 0 keeps all.")

	const prefix = "horizontal-pod-autoscaler-"
	hpa := &c.Autoscaler
	fs.DurationVar(&hpa.Period, prefix+"sync-period", hpa.Period, "How often each autoscaler reads its metrics.")
	fs.DurationVar(&hpa.DownscaleWindow, prefix+"downscale-stabilization", hpa.DownscaleWindow, "How long metrics must ask for fewer pods before any go.")
	fs.DurationVar(&hpa.CPUInitialization, prefix+"cpu-initialization-period", hpa.CPUInitialization, "How long after a pod's start its CPU use counts only if it is ready.")
	fs.DurationVar(&hpa.ReadinessDelay, prefix+"initial-readiness-delay", hpa.ReadinessDelay, "A pod that turned unready this soon after its start counts as never having been ready.")
	fs.Float64Var(&hpa.Tolerance, prefix+"tolerance", hpa.Tolerance, "Share by which a metric may miss its target without a change of size.")

	fs.StringVar(&o.rootCAFile, "root-ca-file", "", "CA bundle that pods get for verifying the apiserver. The default is the kubeconfig's.")
	fs.StringVar(&o.tokenKeyFile, "service-account-private-key-file", "", "RSA or ECDSA key that signs the tokens in service-account Secrets.")
	fs.DurationVar(&c.CertificateLifetime, "cluster-signing-duration", c.CertificateLifetime, "Longest life of a signed certificate.")
	o.anySigner.addFlags(fs, "all built-in signers")
	for name, files := range o.signers {
		files.addFlags(fs, name)
	}
}

func (f *keyPairFiles) addFlags(fs *pflag.FlagSet, signer string) {
	fs.StringVar(&f.cert, f.flag+"-cert-file", "", "CA certificate of "+signer+".")
	fs.StringVar(&f.key, f.flag+"-key-file", "", "CA key of "+signer+".")
}

var unsupportedFlags = slices.Concat(serve.UnsupportedFlags, []daemon.Unsupported{{
	Flags: []string{
		"cloud-config", "cloud-provider", "cluster-name", "external-cloud-volume-plugin", "route-reconciliation-period",
		"concurrent-service-syncs", "cidr-allocator-type", "leader-migration-config",
	},
	Switches: []string{"configure-cloud-routes", "enable-leader-migration"},
	Reason:   "clouds are left to a cloud controller manager", Harmless: []string{"", "false", "external", "kubernetes", "RangeAllocator"},
}, {
	Flags: []string{
		"min-resync-period", "controller-start-interval", "namespace-sync-period", "pvclaimbinder-sync-period", "resource-quota-sync-period",
		"attach-detach-reconcile-sync-period", "endpoint-updates-batch-period", "endpointslice-updates-batch-period", "mirroring-endpointslice-updates-batch-period",
	},
	Switches: []string{"disable-attach-detach-reconcile-sync"},
	Reason:   "controllers act on each change as it comes, not periodically", Harmless: []string{"0", "0s"},
}, {
	Flags: []string{
		"flex-volume-plugin-dir", "pv-recycler-increment-timeout-nfs", "pv-recycler-minimum-timeout-hostpath", "pv-recycler-minimum-timeout-nfs",
		"pv-recycler-pod-template-filepath-hostpath", "pv-recycler-pod-template-filepath-nfs", "pv-recycler-timeout-increment-hostpath",
	},
	Switches: []string{"enable-hostpath-provisioner"},
	Reason:   "volumes are provisioned, attached and wiped by CSI drivers only", Harmless: []string{"", "false"},
}, {
	Flags:  []string{"kube-api-content-type"},
	Reason: "built-in types always travel as protobuf", Harmless: []string{"application/vnd.kubernetes.protobuf"},
}, {
	Flags:  []string{"concurrent-validating-admission-policy-status-syncs"},
	Reason: "policies are not type-checked",
}, {
	Flags:  []string{"legacy-service-account-token-clean-up-period"},
	Reason: "unused token Secrets are not revoked", Refuse: true,
}})
