//go:build slow

package etcdops

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

// Paths on the nodes.
const (
	backupFile     = "/root/cluster.age"
	keyFile        = "/root/key.txt"
	encryptionFile = "/etc/kubernetes/pki/encryption.yaml"
)

type wholeCluster struct{ *localcluster.Cluster }

func (c wholeCluster) kermoadm(t *testing.T, node string, args ...string) *exec.Cmd {
	return c.LocalCommand(t, "exec", append([]string{node, "--", "kermoadm"}, args...)...)
}

func (c wholeCluster) restore(t *testing.T, node string, flags ...string) *exec.Cmd {
	return c.kermoadm(t, node, append([]string{"restore", backupFile, "--identity", keyFile}, flags...)...)
}

func (c wholeCluster) read(t *testing.T, node, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(c.OnDisk(node, path))
	harness.Must(t, err)
	return data
}

// backUp takes a backup on cp1, and copies it with its key to other nodes.
func (c wholeCluster) backUp(t *testing.T, others ...string) {
	t.Helper()
	public := c.Exec(t, "cp1", "kermoadm", "backup", "keygen", keyFile)
	says(t, mustRun(t, c.kermoadm(t, "cp1", "backup", backupFile, "--recipient", public)), "/etc/kubernetes/pki/ca.key", "/etc/kubernetes/pki/sa.key")
	for _, node := range others {
		for _, path := range []string{backupFile, keyFile} {
			harness.WriteFile(t, c.OnDisk(node, path), c.read(t, "cp1", path))
		}
	}
}

func (c wholeCluster) awaitKubectl(t *testing.T, node, want string, args ...string) {
	t.Helper()
	harness.Within(t, 3*time.Minute, fmt.Sprint("kubectl ", args, " prints ", want), func() error {
		output, err := c.TryExec(t, node, append([]string{"kubectl", "--request-timeout=10s"}, args...)...)
		if err == nil && !regexp.MustCompile(want).MatchString(output) {
			err = errors.New(output)
		}
		if err != nil {
			time.Sleep(time.Second)
		}
		return err
	})
}

// awaitLog waits until a container of that name says something, on any node.
func (c wholeCluster) awaitLog(t *testing.T, container, want string) {
	t.Helper()
	harness.Eventually(t, container+" logs "+want, func() error {
		paths, err := filepath.Glob(c.Log("*", "pods/kube-system_*/"+container+"/*.log"))
		harness.Must(t, err)
		for _, path := range paths {
			if log, _ := os.ReadFile(path); bytes.Contains(log, []byte(want)) {
				return nil
			}
		}
		return fmt.Errorf("it is not in %v", paths)
	})
}

// awaitServing waits until so many pods of web are ready, and just those answer at its Service.
func (c wholeCluster) awaitServing(t *testing.T, count int) {
	t.Helper()
	api, transport := c.Client(t).CoreV1(), c.Transport(t, "w1")
	harness.Within(t, 3*time.Minute, fmt.Sprint(count, " pods answer"), func() error {
		time.Sleep(300 * time.Millisecond)
		service, err := api.Services("default").Get(t.Context(), "web", metav1.GetOptions{})
		if err != nil {
			return err
		}
		answered := map[string]bool{}
		for range 40 {
			name, err := localcluster.Get(transport, "http://"+service.Spec.ClusterIP+":8080")
			if err != nil {
				return err
			}
			answered[name] = true
		}
		if len(answered) != count {
			return fmt.Errorf("%v answer", answered)
		}
		return nil
	})
}

// running names the node's containers that run, but for etcd's, by pod, container and ID.
func (c wholeCluster) running(t *testing.T, node string) (found []string) {
	t.Helper()
	tasks := c.Exec(t, node, "ctr", "tasks", "list")
	links, err := filepath.Glob(c.Log(node, "containers/*.log"))
	harness.Must(t, err)
	for _, link := range links {
		name := strings.TrimSuffix(filepath.Base(link), ".log")
		if id := name[strings.LastIndex(name, "-")+1:]; regexp.MustCompile(id+` +\d+ +RUNNING`).MatchString(tasks) && !strings.HasPrefix(name, "etcd-") {
			found = append(found, name)
		}
	}
	return found
}

