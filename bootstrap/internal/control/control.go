// Package control carries one-line requests to a long-running process over a Unix socket.
// The socket is also that process's identity: whoever listens on it is the process, so there is
// no PID file to go stale.
package control

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

const timeout = time.Minute

// Request names an action and what it applies to.
type Request struct {
	Verb   string `json:"verb"`
	Object string `json:"object"`
}

type reply struct {
	Result string `json:"result,omitempty"`
	Error  string `json:"error,omitempty"`
}

// Serve answers requests on the socket at path, one at a time, for the life of the process.
func Serve(path string, handle func(Request) (string, error)) error {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	listener, err := atShortPath(path, func(address *net.UnixAddr) (*net.UnixListener, error) {
		return net.ListenUnix("unix", address)
	})
	if err != nil {
		return err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return err
	}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		answer(conn, handle)
	}
}

func answer(conn net.Conn, handle func(Request) (string, error)) {
	defer conn.Close()
	var request Request
	if conn.SetDeadline(time.Now().Add(timeout)) != nil || json.NewDecoder(conn).Decode(&request) != nil {
		return
	}
	result, err := handle(request)
	response := reply{Result: result}
	if err != nil {
		response.Error = err.Error()
	}
	_ = json.NewEncoder(conn).Encode(response) // a caller that left needs no answer
}

// Call sends one request and returns its result.
func Call(path string, request Request) (string, error) {
	conn, err := dial(path)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	var response reply
	if err := errors.Join(conn.SetDeadline(time.Now().Add(timeout)), json.NewEncoder(conn).Encode(request), json.NewDecoder(conn).Decode(&response)); err != nil {
		return "", fmt.Errorf("asking %s to %s %s: %w", path, request.Verb, request.Object, err)
	}
	if response.Error != "" {
		return "", errors.New(response.Error)
	}
	return response.Result, nil
}

// Owner returns the process that listens at path, if there is one.
func Owner(path string) (pid int, alive bool) {
	conn, err := dial(path)
	if err != nil {
		return 0, false
	}
	defer conn.Close()
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, false
	}
	err = raw.Control(func(fd uintptr) {
		if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			pid = int(peer.Pid)
		}
	})
	return pid, err == nil && pid > 0
}

func dial(path string) (*net.UnixConn, error) {
	return atShortPath(path, func(address *net.UnixAddr) (*net.UnixConn, error) {
		return net.DialUnix("unix", nil, address)
	})
}

// atShortPath reaches path through a descriptor of its folder, since a socket's address holds only 107 bytes.
func atShortPath[T any](path string, use func(*net.UnixAddr) (T, error)) (result T, err error) {
	folder, err := os.Open(filepath.Dir(path))
	if err != nil {
		return result, err
	}
	defer folder.Close()
	return use(&net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/self/fd/%d/%s", folder.Fd(), filepath.Base(path))})
}
