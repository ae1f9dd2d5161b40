// Package stored shows that this build opens what every release has stored.
//
// testdata/VERSION.tar.gz is the disk of a one-node cluster of that version after a power cut: etcd's data, the
// kubelet's state, volumes, certificates, configuration and a backup. Its keys belong to nothing else. A new
// version adds its own with `go test ./test/stored -write`; the older ones never change.
package stored

import (
	"errors"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"kermo.dev/staging/version"
	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

var write = flag.Bool("write", false, "make this version's fixture, if there is none")

func TestMain(m *testing.M) { harness.Main(m) }

const (
	suffix = ".tar.gz"
	// Files on the node.
	inventoryFile, backupFile, keyFile = "/root/inventory.txt", "/root/backup.age", "/root/key.txt"
)

func TestEveryVersionsDiskOpensWhole(t *testing.T) {
	own := filepath.Join("testdata", version.Kermo+suffix)
	if _, err := os.Stat(own); err != nil && (!*write || !t.Run("writing", func(t *testing.T) { writeFixture(t, own) })) {
		t.Fatalf("%v: make it with -write", err)
	}
	fixtures, err := filepath.Glob("testdata/*" + suffix)
	harness.Must(t, err)
	for _, fixture := range fixtures {
		release := strings.TrimSuffix(filepath.Base(fixture), suffix)
		t.Run(release, func(t *testing.T) { open(t, fixture, release) })
	}
}

func tar(t *testing.T, args ...string) {
	_, err := localcluster.Run(exec.Command("tar", append([]string{"--gzip", "--sparse", "--numeric-owner"}, args...)...))
	harness.Must(t, err)
}

func inventory(t *testing.T, c *localcluster.Cluster) string {
	return c.Kubectl(t, "get", "customresourcedefinitions,notes,secrets,services,statefulsets,controllerrevisions,persistentvolumeclaims,persistentvolumes,pods",
		`-o=jsonpath={range .items[*]}{.kind} {.metadata.name} {.metadata.uid} {.spec} {.data}{"\n"}{end}`)
}

const settings = `apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
apiServer:
  extraArgs: [{name: encryption-provider-config, value: /etc/kubernetes/pki/encryption.yaml}]
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
maxPods: 77
`

const encryption = `apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources: [{resources: [secrets], providers: [{aesgcm: {keys: [{name: one, secret: YSBrZXkgZm9yIGEgdGVzdA==}]}}]}]
`

func writeFixture(t *testing.T, path string) {
	c := localcluster.Up(t, localcluster.Options{Config: settings, Prepare: func(c *localcluster.Cluster) {
		harness.WriteFile(t, c.OnDisk("cp1", "/etc/kubernetes/pki/encryption.yaml"), encryption)
	}})
	objects, err := os.ReadFile("testdata/objects.yaml")
	harness.Must(t, err)
	c.Apply(t, strings.ReplaceAll(string(objects), "IMAGE", localcluster.DemoImage))
	c.Kubectl(t, "rollout", "status", "statefulset/keeper", "--timeout=90s")
	c.Apply(t, "{apiVersion: example.com/v1, kind: Note, metadata: {name: first}, spec: {text: kept}}")
	for _, volume := range []string{"claim", "scratch"} {
		c.Kubectl(t, "exec", "keeper-0", "--", "demo", "write", "/"+volume+"/file", volume)
	}
	c.Exec(t, "cp1", "kermoadm", "backup", backupFile, "--recipient", c.Exec(t, "cp1", "kermoadm", "backup", "keygen", keyFile))
	harness.WriteFile(t, c.OnDisk("cp1", inventoryFile), inventory(t, c))
	c.Local(t, "stop", "cp1")
	// Without the programs, the runtime's data, and the mark that would keep `up` from installing them.
	tar(t, "--create", "--file", path, "--directory", c.OnDisk("cp1", "/"), "--exclude=var/lib/kermo/bin", "--exclude=var/lib/kermo/joined",
		"--exclude=*.sock", "--exclude=*.tmp", "etc/kubernetes", "etc/kermo/init.yaml", "root", "var/lib/etcd", "var/lib/kubelet", "var/lib/kermo")
}

func open(t *testing.T, fixture, release string) {
	// This build's programs run under the image names that the manifests and objects have.
	overrides := t.TempDir()
	for _, name := range []string{
		"etcd", "etcd-ops", "apiserver", "controller-manager", "scheduler", "proxy", "netd", "coredns", "cloud-controller-manager", "demo",
	} {
		harness.WriteFile(t, filepath.Join(overrides, "images", name+".tar"), localcluster.Retagged(t, name, release))
	}
	c := localcluster.Up(t, localcluster.Options{Flags: []string{"--overrides", overrides}, Prepare: func(c *localcluster.Cluster) {
		harness.Must(t, os.MkdirAll(c.OnDisk("cp1", "/"), 0o755))
		tar(t, "--extract", "--file", fixture, "--directory", c.OnDisk("cp1", "/"))
	}})
	harness.Eventually(t, "the pod has its files", func() error {
		files, err := localcluster.Run(c.KubectlCommand(t, "exec", "keeper-0", "--", "demo", "cat", "/claim/file", "/scratch/file", "/login/password"))
		if err == nil && strings.Join(strings.Fields(files), "") != "claimscratchsesame" {
			err = errors.New("they hold " + files)
		}
		return err
	})
	harness.Eventually(t, "the Service answers", func() error {
		_, err := localcluster.Get(c.Transport(t, "cp1"), "http://10.199.0.11:30080")
		return err
	})
	if want, got := c.Exec(t, "cp1", "cat", inventoryFile), inventory(t, c); got != want {
		t.Errorf("the objects were:\n%s\nand are:\n%s", want, got)
	}
	if pods := c.Kubectl(t, "get", "node", "cp1", "-o=jsonpath={.status.capacity.pods}"); pods != "77" {
		t.Errorf("the node takes %s pods, and its configuration says 77", pods)
	}
	c.Exec(t, "cp1", "kermoadm", "backup", "verify", backupFile, "--identity", keyFile)
}
