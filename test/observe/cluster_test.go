//go:build slow

package observe

import (
	"crypto/x509"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

var planes = []string{"cp1", "cp2", "cp3"}

// TestHACluster has everything share one cluster. Its last steps break that for good.
func TestHACluster(t *testing.T) {
	c := localcluster.Up(t, localcluster.Options{
		Workers: 1, ControlPlanes: 3,
		// A kubelet has the metrics of a serving certificate only if the cluster signs it.
		Config: "{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, serverTLSBootstrap: true}",
	})
	a := admin{t, c.Kubeconfig, c.Client(t), "default"}
	step := func(name string, run func(admin)) {
		t.Run(name, func(t *testing.T) {
			a := a
			a.t = t
			run(a)
		})
	}
	step("healthy", seesEverything)
	p := startPrometheus(a, c)
	step("objects", func(a admin) { a.inject(objectFaults) })
	step("a cordon", func(a admin) {
		a.kubectl("cordon", "w1")
		defer a.kubectl("uncordon", "w1")
		a.why("node/w1", "Cordoned", "kubectl uncordon w1")
	})
	step("a kubelet's profile and log level", func(a admin) {
		const debug = "/api/v1/nodes/w1/proxy/debug/"
		if profile := a.kubectl("get", "--raw", debug+"pprof/goroutine?debug=1"); !strings.HasPrefix(profile, "goroutine profile") {
			a.t.Errorf("the profile is %.200q", profile)
		}
		if out, err := a.try("1\n", "replace", "--raw", debug+"flags/v", "-f", "-"); err != nil || out != "verbosity is now 1" {
			a.t.Errorf("setting the level: %q, %v", out, err)
		}
	})
	step("pods", func(a admin) {
		for _, f := range nodeFaults {
			a.t.Run(f.name, func(t *testing.T) {
				t.Parallel()
				f.inject(a.in(t))
			})
		}
	})
	step("prometheus", p.check)
	step("healthy again", func(a admin) {
		names := strings.Fields(a.kubectl("get", "namespaces", "-o", "name"))
		a.kubectl(append([]string{"delete", "--wait=false"}, slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, "namespace/a") })...)...)
		a.healthy()
	})
	for _, f := range controlPlaneFaults(c) {
		step(f.name, f.inject)
	}
}

func seesEverything(a admin) {
	r := a.healthy()
	text, err := localcluster.Run(a.kermoadm("doctor"))
	a.t.Log("\n"+text, err)
	want := map[string]int{"etcd": 3, "kube-apiserver": 3, "kube-controller-manager": 3, "kube-scheduler": 3, "kermo-etcd-ops": 3, "kubelet": 4, "kube-proxy": 4, "kermo-netd": 4}
	for _, row := range r.Components {
		elects := slices.Contains([]string{"etcd", "kube-controller-manager", "kube-scheduler"}, row.Kind)
		if row.Up != want[row.Kind] || row.Total != row.Up || len(row.Versions) != 1 || elects && !slices.Contains(planes, row.Leader) {
			a.t.Errorf("doctor says %+v", row)
		}
	}
	if len(r.Components) != len(want) || len(r.Notes) > 0 {
		a.t.Errorf("doctor has missed something: %+v", r)
	}
	for _, subject := range []string{"Certificates", "Nodes", "etcd", "Backups", "API clients", "Webhooks", "Aggregated APIs", "Queues", "Pods", "Services", "Conntrack"} {
		if !strings.Contains(text, "\n"+subject+"  ") {
			a.t.Errorf("doctor says nothing of %s", subject)
		}
	}
}

// nodeFaults need a kubelet.
var nodeFaults = []fault{
	{"an image that cannot be pulled", func(a admin) {
		a.apply(workload("Deployment", "web", "containers: [{name: main, image: 'localhost:1/absent:1'}]"))
		a.why("deployment/web", "ImagePull", "localhost:1/absent:1 cannot be pulled", "connection refused", "Pod web-")
		a.doctor("ImagePull", "localhost:1/absent:1")
		text, err := localcluster.Run(a.kermoadm("why", "-n", a.namespace, "deployment/web"))
		if a.t.Log("\n" + text); err != nil || !strings.Contains(text, "\nCause: the image localhost:1/absent:1 cannot be pulled\n") {
			a.t.Errorf("the answer for people lacks the cause: %v", err)
		}
	}},
	{"a readiness probe", func(a admin) {
		a.apply(service("web", "web", "8080") + workload("Deployment", "web",
			"containers: [{name: main, image: DEMO, args: [serve, -ready-file, /absent], readinessProbe: {httpGet: {path: /healthz, port: 8080}, periodSeconds: 2}}]"))
		a.why("service/web", "Probe", "the readiness probe of container main fails", "503")
	}},
	{"a liveness probe", func(a admin) {
		a.apply(workload("DaemonSet", "agent", "containers: [{name: main, image: DEMO, livenessProbe: {tcpSocket: {port: 9}, periodSeconds: 1, failureThreshold: 1}}]"))
		a.why("daemonset/agent", "Probe", "the liveness probe of container main fails", "port 9")
	}},
	{"a crash", func(a admin) {
		a.apply(workload("Job", "once", "containers: [{name: main, image: DEMO, args: [exit, '3']}]"))
		a.why("job/once", "Crash", "exits with status 3", "log: exiting with 3")
	}},
	{"a missing ConfigMap", func(a admin) {
		a.apply(workload("StatefulSet", "env", "containers: [{name: main, image: DEMO, envFrom: [{configMapRef: {name: settings}}]}]") +
			workload("StatefulSet", "files", "containers: [{name: main, image: DEMO, volumeMounts: [{name: v, mountPath: /v}]}], volumes: [{name: v, secret: {secretName: keys}}]"))
		a.why("pod/env-0", "ContainerConfig", "settings", "not found")
		a.why("pod/files-0", "Mount", "keys", "not found")
	}},
	{"a wrong target port", func(a admin) {
		a.apply(service("web", "web", "https") + workload("Deployment", "web", "containers: [{name: main, image: DEMO, ports: [{name: http, containerPort: 8080}]}]"))
		a.why("service/web", "TargetPort", "port named https", "http 8080/TCP")
	}},
	{"an eviction", func(a admin) {
		a.apply(workload("Job", "hoard", "containers: [{name: main, image: DEMO, resources: {limits: {ephemeral-storage: '1'}}}]"))
		a.why("job/hoard", "Evicted", "limit")
	}},
}

