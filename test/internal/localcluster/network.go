package localcluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"kermo.dev/test/internal/harness"
)

// Proc returns the /proc folder of a running node's first process.
func (c *Cluster) Proc(t testing.TB, node string) string {
	t.Helper()
	process, err := c.findProc(node)
	harness.Must(t, err)
	return process
}

func (c *Cluster) findProc(node string) (string, error) {
	disk, err := os.Stat(c.OnDisk(node, "/"))
	if err != nil {
		return "", err
	}
	isInit := func(process string) bool {
		if root, err := os.Stat(process + "/root"); err != nil || !os.SameFile(root, disk) {
			return false
		}
		command, _ := os.ReadFile(process + "/cmdline")
		return strings.Contains(string(command), "node-init")
	}
	if known, ok := c.inits.Load(node); ok && isInit(known.(string)) {
		return known.(string), nil
	}
	processes, _ := filepath.Glob("/proc/[0-9]*")
	if at := slices.IndexFunc(processes, isInit); at >= 0 {
		c.inits.Store(node, processes[at])
		return processes[at], nil
	}
	return "", fmt.Errorf("%s is not running", node)
}

// Dial makes a TCP connection from a node's own network. The address must be a literal one.
func (c *Cluster) Dial(ctx context.Context, node, address string) (conn net.Conn, err error) {
	process, err := c.findProc(node)
	if err != nil {
		return nil, err
	}
	err = InNetwork(process+"/ns/net", func() (err error) {
		conn, err = (&net.Dialer{Timeout: 2 * time.Second}).DialContext(ctx, "tcp", address)
		return err
	})
	return conn, err
}

// Transport makes a new connection for each request, from a running node's own network. URLs must name addresses.
func (c *Cluster) Transport(t testing.TB, node string) *http.Transport {
	t.Helper()
	return TransportOf(c.Proc(t, node))
}

// NeighbourTransport is Transport for a host on the nodes' subnet that is no node: their router.
func (c *Cluster) NeighbourTransport(t testing.TB) *http.Transport {
	t.Helper()
	log, err := os.Stat(filepath.Join(c.Dir, "logs", "hub.log"))
	harness.Must(t, err)
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		if output, err := os.Stat(process + "/fd/1"); err == nil && os.SameFile(output, log) {
			return TransportOf(process)
		}
	}
	t.Fatal("the cluster's hub is not running")
	return nil
}

// TransportOf is Transport from the network of any process, given as its /proc folder.
func TransportOf(process string) *http.Transport {
	namespace := process + "/ns/net"
	dial := func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		err = InNetwork(namespace, func() (err error) {
			conn, err = (&net.Dialer{Timeout: 2 * time.Second}).DialContext(ctx, network, address)
			return err
		})
		return conn, err
	}
	return &http.Transport{DialContext: dial, DisableKeepAlives: true}
}

// InNetwork runs work in the network namespace at a path. Goroutines that it starts stay outside.
func InNetwork(namespace string, work func() error) error {
	target, err := os.Open(namespace)
	if err != nil {
		return err
	}
	defer target.Close()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	own, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return err
	}
	defer own.Close()
	if err := unix.Setns(int(target.Fd()), unix.CLONE_NEWNET); err != nil {
		return err
	}
	return errors.Join(work(), unix.Setns(int(own.Fd()), unix.CLONE_NEWNET))
}

// Get returns the trimmed body of a URL, which must answer 200.
func Get(transport http.RoundTripper, url string) (string, error) {
	response, err := (&http.Client{Transport: transport, Timeout: 10 * time.Second}).Get(url)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s answered %s: %s", url, response.Status, body)
	}
	return strings.TrimSpace(string(body)), err
}