// identities maps every object of the kinds that last to its UID.
func (c wholeCluster) identities(t *testing.T) map[string]string {
	t.Helper()
	all := map[string]string{}
	for line := range strings.Lines(c.Kubectl(t, "get", "-A", "-o", `jsonpath={range .items[*]}{.kind}/{.metadata.namespace}/{.metadata.name} {.metadata.uid}{"\n"}{end}`,
		"namespaces,nodes,pods,services,endpointslices,configmaps,secrets,serviceaccounts,deployments,replicasets,daemonsets,clusterroles,clusterrolebindings,roles,rolebindings")) {
		if name, uid, _ := strings.Cut(strings.TrimSpace(line), " "); !strings.HasPrefix(name, "Pod/kube-system/etcd-") {
			all[name] = uid
		}
	}
	return all
}

// destroyMember overwrites the files of a member, and kills it.
func (c wholeCluster) destroyMember(t *testing.T, node string) {
	t.Helper()
	paths, err := filepath.Glob(c.OnDisk(node, "/var/lib/etcd/member/*/*"))
	harness.Must(t, err)
	for _, path := range paths {
		harness.Must(t, os.Remove(path))
		harness.WriteFile(t, path, bytes.Repeat([]byte("garbage!"), 4096))
	}
	links, err := filepath.Glob(c.Log(node, "containers/etcd-*.log"))
	harness.Must(t, err)
	killed := false
	for _, link := range links {
		_, err := c.TryExec(t, node, "ctr", "tasks", "kill", "--signal=KILL", strings.TrimSuffix(link[strings.LastIndex(link, "-")+1:], ".log"))
		killed = killed || err == nil
	}
	if len(paths) == 0 || !killed {
		t.Fatalf("%s has the files %v and the containers %v", node, paths, links)
	}
}

func (c wholeCluster) runWeb(t *testing.T) {
	t.Helper()
	c.Kubectl(t, "create", "deployment", "web", "--image", localcluster.DemoImage, "--replicas=2")
	c.Kubectl(t, "expose", "deployment", "web", "--port=8080")
	c.awaitServing(t, 2)
}

