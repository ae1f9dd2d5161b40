package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

// fingerprint holds what a repeated command must leave alone.
func (c cluster) fingerprint(t *testing.T) []string {
	lines := strings.Split(c.Kubectl(t, "get", "pods,configmaps,daemonsets,deployments", "-A",
		"-o=custom-columns=:.metadata.name,:.metadata.uid,:.metadata.generation,:.status.containerStatuses[0].containerID"), "\n")
	trees := []string{c.Kubeconfig, filepath.Join(c.Dir, "cluster.json"), filepath.Join(c.Dir, "programs")}
	for _, node := range []string{"cp1", "w1", "w2"} {
		lines = append(lines, c.Proc(t, node))
		trees = append(trees, c.OnDisk(node, "/etc/kubernetes"), c.OnDisk(node, "/var/lib/kubelet/config.yaml"), c.Log(node, "init.log"))
	}
	for _, tree := range trees {
		harness.Must(t, filepath.WalkDir(tree, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() {
				return err
			}
			info, err := entry.Info()
			if err == nil {
				lines = append(lines, fmt.Sprint(path, info.ModTime()))
			}
			return err
		}))
	}
	return lines
}

func (c cluster) repeatsChangeNothing(t *testing.T) {
	// The pods of the rollout before this step may still be leaving.
	harness.Eventually(t, "no pod is terminating", func() error {
		if pods := c.Kubectl(t, "get", "pods", "-o=name"); strings.Count(pods, "pod/") != 3 {
			return errors.New(pods)
		}
		return nil
	})
	before, secrets := c.fingerprint(t), c.Kubectl(t, "get", "secrets", "-A", "-o=name")
	mustContain(t, c.Local(t, "up"), "export KUBECONFIG='"+c.Kubeconfig+"'")
	if after := c.Kubectl(t, "get", "secrets", "-A", "-o=name"); after != secrets {
		t.Errorf("up changed the Secrets from\n%s\nto\n%s", secrets, after)
	}
	c.Exec(t, "cp1", "kermoadm", "init", "--config=/etc/kermo/init.yaml")
	c.Exec(t, "w1", strings.Fields(c.Exec(t, "cp1", "kermoadm", "token", "create", "--print-join-command"))...)
	_, err := localcluster.Run(c.LocalCommand(t, "up", "--workers=1"))
	mustFail(t, err, "can only gain workers")
	if diff := cmp.Diff(before, c.fingerprint(t)); diff != "" {
		t.Errorf("changed (-before +after):\n%s", diff)
	}
}

func (c cluster) loadedImageRuns(t *testing.T) {
	const image = "example.test/loaded:1"
	archive := filepath.Join(t.TempDir(), "image.tar")
	_, err := localcluster.Run(exec.Command(harness.Bin(t, "mkimage"), "-o", archive, "-name", image, "-alias", "loaded", harness.Bin(t, "demo")))
	harness.Must(t, err)
	c.Local(t, "load", archive)
	for node := range nodeAddresses {
		mustContain(t, c.Exec(t, node, "ctr", "images", "list", "-q"), image)
	}
	mustContain(t, c.runPod(t, "loaded", image, "echo", "it runs"), "it runs")

	_, err = localcluster.Run(c.LocalCommand(t, "load", example(t)))
	mustFail(t, err, "loading "+example(t))
}

func (c cluster) execIsTransparent(t *testing.T) {
	// With --dir after the node, and no dashes before the command.
	command := exec.Command(harness.Bin(t, "kermoadm"), "local", "exec", "w2", "--dir", c.Dir, "sh", "-c", "cat - /proc/sys/kernel/hostname; exit 7")
	command.Stdin = strings.NewReader("this is ")
	if out, _ := localcluster.Run(command); out != "this is w2" || command.ProcessState.ExitCode() != 7 {
		t.Errorf("the output is %q and the status %d", out, command.ProcessState.ExitCode())
	}
	c.Exec(t, "w1", "touch", "/root/only-here")
	_, err := c.TryExec(t, "w2", "ls", "/root/only-here")
	mustFail(t, err, "No such file")
	_, err = c.TryExec(t, "w1", "touch", "/usr/the-hosts")
	mustFail(t, err, "Read-only")
	_, err = c.TryExec(t, "w3", "true")
	mustFail(t, err, "the nodes are cp1, w1, w2")
}

func cgroupsNamed(t *testing.T, name string) (found []string) {
	harness.Must(t, filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Name() == name {
			found = append(found, path)
		}
		return nil // other groups may vanish under the walk
	}))
	return found
}

// cgroup returns the name of a running cluster's.
func (c cluster) cgroup(t *testing.T) string {
	membership, err := os.ReadFile(c.Proc(t, "cp1") + "/cgroup")
	harness.Must(t, err)
	group := regexp.MustCompile(`kermo-[0-9a-f]{12}[^/]*`).FindString(string(membership))
	if len(cgroupsNamed(t, group)) == 0 {
		t.Fatalf("the node is in no cgroup of the cluster's:\n%s", membership)
	}
	return group
}

