package nodes

// boot is process 1 of a node. The masks give upstream's kubelet the kernel settings that it wants
// to see, so that it leaves the machine's own alone.
const boot = `
mount -t proc proc /proc
mount -t tmpfs run /run
mount --bind "$1/lib" /var/lib
mount --bind "$1/log" /var/log
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
	kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
	mask=$(mktemp -p /run)
	echo "${setting#*=}" > "$mask"
	mount --bind "$mask" "/proc/sys/${setting%=*}"
done
mount --make-rshared /
echo booted
exec "$2"
`

const containerdConfig = `version = 3
disabled_plugins = ['io.containerd.internal.v1.opt', 'io.containerd.nri.v1.nri']
[debug]
  level = 'warn'
[plugins.'io.containerd.cri.v1.images']
  pinned_images.sandbox = 'localhost/kermo/pause:%[1]s'
  registry.config_path = '%[2]s/registries'
[plugins.'io.containerd.cri.v1.runtime']
  restrict_oom_score_adj = true
  cni.bin_dirs = ['%[3]s/cni']
  cni.conf_dir = '%[2]s/net.d'
  containerd.runtimes.runc.runtime_type = 'io.containerd.runc.v2'
  containerd.runtimes.other.runtime_type = 'io.containerd.runc.v2'
`

const networkConfig = `{"cniVersion": "1.0.0", "name": "test", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.%d.0/24", "routes": [{"dst": "0.0.0.0/0"}]}},
  {"type": "portmap", "capabilities": {"portMappings": true}}
]}`

const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: false}, webhook: {enabled: true}, x509: {clientCAFile: "%[2]s"}}
authorization: {mode: Webhook}
staticPodPath: %[1]s/manifests
resolvConf: %[1]s/resolv.conf
address: %[3]s
healthzBindAddress: %[3]s
cgroupRoot: /%[4]s
clusterDNS: [10.96.0.10]
clusterDomain: cluster.local
evictionHard: {memory.available: 1Mi, nodefs.available: 1Mi}
imageGCHighThresholdPercent: 100
failSwapOn: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
`