func TestAClusterOfThreeComesBackUnderItsRunningPods(t *testing.T) {
	c := wholeCluster{localcluster.Up(t, localcluster.Options{Workers: 1, ControlPlanes: 3})}
	planes := []string{"cp1", "cp2", "cp3"}
	c.runWeb(t)
	c.Kubectl(t, "create", "secret", "generic", "kept", "--from-literal=a=b")
	c.awaitKubectl(t, "cp1", "EtcdSnapshotSaved", "get", "events", "--field-selector=reason=EtcdSnapshotSaved")
	objects, containers := c.identities(t), map[string][]string{}
	for _, node := range append(planes, "w1") {
		if containers[node] = c.running(t, node); len(containers[node]) < 4 {
			t.Fatalf("%s runs only %v", node, containers[node])
		}
	}
	c.backUp(t, "cp2", "cp3")
	c.Kubectl(t, "delete", "secret", "kept")
	c.Kubectl(t, "create", "configmap", "lost")

	fails(t, c.restore(t, "cp2"), "first run `kermoadm restore stop`")
	fails(t, c.kermoadm(t, "cp3", "restore", "join", "10.199.0.12"), "first run `kermoadm restore stop`")
	mustRun(t, c.kermoadm(t, "cp2", "restore", "stop"))
	fails(t, c.restore(t, "cp2"), "etcd still runs at", "10.199.0.11", "10.199.0.13")
	harness.Must(t, os.RemoveAll(c.OnDisk("cp2", "/var/lib/etcd/member")))
	for _, node := range []string{"cp1", "cp3"} {
		c.destroyMember(t, node)
	}
	for _, node := range planes {
		mustRun(t, c.kermoadm(t, node, "restore", "stop"))
	}

	// No operator is faster than a lease.
	for _, daemon := range []string{"kube-controller-manager", "cloud-controller-manager", "kube-scheduler"} {
		c.awaitLog(t, daemon, "lost the leader lease")
	}
	says(t, mustRun(t, c.restore(t, "cp2")), "The cluster is restored", "kermoadm restore join https://10.199.0.12:2379")
	fails(t, c.kermoadm(t, "cp1", "restore", backupFile, "--identity", keyFile), "kermoadm restore join https://10.199.0.12:2379")
	for _, node := range []string{"cp1", "cp3"} {
		says(t, mustRun(t, c.kermoadm(t, node, "restore", "join", "10.199.0.12")), "The old data is kept", "is a voting member again")
	}
	const authority = "/etc/kubernetes/pki/front-proxy-ca.key"
	harness.Must(t, os.Remove(c.OnDisk("cp3", authority)))
	says(t, c.Exec(t, "cp3", "kermoadm", "restore", "files", backupFile, "-i", keyFile), "Writing "+authority)
	if !bytes.Equal(c.read(t, "cp3", authority), c.read(t, "cp1", authority)) {
		t.Errorf("%s came back changed", authority)
	}
	says(t, c.Exec(t, "cp3", "kermo-etcd-ops", "status"), "can still survive: 1")
	now := c.identities(t)
	for _, name := range slices.Sorted(maps.Keys(objects)) {
		if now[name] != objects[name] {
			t.Errorf("%s has the UID %q, and had %q", name, now[name], objects[name])
		}
	}
	if len(objects) < 100 || now["ConfigMap/default/lost"] != "" {
		t.Errorf("there were %d objects, and the later ConfigMap has the UID %q", len(objects), now["ConfigMap/default/lost"])
	}

	// A third pod answers only if controllers, scheduler, kubelet and proxy all follow.
	c.Kubectl(t, "scale", "deployment/web", "--replicas=3")
	c.awaitServing(t, 3)
	for node, before := range containers {
		after := c.running(t, node)
		if ended := slices.DeleteFunc(before, func(name string) bool { return slices.Contains(after, name) }); len(ended) > 0 {
			t.Errorf("on %s, these were restarted: %v", node, ended)
		}
	}
}

// encryptSecrets turns encryption at rest on as operators often do: by editing the manifest.
func (c wholeCluster) encryptSecrets(t *testing.T) {
	t.Helper()
	harness.WriteFile(t, c.OnDisk("cp1", encryptionFile), `{apiVersion: apiserver.config.k8s.io/v1, kind: EncryptionConfiguration, resources: [{resources: [secrets],
  providers: [{aesgcm: {keys: [{name: first, secret: b25seS1mb3ItdGhpcy10ZXN0LTAxMjM0NTY3ODlhYmM=}]}}, {identity: {}}]}]}`)
	const manifest, flag = "/etc/kubernetes/manifests/kube-apiserver.yaml", "    - --encryption-provider-config=" + encryptionFile + "\n"
	harness.WriteFile(t, c.OnDisk("cp1", "/root/edited"), strings.Replace(string(c.read(t, "cp1", manifest)), "    - --etcd-cafile", flag+"    - --etcd-cafile", 1))
	c.Exec(t, "cp1", "mv", "/root/edited", manifest)
	c.awaitKubectl(t, "cp1", "(?s)encryption-provider-config.*phase: Running", "get", "-n", "kube-system", "pod/kube-apiserver-cp1", "-o", "yaml")
	harness.Eventually(t, "a Secret is written", func() error {
		secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "kept"}, StringData: map[string]string{"password": "open-sesame"}}
		_, err := c.Client(t).CoreV1().Secrets("default").Create(t.Context(), secret, metav1.CreateOptions{})
		return err
	})
}