func (c cluster) downSparesWhatIsNotItsOwn(t *testing.T) {
	state, err := os.ReadFile(filepath.Join(c.Dir, "cluster.json"))
	harness.Must(t, err)
	copied := &localcluster.Cluster{Dir: t.TempDir()}
	harness.WriteFile(t, filepath.Join(copied.Dir, "cluster.json"), state)
	copied.Local(t, "down")
	c.Exec(t, "w1", "true")

	moved := &localcluster.Cluster{Dir: c.Dir + " moved"}
	harness.Must(t, os.Rename(c.Dir, moved.Dir))
	c.Local(t, "down")
	moved.Exec(t, "w1", "true")
	harness.Must(t, os.Rename(moved.Dir, c.Dir))

	data := harness.WriteFile(t, filepath.Join(t.TempDir(), "data"), "precious")
	shared := c.OnDisk("w1", "/root")
	harness.Must(t, unix.Mount(filepath.Dir(data), shared, "", unix.MS_BIND, ""))
	_, err = localcluster.Run(c.LocalCommand(t, "down"))
	harness.Must(t, unix.Unmount(shared, 0))
	mustFail(t, err, "something is mounted at "+shared)
	_, err = os.Stat(data)
	harness.Must(t, err)
	c.Exec(t, "w1", "true")
}

// The suite has a network and a process table to itself, so whatever is in them is the cluster's.
func (c cluster) downLeavesNothing(t *testing.T) {
	group := c.cgroup(t)
	mine := harness.WriteFile(t, filepath.Join(c.Dir, "notes.txt"), "not the cluster's")
	harness.Must(t, os.RemoveAll(filepath.Join(c.Dir, "kubectl-cache"))) // the harness put it there
	c.Local(t, "down")

	if left := cgroupsNamed(t, group); len(left) > 0 {
		t.Errorf("cgroups are left: %v", left)
	}
	commands, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range commands {
		if command, _ := os.ReadFile(path); len(command) > 0 && !strings.HasPrefix(string(command), os.Args[0]) {
			t.Errorf("a process is left: %q", command)
		}
	}
	if mounts, err := os.ReadFile("/proc/self/mountinfo"); err != nil || strings.Contains(string(mounts), filepath.Dir(c.Dir)) {
		t.Errorf("mounts are left (error %v):\n%s", err, mounts)
	}
	if links, err := net.Interfaces(); err != nil || len(links) != linksAtStart {
		t.Errorf("links are left (error %v): %v", err, links)
	}
	if rules, err := localcluster.Run(exec.Command("nft", "list", "ruleset")); err != nil || rules != "" {
		t.Errorf("rules are left (error %v):\n%s", err, rules)
	}
	if left, _ := filepath.Glob(c.Dir + "/*"); len(left) != 1 || left[0] != mine {
		t.Errorf("the folder holds %v, want only %s", left, mine)
	}
	mustContain(t, c.Local(t, "down"), "there is no local cluster")
}

// Some kernels give every namespace tunnel devices beside the loopback.
var linksAtStart = func() int {
	links, _ := net.Interfaces()
	return len(links)
}()

func TestDryRunShowsTheClusterAndWritesNothing(t *testing.T) {
	certificates := filepath.Join(t.TempDir(), "pki")
	dryRun := func(flags ...string) (string, error) {
		return localcluster.Run(exec.Command(harness.Bin(t, "kermoadm"), append([]string{"init", "--dry-run", "--cert-dir", certificates,
			"--node-name=cp1", "--apiserver-advertise-address", harness.HostIP, "--pod-network-cidr=10.244.0.0/16",
			"--ignore-preflight-errors=Swap,DirAvailable--var-lib-etcd"}, flags...)...))
	}
	out, err := dryRun("--service-cidr=10.50.0.0/24")
	harness.Must(t, err)
	mustContain(t, out, "/etc/kubernetes/manifests/kube-apiserver.yaml", "--client-ca-file="+certificates, "name: kermo-netd", `clusterIP: "10.50.0.10"`)
	if _, err := os.Stat(certificates); err == nil {
		t.Error("it wrote certificates")
	}
	_, err = dryRun("--apiserver-advertise-address=198.51.100.1")
	mustFail(t, err, "[AdvertiseAddress] 198.51.100.1 is not an address of this host")
}

func TestBadInputToUpLeavesNothing(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "cluster")
	c := cluster{&localcluster.Cluster{Dir: dir}}
	typo := harness.WriteFile(t, filepath.Join(t.TempDir(), "typo.yaml"), "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\napiSever: {}\n")
	for flag, complaint := range map[string]string{
		"--workers=-1":         "--workers must be",
		"--control-planes=0":   "--control-planes must be",
		"--overrides=/nowhere": "reading --overrides /nowhere",
		"--config=" + typo:     "apiSever",
	} {
		_, err := localcluster.Run(c.LocalCommand(t, "up", "--offline", flag))
		mustFail(t, err, complaint)
		if _, err := os.Stat(dir); err == nil {
			t.Fatalf("%s left the folder behind", flag)
		}
	}

	theirs := harness.WriteFile(t, filepath.Join(dir, "kubeconfig"), "someone else's")
	_, err := localcluster.Run(c.LocalCommand(t, "up", "--offline"))
	mustFail(t, err, theirs+" is in the way")
	c.Local(t, "down")
	if data, err := os.ReadFile(theirs); err != nil || string(data) != "someone else's" {
		t.Errorf("the file now holds %q (error %v)", data, err)
	}
}
