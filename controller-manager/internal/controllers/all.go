package controllers

import (
	"net/netip"
	"time"

	"github.com/go-jose/go-jose/v4"

	"kermo.dev/controller-manager/internal/controllers/attachdetach"
	"kermo.dev/controller-manager/internal/controllers/autoscaler"
	"kermo.dev/controller-manager/internal/controllers/bootstraptoken"
	"kermo.dev/controller-manager/internal/controllers/clusterrole"
	"kermo.dev/controller-manager/internal/controllers/configrestart"
	"kermo.dev/controller-manager/internal/controllers/cronjob"
	"kermo.dev/controller-manager/internal/controllers/csr"
	"kermo.dev/controller-manager/internal/controllers/daemonset"
	"kermo.dev/controller-manager/internal/controllers/deployment"
	"kermo.dev/controller-manager/internal/controllers/disruption"
	"kermo.dev/controller-manager/internal/controllers/endpoints"
	"kermo.dev/controller-manager/internal/controllers/endpointslice"
	"kermo.dev/controller-manager/internal/controllers/ephemeral"
	"kermo.dev/controller-manager/internal/controllers/garbagecollector"
	"kermo.dev/controller-manager/internal/controllers/job"
	"kermo.dev/controller-manager/internal/controllers/mirroring"
	"kermo.dev/controller-manager/internal/controllers/namespace"
	"kermo.dev/controller-manager/internal/controllers/nodefolder"
	"kermo.dev/controller-manager/internal/controllers/nodeipam"
	"kermo.dev/controller-manager/internal/controllers/nodelifecycle"
	"kermo.dev/controller-manager/internal/controllers/podgc"
	"kermo.dev/controller-manager/internal/controllers/replicaset"
	"kermo.dev/controller-manager/internal/controllers/resourcequota"
	"kermo.dev/controller-manager/internal/controllers/rootca"
	"kermo.dev/controller-manager/internal/controllers/serviceaccount"
	"kermo.dev/controller-manager/internal/controllers/servicecidr"
	"kermo.dev/controller-manager/internal/controllers/statefulset"
	"kermo.dev/controller-manager/internal/controllers/tainteviction"
	"kermo.dev/controller-manager/internal/controllers/ttlafterfinished"
	"kermo.dev/controller-manager/internal/controllers/volumebinder"
	"kermo.dev/controller-manager/internal/controllers/volumeprotection"
	"kermo.dev/controller-manager/internal/loop"
)

// Config holds the settings of all controllers.
type Config struct {
	Nodes                       nodelifecycle.Config
	PodPools                    []nodeipam.Pool
	ServiceRanges               []netip.Prefix
	MaxEndpointsPerSlice        int
	TerminatedPods              int
	RootCA                      []byte
	TokenSigner                 jose.Signer
	Authorities                 map[string]csr.Authority
	CertificateLifetime         time.Duration
	MaxMirroredAddresses        int
	Autoscaler                  autoscaler.Config
	Provision, NeverForceDetach bool
	// DigestKey is a secret that all controller-managers of the cluster share.
	DigestKey []byte
}

// Defaults returns upstream's settings.
func Defaults() Config {
	return Config{
		Nodes: nodelifecycle.Config{
			MonitorPeriod: 5 * time.Second, GracePeriod: 50 * time.Second, StartupGracePeriod: time.Minute,
			EvictionRate: 0.1, SecondaryEvictionRate: 0.01, LargeZone: 50, UnhealthyZone: 0.55,
		},
		MaxEndpointsPerSlice: 100, TerminatedPods: 12500, CertificateLifetime: 365 * 24 * time.Hour,
		MaxMirroredAddresses: 1000, Provision: true,
		Autoscaler: autoscaler.Config{
			Period: 15 * time.Second, DownscaleWindow: 5 * time.Minute, CPUInitialization: 5 * time.Minute, ReadinessDelay: 30 * time.Second, Tolerance: 0.1,
		},
	}
}