func TestAClusterComesBackOnANewHost(t *testing.T) {
	c := wholeCluster{localcluster.Up(t, localcluster.Options{Workers: 2})}
	c.Kubectl(t, "drain", "w2", "--ignore-daemonsets")
	c.Exec(t, "w2", "kermoadm", "reset", "--force")
	c.Kubectl(t, "delete", "node", "w2")
	c.encryptSecrets(t)
	c.runWeb(t)
	c.backUp(t, "w1", "w2")
	good := c.read(t, "cp1", backupFile)
	says(t, c.Exec(t, "w2", "kermoadm", "backup", "verify", backupFile, "-i", keyFile, "--save-snapshot=/root/etcd.db"), "is whole", encryptionFile)
	if plain := c.read(t, "w2", "/root/etcd.db"); bytes.Contains(plain, []byte("open-sesame")) || !bytes.Contains(plain, []byte("k8s:enc:aesgcm")) || bytes.Contains(good, []byte("/registry/")) {
		t.Error("the Secret or the backup is not encrypted")
	}

	t.Run("a backup that fails keeps the last one", func(t *testing.T) {
		public := c.Exec(t, "cp1", "kermoadm", "backup", "keygen", "/root/other.txt")
		fails(t, c.kermoadm(t, "cp1", "backup", backupFile), "needs a --recipient")
		fails(t, c.kermoadm(t, "w1", "backup", backupFile, "-r", public), "control-plane host")
		c.Exec(t, "cp1", "sh", "-c", "mkdir /root/small && mount -t tmpfs -o size=64k tmpfs /root/small && echo old > /root/small/backup")
		fails(t, c.kermoadm(t, "cp1", "backup", "/root/small/backup", "-r", public), "no space left")
		if left := c.Exec(t, "cp1", "sh", "-c", "ls -A /root/small /var/lib/kermo/backup-work | grep -v :; cat /root/small/backup"); !slices.Equal(strings.Fields(left), []string{"backup", "old"}) {
			t.Errorf("it left %q", left)
		}
		fails(t, c.kermoadm(t, "cp1", "restore", backupFile, "-i", "/root/other.txt"), "was not encrypted to the key")
	})
	t.Run("a restore that is refused changes nothing", func(t *testing.T) {
		fails(t, c.restore(t, "w1"), "this host is a worker")
		fails(t, c.restore(t, "w2"), "etcd still runs at https://10.199.0.11:2379")
		flipped := slices.Clone(good)
		flipped[len(good)/2] ^= 1
		for _, bad := range [][]byte{flipped, good[:len(good)-1]} {
			harness.WriteFile(t, c.OnDisk("w2", "/root/bad.age"), bad)
			fails(t, c.kermoadm(t, "w2", "restore", "/root/bad.age", "-i", keyFile), "damaged or cut short")
		}
		harness.WriteFile(t, c.OnDisk("w2", encryptionFile), "of another cluster")
		fails(t, c.restore(t, "w2"), "differ from the backup's", encryptionFile)
		harness.Must(t, os.Remove(c.OnDisk("w2", encryptionFile)))
		if left := slices.Concat(names(t, c.OnDisk("w2", "/etc/kubernetes/pki")), names(t, c.OnDisk("w2", "/var/lib/etcd"))); len(left) > 0 {
			t.Errorf("it left %v", left)
		}
	})

	// What was written after the backup comes from a later snapshot.
	c.Kubectl(t, "create", "configmap", "later")
	c.Exec(t, "cp1", "kermo-etcd-ops", "snapshot", "save", "/root/later.db")
	harness.WriteFile(t, c.OnDisk("w2", "/root/later.db"), c.read(t, "cp1", "/root/later.db"))
	pods := slices.DeleteFunc(c.running(t, "w1"), func(name string) bool { return !strings.HasPrefix(name, "web-") })
	c.Local(t, "stop", "cp1")

	// The power fails in the middle of the restore.
	interrupted := c.restore(t, "w2", "--snapshot=/root/later.db")
	harness.Must(t, interrupted.Start())
	harness.Eventually(t, "the restore has begun to write", func() error {
		_, err := os.Stat(c.OnDisk("w2", "/var/lib/etcd/member"))
		return err
	})
	c.Local(t, "stop", "w2")
	if interrupted.Wait() == nil {
		t.Fatal("the restore was not interrupted")
	}
	c.Local(t, "start", "w2")
	says(t, mustRun(t, c.restore(t, "w2", "--snapshot=/root/later.db")), "The cluster is restored", "The API has moved")
	c.awaitKubectl(t, "w2", "^open-sesame$", "get", "secret/kept", "-o", "go-template={{.data.password | base64decode}}")
	c.awaitKubectl(t, "w2", "later", "get", "configmap/later")
	c.Exec(t, "w2", "kubectl", "delete", "node", "cp1")

	log, err := os.ReadFile(c.Log("w1", "init.log"))
	harness.Must(t, err)
	starts := regexp.MustCompile(`kermo-kubelet started as process (\d+)`).FindAllSubmatch(log, -1)
	c.Exec(t, "w1", "sh", "-c", "sed -i s/10.199.0.11:/10.199.0.102:/ /etc/kubernetes/kubelet.conf && kill "+string(starts[len(starts)-1][1]))
	c.Exec(t, "w2", "kubectl", "scale", "deployment/web", "--replicas=3")
	c.awaitKubectl(t, "w2", "3/3", "get", "deployment/web")
	c.awaitKubectl(t, "w2", `(?s)^(\S+ +1/1 +Running[^\n]*\n?){4}$`, "get", "pods", "-n", "kube-system", "--no-headers", "-l", "k8s-app in (kube-proxy,kermo-netd)")
	url := "http://" + c.Exec(t, "w2", "kubectl", "get", "service/web", "-o", "jsonpath={.spec.clusterIP}") + ":8080"
	harness.Eventually(t, "the new host reaches the old pods", func() error {
		_, err := localcluster.Get(c.Transport(t, "w2"), url)
		return err
	})
	after := c.running(t, "w1")
	if len(pods) != 2 || !slices.Contains(after, pods[0]) || !slices.Contains(after, pods[1]) {
		t.Errorf("w1 ran %v, and runs %v", pods, after)
	}
}

