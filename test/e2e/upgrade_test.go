//go:build slow

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/staging/version"
	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

func linkTree(t *testing.T, to, from string) {
	harness.Must(t, os.MkdirAll(filepath.Dir(to), 0o755))
	_, err := localcluster.Run(exec.Command("cp", "--archive", "--link", from, to))
	harness.Must(t, err)
}

// upgrader runs `kermoadm upgrade` from a release on the nodes' disks.
type upgrader struct {
	cluster
	release string
}

func (c cluster) withRelease(t *testing.T, folder, name string, nodes ...string) upgrader {
	for _, node := range nodes {
		linkTree(t, c.OnDisk(node, "/srv/"+name), folder)
	}
	return upgrader{c, "/srv/" + name}
}

func (u upgrader) try(t *testing.T, node string, args ...string) (string, error) {
	return u.TryExec(t, node, slices.Concat([]string{u.release + "/kermoadm", "upgrade"}, args, []string{"--settle=1s", "--timeout=90s"})...)
}

func (u upgrader) run(t *testing.T, node string, args ...string) string {
	t.Helper()
	out, err := u.try(t, node, args...)
	harness.Must(t, err)
	t.Logf("%s, upgrade %v:\n%s", node, args, out)
	return out
}

// underLoad fails the test if, meanwhile, a request to the example fails or one of its containers restarts.
func (c cluster) underLoad(t *testing.T, work func()) {
	url := c.clusterURL(t)
	for _, node := range []string{"w1", "cp1"} { // which may have just booted
		c.awaitReach(t, node, url, c.awaitWeb(t, 3))
	}
	containers := func() (ids []string) {
		for _, pod := range c.awaitWeb(t, 3) {
			ids = append(ids, pod.Status.ContainerStatuses[0].ContainerID)
		}
		return ids
	}
	before := containers()
	loads := []*traffic{
		startTraffic(t, "requests from the worker", 200*time.Millisecond, getter(c.Transport(t, "w1"), url)),
		startTraffic(t, "requests from cp1", 200*time.Millisecond, getter(c.Transport(t, "cp1"), url)),
	}
	work()
	for _, load := range loads {
		load.mustNeverFail(t)
	}
	if after := containers(); !slices.Equal(before, after) {
		t.Errorf("the example's containers went from %v to %v", before, after)
	}
}

func (c cluster) deployExample(t *testing.T) {
	c.Kubectl(t, "apply", "-f", example(t))
	c.awaitRollout(t)
}

func TestUpgrade(t *testing.T) {
	c := cluster{localcluster.Up(t, localcluster.Options{Workers: 1})}
	c.deployExample(t)
	next := localcluster.NextRelease(t, t.TempDir())
	t.Run("every component goes up and back", func(t *testing.T) {
		c.underLoad(t, func() { c.withRelease(t, next, "next", "cp1", "w1").upAndBack(t) })
	})
	t.Run("a broken one rolls itself back", func(t *testing.T) {
		c.underLoad(t, func() { c.brokenRelease(t, next).rollsItselfBack(t) })
	})
	t.Run("one that fails after its gate is rolled back without the API", func(t *testing.T) {
		c.underLoad(t, func() { c.withRelease(t, next, "late", "cp1").failsLate(t) })
	})
}

// awaitRunning looks at processes and pods, and not at what kermoadm says of them.
func (u upgrader) awaitRunning(t *testing.T, tag, programs string) {
	t.Helper()
	harness.Eventually(t, "all of the system's pods run "+tag, func() error {
		images, err := localcluster.Run(u.KubectlCommand(t, "get", "pods", "-n", "kube-system", "-o=jsonpath={..spec.containers[*].image}"))
		if count := strings.Count(images, ":"+tag); err == nil && (count < 12 || count != len(strings.Fields(images))) {
			err = fmt.Errorf("they run %s", images)
		}
		return err
	})
	for node, units := range map[string]map[string]string{
		"cp1": {"kermo-agent": "kermoadm", "containerd": "containerd", "kermo-kubelet": "kermo-kubelet"},
		"w1":  {"containerd": "containerd", "kermo-kubelet": "kermo-kubelet"},
	} {
		log, err := os.ReadFile(u.Log(node, "init.log"))
		harness.Must(t, err)
		for unit, program := range units {
			starts := regexp.MustCompile(unit+` started as process (\d+)`).FindAllSubmatch(log, -1)
			u.Exec(t, node, "cmp", fmt.Sprintf("/proc/%s/exe", starts[len(starts)-1][1]), programs+"/"+program)
		}
	}
}

func (u upgrader) upAndBack(t *testing.T) {
	const edit = "# an operator's note\n"
	manifest := u.OnDisk("cp1", "/etc/kubernetes/manifests/kube-scheduler.yaml")
	text, err := os.ReadFile(manifest)
	harness.Must(t, err)
	edited := edit + string(text)
	harness.WriteFile(t, manifest, edited)

	if plan := u.run(t, "cp1", "plan"); strings.Count(plan, " upgrade") != 12 {
		t.Error("the plan should have 12 upgrades")
	}
	_, err = u.try(t, "w1", "apply", "--component=apiserver")
	mustFail(t, err, "choose from containerd, kubelet")
	_, err = u.try(t, "cp1", "rollback")
	mustFail(t, err, "no upgrade to roll back")
	u.Apply(t, `{"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "kermo-upgrade", "namespace": "kube-system"}, "spec": {"holderIdentity": "cp7"}}`)
	_, err = u.try(t, "cp1", "apply")
	mustFail(t, err, "cp7 is being changed")
	u.Kubectl(t, "delete", "lease", "-n", "kube-system", "kermo-upgrade")

	out := u.run(t, "cp1", "apply")
	mustContain(t, out, "[proxy] waits: its image is not yet on w1")
	u.Exec(t, "cp1", "kermo-etcd-ops", "snapshot", "verify", regexp.MustCompile(`/\S+\.db`).FindString(out))
	u.run(t, "w1", "apply")
	mustContain(t, u.run(t, "cp1", "apply"), "[etcd] is up to date", "[proxy] is healthy")
	u.awaitRunning(t, localcluster.NextTag, u.release)
	mustContain(t, u.Exec(t, "cp1", "cat", "/etc/kubernetes/manifests/kube-scheduler.yaml"), edit)

	u.run(t, "w1", "rollback")
	u.run(t, "cp1", "rollback")
	u.awaitRunning(t, version.Kermo, "/opt/kermo")
	if now, err := os.ReadFile(manifest); err != nil || string(now) != edited {
		t.Errorf("the manifest is now (error %v):\n%s", err, now)
	}
}

