// Package localcluster runs whole clusters for tests, through `kermoadm local` and real kubectl.
//
// The suite calls harness.Main, whose namespaces then play the host. KERMO_PEER swaps daemons for
// upstream's, as it does in the harness:
//
//	c := localcluster.Up(t, localcluster.Options{Workers: 2})
//	c.Kubectl(t, "get", "nodes")
//	c.Local(t, "stop", "w1")
//
// The cluster is removed when the test ends. If that failed, the end of each log is printed first.
// KERMO_LOGS names a folder in which to keep them whole.
package localcluster

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"kermo.dev/staging/version"
	"kermo.dev/test/internal/harness"
)

// DemoImage is the all-purpose workload, which every node has.
const DemoImage = "localhost/kermo/demo:" + version.Kermo

// Options shape a cluster.
type Options struct {
	// ControlPlanes is 1 unless it is set.
	ControlPlanes, Workers int
	// Uplink lets the nodes reach the suite's own network, such as harness.HostIP.
	Uplink bool
	// Config is a configuration file for `kermoadm init`.
	Config string
	// Upstream names daemons to take from upstream, beside those in KERMO_PEER.
	Upstream []string
	// Flags are more flags for `local up`.
	Flags []string
	// Prepare is called before anything runs, as to give the nodes their disks.
	Prepare func(*Cluster)
}

// Cluster is a running local cluster.
type Cluster struct {
	Dir        string
	Kubeconfig string

	inits sync.Map // a node, to the /proc folder in which it was last found
}

// Up starts a cluster, and returns when it is ready for pods.
func Up(t testing.TB, options Options) *Cluster {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "a cluster") // with a space, as users' folders have
	c := &Cluster{Dir: dir, Kubeconfig: filepath.Join(dir, "kubeconfig")}
	t.Cleanup(func() {
		if t.Failed() {
			c.printLogs(t)
		}
		if folder := os.Getenv("KERMO_LOGS"); folder != "" {
			// A test may have removed the cluster itself.
			if _, err := Run(exec.Command("cp", "-RT", filepath.Join(dir, "logs"), filepath.Join(folder, filepath.Base(filepath.Dir(filepath.Dir(dir)))))); err != nil {
				t.Log(err)
			}
		}
		c.Local(t, "down")
	})
	planes := max(options.ControlPlanes, 1)
	args := append([]string{
		"--control-planes", strconv.Itoa(planes), "--workers", strconv.Itoa(options.Workers), "--offline=" + strconv.FormatBool(!options.Uplink),
	}, options.Flags...)
	if options.Config != "" {
		args = append(args, "--config", harness.WriteFile(t, filepath.Join(t.TempDir(), "config.yaml"), options.Config))
	}
	if folder := standIns(t, options.Upstream); folder != "" {
		args = append(args, "--overrides", folder)
	}
	if options.Prepare != nil {
		// Without this, `up` would take what Prepare makes for someone else's files.
		harness.WriteFile(t, filepath.Join(dir, "cluster.json"), fmt.Sprintf(`{"version": 1, "controlPlanes": %d, "offline": %t}`, planes, !options.Uplink))
		options.Prepare(c)
	}
	c.Local(t, "up", args...)
	return c
}

// standIns returns a folder with upstream's daemons under Kermo's names, or nothing if none is wanted.
func standIns(t testing.TB, wanted []string) (folder string) {
	for _, daemon := range []string{"apiserver", "scheduler", "controller-manager", "proxy", "kubelet"} {
		if harness.Default.Resolve(daemon) != harness.Upstream && !slices.Contains(wanted, daemon) {
			continue
		}
		if folder == "" {
			folder = t.TempDir()
		}
		program := harness.Upstream.Binary(t, daemon)
		if daemon == "kubelet" {
			harness.Must(t, os.Symlink(program, filepath.Join(folder, "kermo-kubelet")))
			continue
		}
		args := []string{"-o", filepath.Join(folder, "images", daemon+".tar"), "-alias", "kermo-" + daemon}
		if daemon == "proxy" {
			args = append(args, "-tool", "nft", "-tool", "iptables")
		}
		mustRun(t, exec.Command(harness.Bin(t, "mkimage"), append(args, program)...))
	}
	return folder
}

