// Package systemdhost runs a host whose first process is the machine's own systemd, for what a local
// cluster's nodes cannot show: packages, units and kubeadm. It sees the machine's /usr and package
// database through overlays, and its one link leads nowhere.
package systemdhost

import (
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

// Every host has these, in a network of its own.
const (
	Name    = "host"
	Address = "10.199.0.11"
)

//go:embed boot.sh
var bootScript string

var count atomic.Int32

// A Host can be powered on and off.
type Host struct {
	disk, cgroup string
	cgroups      []string
	init         *exec.Cmd
}

// Start boots a new host, which is removed when the test ends.
func Start(t testing.TB) *Host {
	t.Helper()
	if _, err := os.Stat("/usr/lib/systemd/systemd"); err != nil {
		t.Fatalf("%v: run `build/install-packages systemd dbus`", err)
	}
	h := &Host{disk: t.TempDir()}
	h.cgroup, h.cgroups = harness.Cgroup(t, fmt.Sprint("systemd", count.Add(1)))
	for path, text := range map[string]string{
		"/etc/hosts":       "127.0.0.1 localhost\n" + Address + " " + Name + "\n",
		"/etc/resolv.conf": "nameserver 10.199.0.1\n",
		"/etc/machine-id":  strings.Repeat("4b", 16) + "\n",
		// In place of a journal, which would read the machine's kernel log.
		"/etc/systemd/system/service.d/log.conf":         "[Service]\nStandardOutput=append:/var/log/%N.log\n",
		"/etc/systemd/system/basic.target.d/dbus.conf":   "[Unit]\nWants=dbus.socket dbus.service\n",
		"/etc/systemd/system.conf.d/no-status-line.conf": "[Manager]\nShowStatus=no\nLogTarget=console\n",
	} {
		harness.WriteFile(t, h.OnDisk(path), text)
	}
	_, err := localcluster.Run(exec.Command("sh", "-ec", `cd "$0"; chmod -R a+rX .; mkdir -p root var/log var/tmp; ln -s ../run var/run
		for name in bin sbin lib lib64; do ln -s usr/$name .; done
		for name in alternatives group ld.so.cache os-release passwd protocols services; do cp -a /etc/$name etc/; done`, h.OnDisk("/")))
	harness.Must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			h.printLogs(t)
		}
		h.PowerOff(t)
	})
	h.PowerOn(t)
	return h
}

// PowerOn returns once systemd has booted.
func (h *Host) PowerOn(t testing.TB) {
	t.Helper()
	const enter = `for group; do
		for file in cpuset.cpus cpuset.mems; do [ ! -e $group/$file ] || [ ! -e $group/../$file ] || cat $group/../$file >$group/$file; done
		echo 0 >$group/cgroup.procs
	done
	exec unshare --cgroup sh -c "$SCRIPT" boot.sh "$0" ` + Name + " " + Address
	h.init = exec.Command("sh", append([]string{"-ec", enter, h.disk}, h.cgroups...)...)
	h.init.Env = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "SCRIPT=" + bootScript}
	h.init.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Cloneflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS | syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC}
	log, err := os.Create(h.OnDisk("/var/log/boot.log"))
	harness.Must(t, err)
	defer log.Close()
	h.init.Stdout, h.init.Stderr = log, log
	harness.Must(t, h.init.Start())
	harness.Eventually(t, "systemd boots", func() error {
		// Until then, a command would run on the machine's own files.
		if name, _ := os.ReadFile(h.Proc() + "/comm"); string(name) != "systemd\n" {
			return fmt.Errorf("the first process is %q", name)
		}
		_, err := h.Try("systemctl", "is-active", "basic.target")
		return err
	})
}

// PowerOff leaves only the disk.
func (h *Host) PowerOff(t testing.TB) {
	if h.init == nil || h.init.Process == nil {
		return
	}
	harness.Must(t, h.init.Process.Kill())
	_ = h.init.Wait() // it reports the signal
	h.init = nil
	harness.RemoveCgroups(h.cgroup + "/*")
}

// Proc is the /proc folder of the host's systemd.
func (h *Host) Proc() string { return "/proc/" + strconv.Itoa(h.init.Process.Pid) }

// OnDisk returns the machine's path of a file of the host's, outside /usr.
func (h *Host) OnDisk(path string) string { return filepath.Join(h.disk, "root", path) }

// Try runs a command on the host, as the cluster's administrator if there is one.
func (h *Host) Try(command ...string) (string, error) {
	cmd := exec.Command("nsenter", append([]string{"--all", "--root", "--wd", "--target", filepath.Base(h.Proc()), "--"}, command...)...)
	cmd.Env = []string{"PATH=/usr/local/bin:/usr/sbin:/usr/bin", "HOME=/root", "KUBECONFIG=/etc/kubernetes/admin.conf"}
	return localcluster.Run(cmd)
}

// Run is Try for a command that must succeed.
func (h *Host) Run(t testing.TB, command ...string) string {
	t.Helper()
	out, err := h.Try(command...)
	harness.Must(t, err)
	return out
}

// Put copies a file or a folder of the machine's to the host's disk.
func (h *Host) Put(t testing.TB, path, source string) {
	t.Helper()
	harness.Must(t, os.MkdirAll(filepath.Dir(h.OnDisk(path)), 0o755))
	_, err := localcluster.Run(exec.Command("cp", "-RL", "--preserve=mode", source, h.OnDisk(path)))
	harness.Must(t, err)
}

func (h *Host) printLogs(t testing.TB) {
	for _, pattern := range []string{"/var/log/*.log", "/var/log/pods/kube-system_*/*/*.log"} {
		paths, _ := filepath.Glob(h.OnDisk(pattern))
		for _, path := range paths {
			data, _ := os.ReadFile(path)
			lines := strings.Split(strings.TrimSpace(string(data)), "\n")
			t.Logf("%s ends:\n%s", strings.TrimPrefix(path, h.OnDisk("/")), strings.Join(lines[max(0, len(lines)-12):], "\n"))
		}
	}
}
