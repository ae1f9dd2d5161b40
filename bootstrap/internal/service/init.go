package service

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"maps"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"kermo.dev/bootstrap/internal/control"
)

const (
	restartDelay = time.Second
	stopTimeout  = 20 * time.Second
)

// RunInit is the first process of a local node. It keeps every unit on the disk running, collects
// orphans, and returns only on failure.
func RunInit() error {
	if os.Getpid() != 1 {
		return errors.New("only the first process of a local node can be its init")
	}
	table := &processTable{running: map[string]*child{}}
	ended := make(chan os.Signal, 1)
	signal.Notify(ended, syscall.SIGCHLD)
	go func() {
		for range ended {
			table.reap()
		}
	}()
	units, err := filepath.Glob(unitPath("*"))
	if err != nil {
		return err
	}
	for _, path := range units {
		table.keepStarting(strings.TrimSuffix(filepath.Base(path), ".json"))
	}
	return control.Serve(InitSocket, func(request control.Request) (string, error) {
		switch request.Verb {
		case "start":
			return "", table.start(request.Object)
		case "stop":
			table.stop(request.Object)
			return "", nil
		case "process":
			return strconv.Itoa(table.pid(request.Object)), nil
		}
		return "", fmt.Errorf("unknown request %q", request.Verb)
	})
}

type child struct {
	pid   int
	ended chan struct{}
}

// processTable's lock is held from a fork until the child is listed, so reap never misses one.
type processTable struct {
	mu      sync.Mutex
	running map[string]*child
}

// keepStarting tries until the unit runs or its file is gone.
func (t *processTable) keepStarting(name string) {
	if _, err := os.Stat(unitPath(name)); err != nil {
		return
	}
	if err := t.start(name); err != nil {
		log.Print(err)
		time.AfterFunc(restartDelay, func() { t.keepStarting(name) })
	}
}

func (t *processTable) start(name string) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.running[name] != nil {
		return nil
	}
	pid, err := spawn(name)
	if err != nil {
		return fmt.Errorf("starting %s: %w", name, err)
	}
	log.Printf("%s started as process %d", name, pid)
	t.running[name] = &child{pid: pid, ended: make(chan struct{})}
	return nil
}

func (t *processTable) pid(name string) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	if process := t.running[name]; process != nil {
		return process.pid
	}
	return 0
}

func (t *processTable) stop(name string) {
	t.mu.Lock()
	process := t.running[name]
	t.mu.Unlock()
	if process == nil {
		return
	}
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		_ = syscall.Kill(process.pid, signal) // it may have just ended
		select {
		case <-process.ended:
			return
		case <-time.After(stopTimeout):
		}
	}
}

func (t *processTable) reap() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for {
		var status syscall.WaitStatus
		pid, _ := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		if pid <= 0 {
			return
		}
		for name, process := range t.running {
			if process.pid != pid {
				continue
			}
			if status.Signaled() {
				log.Printf("%s ended by signal %d", name, status.Signal())
			} else {
				log.Printf("%s ended with status %d", name, status.ExitStatus())
			}
			delete(t.running, name)
			close(process.ended)
			time.AfterFunc(restartDelay, func() { t.keepStarting(name) })
		}
	}
}

func spawn(name string) (int, error) {
	data, err := os.ReadFile(unitPath(name))
	if err != nil {
		return 0, err
	}
	var unit Unit
	if err := json.Unmarshal(data, &unit); err != nil {
		return 0, fmt.Errorf("%s: %w", unitPath(name), err)
	}
	command, environment := unit.expand()
	if len(command) == 0 {
		return 0, fmt.Errorf("%s has no command", unitPath(name))
	}
	output, err := os.OpenFile(logPath(name), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return 0, err
	}
	defer output.Close()
	return syscall.ForkExec(command[0], command, &syscall.ProcAttr{
		Dir: "/", Env: environment, Files: []uintptr{0, output.Fd(), output.Fd()}, Sys: &syscall.SysProcAttr{Setsid: true},
	})
}

var (
	assignment = regexp.MustCompile(`(?m)^[ \t]*([A-Za-z_]\w*)[ \t]*=([^\n\x00]*)$`)
	unescape   = strings.NewReplacer(`\\`, `\`, `\"`, `"`, `\$`, `$`)
)

// parseEnvironment reads an environment file as systemd does for simple NAME="VALUE" lines, and skips all others.
func parseEnvironment(text string) map[string]string {
	variables := map[string]string{}
	for _, match := range assignment.FindAllStringSubmatch(text, -1) {
		value := strings.TrimSpace(match[2])
		if last := len(value) - 1; last > 0 && value[0] == value[last] {
			switch value[0] {
			case '"':
				value = unescape.Replace(value[1:last])
			case '\'':
				value = value[1:last]
			}
		}
		variables[match[1]] = value
	}
	return variables
}

// expand fills in the command's variables from the unit and its environment files.
func (u Unit) expand() (command, environment []string) {
	// containerd reads "container" to learn that AppArmor is not its to manage.
	variables := map[string]string{"PATH": u.Path, "container": "kermo"}
	for _, setting := range u.Environment {
		name, value, _ := strings.Cut(setting, "=")
		variables[name] = value
	}
	for _, path := range u.EnvironmentFiles {
		data, _ := os.ReadFile(path) // a missing one is allowed
		maps.Copy(variables, parseEnvironment(string(data)))
	}
	for _, word := range u.Command {
		if name, isVariable := strings.CutPrefix(word, "$"); isVariable {
			command = append(command, strings.Fields(variables[name])...)
		} else {
			command = append(command, word)
		}
	}
	for name, value := range variables {
		environment = append(environment, name+"="+value)
	}
	return command, environment
}
