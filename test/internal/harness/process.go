package harness

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

// A Process is a daemon that a test can stop, kill and start again. Change its fields between runs to
// start it differently: with another Path, it is swapped for its twin.
type Process struct {
	Path  string
	Args  []string
	Env   []string     // added to the test's environment
	Ready func() error // if set, Start waits until it returns nil

	LogFile string    // both output streams of all runs
	Started time.Time // when the latest run began

	cmd  *exec.Cmd
	done chan struct{}
}

// NewProcess prepares a program without starting it. It is killed when the test ends.
func NewProcess(t testing.TB, path string, args ...string) *Process {
	p := &Process{Path: path, Args: args, LogFile: filepath.Join(t.TempDir(), "log")}
	if shared, ok := t.(lasting); ok {
		*shared.processes = append(*shared.processes, p)
	}
	t.Cleanup(func() {
		p.Kill()
		p.logIfFailed(t)
	})
	return p
}

// Start runs the program and waits until it is ready.
func (p *Process) Start(t testing.TB) {
	t.Helper()
	p.Launch(t)
	p.WaitReady(t)
}

// Launch runs the program and does not wait.
func (p *Process) Launch(t testing.TB) {
	t.Helper()
	if p.Running() {
		t.Fatalf("%s is already running", p.name())
	}
	log, err := os.OpenFile(p.LogFile, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	Must(t, err)
	defer log.Close()
	cmd, done := exec.Command(p.Path, p.Args...), make(chan struct{})
	cmd.Env = append(os.Environ(), p.Env...)
	cmd.Stdout, cmd.Stderr = log, log
	p.Started = time.Now()
	Must(t, cmd.Start())
	p.cmd, p.done = cmd, done
	go func() {
		_ = cmd.Wait() // Wait reads the outcome from ProcessState
		close(done)
	}()
}

// WaitReady waits for Ready to succeed, and ends the test at once if the program exits.
func (p *Process) WaitReady(t testing.TB) {
	t.Helper()
	if p.Ready == nil {
		return
	}
	Eventually(t, p.name()+" is ready", func() error {
		if !p.Running() {
			t.Fatalf("%s ended before it was ready: %v", p.name(), p.cmd.ProcessState)
		}
		return p.Ready()
	})
}

// Wait waits for the program to end, and returns its exit code: -1 if a signal ended it.
func (p *Process) Wait(t testing.TB) int {
	t.Helper()
	select {
	case <-p.done:
	case <-time.After(Patience):
		t.Fatalf("%s is still running after %v", p.name(), Patience)
	}
	return p.cmd.ProcessState.ExitCode()
}

// Stop sends SIGTERM, and returns what Wait does.
func (p *Process) Stop(t testing.TB) int {
	t.Helper()
	p.Signal(syscall.SIGTERM)
	return p.Wait(t)
}

// Kill ends the program as a crash would.
func (p *Process) Kill() {
	if p.Running() {
		p.Signal(syscall.SIGKILL)
		<-p.done
	}
}

// Restart kills the program and starts it again.
func (p *Process) Restart(t testing.TB) {
	t.Helper()
	p.Kill()
	p.Start(t)
}

// Signal sends a signal, such as SIGSTOP to make the program hang. It then waits until that has: on a busy machine
// some threads work on for a while.
func (p *Process) Signal(signal syscall.Signal) {
	_ = p.cmd.Process.Signal(signal) // it may have ended already
	for end := time.Now().Add(Patience); signal == syscall.SIGSTOP && p.Running() && !p.stopped() && time.Now().Before(end); {
		time.Sleep(time.Millisecond)
	}
}

func (p *Process) stopped() bool {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", p.PID())) // the pattern is sound
	return !slices.ContainsFunc(threads, func(path string) bool {
		status, err := os.ReadFile(path)
		return err == nil && !strings.Contains(string(status), "\nState:\tT")
	})
}

// Running reports whether the program was started and has not ended.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return p.cmd != nil
	}
}

// PID returns the process ID of the latest run, which is valid in the suite's /proc.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Log returns all that the program has printed.
func (p *Process) Log() string {
	log, err := os.ReadFile(p.LogFile)
	if err != nil {
		return fmt.Sprintf("(no log: %v)", err)
	}
	return string(log)
}

// SetFlags changes the arguments of the next run. A "--name=value" replaces the flag of that name,
// and one made by Without removes it.
func (p *Process) SetFlags(flags ...string) {
	for _, flag := range flags {
		name, _, _ := strings.Cut(strings.TrimPrefix(flag, "!"), "=")
		p.Args = slices.DeleteFunc(p.Args, func(arg string) bool { return arg == name || strings.HasPrefix(arg, name+"=") })
	}
	for _, flag := range flags {
		if !strings.HasPrefix(flag, "!") {
			p.Args = append(p.Args, flag)
		}
	}
}

// Without, among a daemon's extra flags, removes one of kubeadm's: Without("--authorization-mode").
func Without(flag string) string { return "!" + flag }

func (p *Process) name() string { return filepath.Base(p.Path) }

func (p *Process) logIfFailed(t testing.TB) {
	if t.Failed() {
		lines := strings.Split(strings.TrimSpace(p.Log()), "\n")
		t.Logf("the end of the log of %s:\n%s", p.name(), strings.Join(lines[max(len(lines)-25, 0):], "\n"))
	}
}