// edit changes a static pod's manifest on a node.
func edit(t *testing.T, c *localcluster.Cluster, node, component, old, replacement string) {
	t.Helper()
	path := c.OnDisk(node, "/etc/kubernetes/manifests/"+component+".yaml")
	text, err := os.ReadFile(path)
	harness.Must(t, err)
	if !strings.Contains(string(text), old) {
		t.Fatalf("%s lacks %q", path, old)
	}
	// Through the node's own mounts, so that its kubelet is told.
	write := c.LocalCommand(t, "exec", node, "--", "tee", "/etc/kubernetes/manifests/"+component+".yaml")
	write.Stdin = strings.NewReader(strings.Replace(string(text), old, replacement, 1))
	_, err = localcluster.Run(write)
	harness.Must(t, err)
}

func controlPlaneFaults(c *localcluster.Cluster) []fault {
	onCP1 := func(a admin) func() *exec.Cmd {
		return func() *exec.Cmd {
			return c.LocalCommand(a.t, "exec", append([]string{"cp1", "--", "kermoadm", "--kubeconfig=/etc/kubernetes/admin.conf"}, doctorArgs...)...)
		}
	}
	return []fault{
		{"a certificate near its end", func(a admin) {
			// Of another CA, so that nothing renews it.
			pair := harness.NewCA(a.t, "other").Issue(a.t, &x509.Certificate{NotBefore: time.Now().AddDate(-1, 0, 0), NotAfter: time.Now().Add(30 * time.Hour)})
			pair.Write(a.t, c.OnDisk("cp2", "/etc/kubernetes/pki/front-proxy-client"))
			a.doctor("Certificate", "fault", "front-proxy-client.crt on cp2 expires in")
		}},
		{"a bad flag", func(a admin) {
			edit(a.t, c, "cp2", "kube-scheduler", "--leader-elect=true", "--leader-elekt=true")
			a.doctor("ComponentDown", "fault", "kube-scheduler on cp2", "unknown flag: --leader-elekt")
		}},
		{"a lost manifest", func(a admin) {
			c.Exec(a.t, "cp3", "rm", "/etc/kubernetes/manifests/kube-controller-manager.yaml")
			a.doctor("ComponentMissing", "fault", "kube-controller-manager on cp3 is missing")
		}},
		{"backups that fail", func(a admin) {
			for _, node := range planes {
				edit(a.t, c, node, "kermo-etcd-ops", "--snapshot-dir=/var/lib/kermo/etcd-snapshots", "--snapshot-dir=/dev/null/snapshots")
			}
			a.doctor("EtcdTask", "fault", "the snapshot task", "not a directory")
		}},
		{"a node that is off", func(a admin) {
			c.Local(a.t, "stop", "cp3")
			a.doctor("NodeSilent", "fault", "the kubelet of node cp3 has stopped reporting")
			a.doctor("EtcdMembers", "fault", "etcd has 2 of 3 members, and can lose 0 more", "out: cp3")
			a.why("node/cp3", "NodeSilent", "its last heartbeat was")
		}},
		{"no quorum", func(a admin) {
			c.Local(a.t, "stop", "cp2")
			a.finds(onCP1(a), "EtcdQuorum", "fault", "the member on cp1 has no leader")
		}},
		{"no etcd", func(a admin) {
			edit(a.t, c, "cp1", "etcd", "/etc/kubernetes/pki/etcd/peer.key", "/etc/kubernetes/pki/etcd/absent.key")
			a.finds(onCP1(a), "ComponentDown", "fault", "etcd on cp1 is down", "absent.key")
		}},
	}
}