func TestAControlPlaneOfUnitsIsRolledBackTwice(t *testing.T) {
	c := wholeCluster{localcluster.Up(t, localcluster.Options{Config: "{apiVersion: kermoadm.kermo.dev/v1alpha1, kind: KermoConfiguration, runAs: systemd}"})}
	c.backUp(t)
	says(t, c.Exec(t, "cp1", "kermo-etcd-ops", "status"), "healthy") // with no manifest to find etcd by
	c.awaitKubectl(t, "cp1", "EtcdSnapshotSaved", "describe", "node", "cp1")
	fails(t, c.kermoadm(t, "cp1", "restore", "cancel"), "not stopped")
	c.Kubectl(t, "create", "deployment", "later", "--image", localcluster.DemoImage)
	mustRun(t, c.kermoadm(t, "cp1", "restore", "stop"))
	mustRun(t, c.kermoadm(t, "cp1", "restore", "cancel"))
	for range 2 {
		c.awaitKubectl(t, "cp1", "1/1", "get", "deployment/later")
		mustRun(t, c.kermoadm(t, "cp1", "restore", "stop"))
		mustRun(t, c.restore(t, "cp1"))
		harness.Eventually(t, "the kubelet ends the pod that the backup lacks", func() error {
			if running := fmt.Sprint(c.running(t, "cp1")); strings.Contains(running, "later-") {
				return errors.New(running)
			}
			return nil
		})
		c.Kubectl(t, "create", "deployment", "later", "--image", localcluster.DemoImage)
	}
	c.awaitKubectl(t, "cp1", "1/1", "get", "deployment/later")
}