func plain(setup func(*loop.Controller)) func(*loop.Controller, *Config) {
	return func(c *loop.Controller, _ *Config) { setup(c) }
}

// All lists the controllers: name, alias, service account, queue, flag for its workers, and set-up.
var All = []Entry{
	// Workloads
	{"deployment", "", "deployment-controller", "deployment", "concurrent-deployment-syncs", plain(deployment.Setup)},
	{"replicaset", "", "replicaset-controller", "replicaset", "concurrent-replicaset-syncs", plain(replicaset.Setup)},
	{"replicationcontroller", "", "replication-controller", "replicationmanager", "concurrent-rc-syncs", plain(replicaset.SetupReplicationControllers)},
	{"daemonset", "", "daemon-set-controller", "daemonset", "concurrent-daemonset-syncs", plain(daemonset.Setup)},
	{"statefulset", "", "statefulset-controller", "statefulset", "concurrent-statefulset-syncs", plain(statefulset.Setup)},
	{"job", "", "job-controller", "job", "concurrent-job-syncs", plain(job.Setup)},
	{"cronjob", "", "cronjob-controller", "cronjob", "concurrent-cron-job-syncs", plain(cronjob.Setup)},
	{"ttl-after-finished", "", "ttl-after-finished-controller", "ttl_jobs_to_delete", "concurrent-ttl-after-finished-syncs", plain(ttlafterfinished.Setup)},
	{"horizontal-pod-autoscaler", "horizontalpodautoscaling", "horizontal-pod-autoscaler", "horizontalpodautoscaler", "concurrent-horizontal-pod-autoscaler-syncs",
		func(c *loop.Controller, config *Config) { autoscaler.Setup(c, config.Autoscaler) }},
	{"disruption", "", "disruption-controller", "disruption", "", plain(disruption.Setup)},
	{"config-restart", "", "config-restart-controller", "config_restart", "",
		func(c *loop.Controller, config *Config) { configrestart.Setup(c, config.DigestKey) }},

	// Clean-up
	{"resourcequota", "", "resourcequota-controller", "resourcequota_primary", "concurrent-resource-quota-syncs", plain(resourcequota.Setup)},
	{"garbage-collector", "garbagecollector", "generic-garbage-collector", "garbage_collector_attempt_to_delete", "concurrent-gc-syncs", plain(garbagecollector.Setup)},
	{"namespace", "", "namespace-controller", "namespace", "concurrent-namespace-syncs", plain(namespace.Setup)},
	{"pod-garbage-collector", "podgc", "pod-garbage-collector", "orphaned_pods_nodes", "",
		func(c *loop.Controller, config *Config) { podgc.Setup(c, config.TerminatedPods) }},

	// Nodes
	{"node-ipam", "nodeipam", "node-controller", "cidrallocator_node", "",
		func(c *loop.Controller, config *Config) { nodeipam.Setup(c, config.PodPools, config.ServiceRanges) }},
	{"node-lifecycle", "nodelifecycle", "node-controller", "node_lifecycle_controller", "",
		func(c *loop.Controller, config *Config) { nodelifecycle.Setup(c, config.Nodes) }},
	{"taint-eviction", "", "node-controller", "noexec_taint_pod", "",
		func(c *loop.Controller, config *Config) {
			tainteviction.Setup(c, config.Nodes.GracePeriod+2*config.Nodes.MonitorPeriod)
		}},

	// Services
	{"endpointslice", "", "endpointslice-controller", "endpoint_slice", "concurrent-service-endpoint-syncs",
		func(c *loop.Controller, config *Config) { endpointslice.Setup(c, config.MaxEndpointsPerSlice) }},
	{"endpoints", "endpoint", "endpoint-controller", "endpoint", "concurrent-endpoint-syncs", plain(endpoints.Setup)},
	{"endpointslice-mirroring", "endpointslicemirroring", "endpointslicemirroring-controller", "endpoint_slice_mirroring", "mirroring-concurrent-service-endpoint-syncs",
		func(c *loop.Controller, config *Config) { mirroring.Setup(c, config.MaxMirroredAddresses) }},
	{"service-cidr", "", "service-cidrs-controller", "ipaddresses", "", plain(servicecidr.Setup)},

	// Storage
	{"persistentvolume-binder", "", "persistent-volume-binder", "claims", "",
		func(c *loop.Controller, config *Config) { volumebinder.Setup(c, config.Provision) }},
	{"persistentvolume-expander", "", "expand-controller", "volume_expand", "", plain(volumebinder.SetupExpander)},
	{"persistentvolume-attach-detach", "attachdetach", "attachdetach-controller", "pvcs", "",
		func(c *loop.Controller, config *Config) { attachdetach.Setup(c, !config.NeverForceDetach) }},
	{"persistentvolumeclaim-protection", "pvc-protection", "pvc-protection-controller", "pvcprotection", "", plain(volumeprotection.SetupClaims)},
	{"persistentvolume-protection", "pv-protection", "pv-protection-controller", "pvprotection", "", plain(volumeprotection.SetupVolumes)},
	{"volumeattributesclass-protection", "", "volumeattributesclass-protection-controller", "vacprotection", "", plain(volumeprotection.SetupAttributeClasses)},
	{"node-folder", "", "node-folder-controller", "node_folder", "", plain(nodefolder.Setup)},
	{"ephemeral-volume", "", "ephemeral-volume-controller", "ephemeral_volume", "concurrent-ephemeralvolume-syncs", plain(ephemeral.Setup)},

	// Identity
	{"serviceaccount", "", "service-account-controller", "serviceaccount", "", plain(serviceaccount.Setup)},
	{"serviceaccount-token", "", "", "serviceaccount_tokens_secret", "concurrent-serviceaccount-token-syncs",
		func(c *loop.Controller, config *Config) {
			serviceaccount.SetupTokens(c, config.TokenSigner, config.RootCA)
		}},
	{"root-ca-certificate-publisher", "root-ca-cert-publisher", "root-ca-cert-publisher", "root_ca_cert_publisher", "",
		func(c *loop.Controller, config *Config) { rootca.Setup(c, config.RootCA) }},
	{"certificatesigningrequest-approving", "csrapproving", "certificate-controller", "certificate_approve", "",
		func(c *loop.Controller, config *Config) { csr.SetupApprover(c, config.ServiceRanges) }},
	{"certificatesigningrequest-signing", "csrsigning", "certificate-controller", "certificate", "",
		func(c *loop.Controller, config *Config) {
			csr.SetupSigner(c, config.Authorities, config.CertificateLifetime)
		}},
	{"certificatesigningrequest-cleaner", "csrcleaner", "certificate-controller", "certificate_clean", "", plain(csr.SetupCleaner)},
	{"bootstrap-signer", "bootstrapsigner", "bootstrap-signer", "bootstrap_signer_queue", "", plain(bootstraptoken.SetupSigner)},
	{"token-cleaner", "tokencleaner", "token-cleaner", "token_cleaner", "", plain(bootstraptoken.SetupCleaner)},
	{"clusterrole-aggregation", "", "clusterrole-aggregation-controller", "ClusterRoleAggregator", "", plain(clusterrole.Setup)},
}

// Lacks says which flag a controller cannot run without, or nothing if it has what it needs.
func (config *Config) Lacks(e Entry) string {
	switch {
	case e.Name == "node-ipam" && len(config.PodPools) == 0:
		return "--allocate-node-cidrs"
	case e.Name == "serviceaccount-token" && config.TokenSigner == nil, e.Name == "config-restart" && len(config.DigestKey) == 0:
		return "--service-account-private-key-file"
	case e.Name == "root-ca-certificate-publisher" && len(config.RootCA) == 0:
		return "--root-ca-file"
	case e.Name == "certificatesigningrequest-signing" && len(config.Authorities) == 0:
		return "--cluster-signing-cert-file"
	}
	return ""
}