// Run returns a command's trimmed standard output. Its error holds all that the command printed.
func Run(command *exec.Cmd) (string, error) {
	var out, complaints bytes.Buffer
	command.Stdout, command.Stderr = &out, &complaints
	err := command.Run()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s%s", strings.Join(command.Args, " "), err, &out, &complaints)
	}
	return strings.TrimSpace(out.String()), err
}

func mustRun(t testing.TB, command *exec.Cmd) string {
	t.Helper()
	out, err := Run(command)
	harness.Must(t, err)
	return out
}

// LocalCommand prepares `kermoadm local VERB`.
func (c *Cluster) LocalCommand(t testing.TB, verb string, args ...string) *exec.Cmd {
	return exec.Command(harness.Bin(t, "kermoadm"), append([]string{"local", verb, "--dir", c.Dir}, args...)...)
}

// Local runs `kermoadm local VERB`, which must succeed.
func (c *Cluster) Local(t testing.TB, verb string, args ...string) string {
	t.Helper()
	return mustRun(t, c.LocalCommand(t, verb, args...))
}

// Exec runs a command on a node, which must succeed.
func (c *Cluster) Exec(t testing.TB, node string, command ...string) string {
	t.Helper()
	return c.Local(t, "exec", append([]string{node, "--"}, command...)...)
}

// TryExec is Exec for a command that may fail.
func (c *Cluster) TryExec(t testing.TB, node string, command ...string) (string, error) {
	return Run(c.LocalCommand(t, "exec", append([]string{node, "--"}, command...)...))
}

// KubectlCommand prepares kubectl as the administrator.
func (c *Cluster) KubectlCommand(t testing.TB, args ...string) *exec.Cmd {
	return harness.KubectlCommand(t, c.Kubeconfig, args...)
}

// Kubectl runs kubectl as the administrator. It must succeed.
func (c *Cluster) Kubectl(t testing.TB, args ...string) string {
	t.Helper()
	return mustRun(t, c.KubectlCommand(t, args...))
}

// Apply runs `kubectl apply` on a manifest.
func (c *Cluster) Apply(t testing.TB, manifest string) {
	t.Helper()
	command := c.KubectlCommand(t, "apply", "-f", "-")
	command.Stdin = strings.NewReader(manifest)
	mustRun(t, command)
}

// Config returns the administrator's client configuration.
func (c *Cluster) Config(t testing.TB) *rest.Config {
	t.Helper()
	config, err := clientcmd.BuildConfigFromFlags("", c.Kubeconfig)
	harness.Must(t, err)
	config.QPS = -1
	return config
}

// Client returns the administrator's typed client.
func (c *Cluster) Client(t testing.TB) *kubernetes.Clientset {
	return harness.Clientset(t, c.Config(t))
}

// OnDisk returns the host's path of a file on a node's disk.
func (c *Cluster) OnDisk(node, path string) string { return filepath.Join(c.Dir, "nodes", node, path) }

// Log returns the host's path of a file in a node's /var/log.
func (c *Cluster) Log(node, name string) string { return filepath.Join(c.Dir, "logs", node, name) }

func (c *Cluster) printLogs(t testing.TB) {
	for _, pattern := range []string{"*/kermo*.log", "*/init.log", "*/pods/kube-system_*/*/*.log"} {
		paths, _ := filepath.Glob(filepath.Join(c.Dir, "logs", pattern))
		for _, path := range paths {
			data, _ := os.ReadFile(path)
			lines := strings.Split(strings.TrimSpace(string(data)), "\n")
			t.Logf("%s ends:\n%s", strings.TrimPrefix(path, c.Dir), strings.Join(lines[max(0, len(lines)-12):], "\n"))
		}
	}
}
