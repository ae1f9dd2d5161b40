// Package harness runs real control planes for the black-box suites: etcd and any mix of Kermo's and
// upstream's daemons, with the PKI and the flags that kubeadm writes.
//
// A suite calls [Main] from TestMain, which confines it to namespaces of its own. A test then reads:
//
//	c := harness.Start(t) // etcd and one apiserver
//	c.StartScheduler(t, harness.Default, "-v=2")
//	c.Client(t).CoreV1().Pods("default").Create(...)
//	harness.Eventually(t, "the pod is bound", func() error { ... })
//
// All that a test starts is killed when it ends. If it failed, the end of each log is printed.
package harness

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
)

// stageVariable tells a re-executed test binary which of its three lives this is.
const stageVariable = "KERMO_HARNESS_STAGE"

// AlreadyConfined, in a suite's environment, has Main make no namespaces: it has a machine to itself.
const AlreadyConfined = stageVariable + "=tests"

// HostIP is an address of the loopback link that is not a loopback address, for the places where
// Kubernetes refuses those (endpoints, the advertised address). Its whole /24 is local.
const HostIP = "192.0.2.1"

// Main runs the tests in fresh network, mount and PID namespaces, and exits. The network has only
// the loopback link, so no packet gets out, and no process, mount or temporary file outlives the run.
func Main(m *testing.M) {
	var code int
	var err error
	switch os.Getenv(stageVariable) {
	case "":
		code, err = enterNamespaces()
	case "init":
		code, err = beInit()
	default:
		// A fuzz worker gets its pipes as these files. A daemon that held them open would hide the worker's end.
		for fd := 3; fd <= 5; fd++ {
			syscall.CloseOnExec(fd)
		}
		code = m.Run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "harness:", err)
		code = 1
	}
	os.Exit(code)
}

func self(stage string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Args[0] = os.Args[0]
	cmd.Env = append(os.Environ(), stageVariable+"="+stage)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd
}

func enterNamespaces() (int, error) {
	tmp, err := os.MkdirTemp("", "kermo")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(tmp)
	defer RemoveCgroups(filepath.Base(tmp) + "-*")
	if err := os.Chmod(tmp, 0o755); err != nil {
		return 0, err
	}

	cmd := self("init")
	cmd.Env = append(cmd.Env, "TMPDIR="+tmp)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS | syscall.CLONE_NEWPID,
		Pdeathsig:  syscall.SIGKILL,
	}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	runtime.LockOSThread() // Pdeathsig fires when the starting thread ends
	if err := cmd.Start(); err != nil {
		return 0, fmt.Errorf("entering new namespaces (run the tests as root): %w", err)
	}
	forwardSignals(cmd.Process)
	var exit *exec.ExitError
	if err := cmd.Wait(); errors.As(err, &exit) && exit.Exited() {
		return exit.ExitCode(), nil
	} else if err != nil {
		return 0, err
	}
	return 0, nil
}

// beInit is process 1 of the new namespaces. It reaps orphans until the tests end; the kernel then
// kills whatever is left.
func beInit() (int, error) {
	if err := syscall.Mount("", "/", "", syscall.MS_REC|syscall.MS_PRIVATE, ""); err != nil {
		return 0, fmt.Errorf("making mounts private: %w", err)
	}
	if err := syscall.Mount("proc", "/proc", "proc", syscall.MS_NOSUID|syscall.MS_NODEV|syscall.MS_NOEXEC, ""); err != nil {
		return 0, fmt.Errorf("mounting /proc: %w", err)
	}
	if err := raiseLoopback(); err != nil {
		return 0, fmt.Errorf("setting up the loopback link: %w", err)
	}
	tests := self("tests")
	if err := tests.Start(); err != nil {
		return 0, err
	}
	forwardSignals(tests.Process)
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, 0, nil)
		switch {
		case err != nil && !errors.Is(err, syscall.EINTR):
			return 0, fmt.Errorf("waiting for the tests: %w", err)
		case pid == tests.Process.Pid && status.Signaled():
			return 0, fmt.Errorf("the tests were ended by a signal: %v", status.Signal())
		case pid == tests.Process.Pid:
			return status.ExitStatus(), nil
		}
	}
}

func raiseLoopback() error {
	lo, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	addr, err := netlink.ParseAddr(HostIP + "/24")
	if err != nil {
		return err
	}
	return errors.Join(netlink.LinkSetUp(lo), netlink.AddrAdd(lo, addr))
}

func forwardSignals(to *os.Process) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT)
	go func() {
		for s := range signals {
			_ = to.Signal(s) // it may have ended already
		}
	}()
}

func confined() bool { return os.Getenv(stageVariable) == "tests" }