// brokenRelease has programs that tell a version and then end at once.
func (c cluster) brokenRelease(t *testing.T, next string) upgrader {
	folder := filepath.Join(t.TempDir(), "broken")
	linkTree(t, folder, next)
	for program, level := range map[string]string{"kermo-kubelet": version.Full, "kermo-scheduler": "v1.99.0"} {
		path := filepath.Join(folder, program)
		harness.Must(t, os.Remove(path))
		harness.Must(t, os.WriteFile(path, []byte("#!/bin/sh\necho "+level+"\n[ \"$1\" = --version ]\n"), 0o755))
	}
	for _, name := range []string{"apiserver", "proxy"} {
		archive := filepath.Join(folder, "images", name+".tar")
		harness.Must(t, os.Remove(archive))
		_, err := localcluster.Run(exec.Command(harness.Bin(t, "mkimage"), "-o", archive, "-name", "localhost/kermo/"+name+":broken", "-alias", "kermo-"+name, harness.Bin(t, "demo")))
		harness.Must(t, err)
	}
	return c.withRelease(t, folder, "broken", "cp1", "w1")
}

func (u upgrader) rollsItselfBack(t *testing.T) {
	for _, attempt := range [][]string{
		{"cp1", "kube-scheduler", "scheduler was left as it is: version skew"},
		{"w1", "kubelet", "kubelet was rolled back", "it keeps ending"},
		{"cp1", "apiserver", "apiserver was rolled back", "flag provided but not defined"},
		{"cp1", "proxy", "proxy was rolled back", "keeps ending"},
	} {
		_, err := u.try(t, attempt[0], "apply", "--component", attempt[1])
		t.Log(err)
		mustFail(t, err, attempt[2:]...)
	}
	u.awaitRunning(t, version.Kermo, "/opt/kermo")
	mustContain(t, u.runPod(t, "afterwards", localcluster.DemoImage, "echo", "it runs"), "it runs")
}

// The kubelet and the add-on are newer changes than the apiserver, and their gates need it.
func (u upgrader) failsLate(t *testing.T) {
	for _, name := range []string{"apiserver", "kubelet"} {
		u.run(t, "cp1", "apply", "--component", name)
	}
	u.withRelease(t, u.OnDisk("cp1", u.release), "late", "w1").run(t, "w1", "apply", "--component=kubelet")
	u.run(t, "cp1", "apply", "--component=netd")
	image := "localhost/kermo/apiserver:" + localcluster.NextTag
	var pod corev1.Pod
	harness.Eventually(t, "the API shows its new pod", func() (err error) {
		if pod, err = get[corev1.Pod](t, u.cluster, "pod", "-n", "kube-system", "kube-apiserver-cp1"); err == nil && (pod.Spec.Containers[0].Image != image || !ready(pod)) {
			err = fmt.Errorf("its status is %+v", pod.Status)
		}
		return err
	})
	_, err := localcluster.Run(exec.Command(harness.Bin(t, "mkimage"), "-o", u.OnDisk("cp1", "/srv/fails.tar"), "-name", image, "-alias", "kermo-apiserver", harness.Bin(t, "demo")))
	harness.Must(t, err)
	u.Exec(t, "cp1", "ctr", "images", "import", "--local", "--no-unpack", "/srv/fails.tar")
	u.signalContainer(t, pod, "SIGKILL")

	mustContain(t, u.run(t, "w1", "rollback"), "without the API", "[kubelet] is healthy")
	mustContain(t, u.run(t, "cp1", "rollback"), "without the API", "[apiserver] is healthy", "[kubelet] is healthy", "[netd] is healthy")
	u.awaitRunning(t, version.Kermo, "/opt/kermo")
}

func (c cluster) holderIsUpgraded(t *testing.T) {
	holder := c.holder(t)
	u := c.withRelease(t, localcluster.NextRelease(t, t.TempDir()), "next", holder)
	writes := startTraffic(t, "writes", 200*time.Millisecond, c.adminWriter(t, true))
	c.underLoad(t, func() {
		u.run(t, holder, "apply", "--component=etcd")
		u.run(t, holder, "apply", "--component=apiserver")
		if c.holder(t) == holder {
			t.Errorf("%s kept the floating address", holder)
		}
		u.run(t, holder, "rollback")
	})
	writes.recovery(t, time.Now())
	writes.stop()
	var last time.Time
	var longest time.Duration
	for _, made := range writes.attempts {
		if made.err == nil && made.end.After(last) {
			if !last.IsZero() {
				longest = max(longest, made.end.Sub(last))
			}
			last = made.end
		}
	}
	if t.Log("writes paused for at most", longest); longest > promisedRecovery {
		t.Errorf("that is more than %v", promisedRecovery)
	}
}
