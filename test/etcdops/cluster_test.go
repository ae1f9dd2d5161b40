// Package etcdops drives kermo-etcd-ops against real three-member etcd clusters with TLS.
package etcdops

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"kermo.dev/test/internal/harness"
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them run at once than there are cores. -parallel still overrides it.
	if err := flag.Set("test.parallel", "5"); err != nil {
		panic(err)
	}
	harness.Main(m)
}

type cluster struct {
	*harness.Cluster
	members []*member
	program string   // in bin/
	flags   []string // for every etcd
}

type member struct {
	*harness.Process
	name, url, peerURL, dir string
}

func start(t *testing.T, flags ...string) *cluster { return startWith(t, "etcd", flags...) }

func startWith(t *testing.T, program string, flags ...string) *cluster {
	t.Parallel()
	c := &cluster{Cluster: harness.New(t), program: program, flags: flags}
	for i := range 3 {
		c.newMember(t, fmt.Sprint("m", i+1))
	}
	for _, m := range c.members {
		m.SetFlags("--initial-cluster=" + c.initialCluster())
		m.Launch(t)
	}
	c.Etcd = &harness.Daemon{URL: c.endpoints()}
	c.awaitHealth(t)
	return c
}

func (c *cluster) newMember(t *testing.T, name string) *member {
	url := func() string { return fmt.Sprint("https://127.0.0.1:", harness.Port()) }
	m := &member{name: name, url: url(), peerURL: url(), dir: filepath.Join(t.TempDir(), "data")}
	m.Process = harness.NewProcess(t, harness.Bin(t, c.program), "--name="+name, "--data-dir="+m.dir, "--log-level=error", harness.NoFsync,
		"--listen-client-urls="+m.url, "--advertise-client-urls="+m.url, "--listen-peer-urls="+m.peerURL, "--initial-advertise-peer-urls="+m.peerURL,
		"--cert-file="+c.PKI("etcd/server.crt"), "--key-file="+c.PKI("etcd/server.key"), "--trusted-ca-file="+c.PKI("etcd/ca.crt"), "--client-cert-auth",
		"--peer-cert-file="+c.PKI("etcd/server.crt"), "--peer-key-file="+c.PKI("etcd/server.key"), "--peer-trusted-ca-file="+c.PKI("etcd/ca.crt"),
		"--backend-batch-interval=10ms")
	m.SetFlags(c.flags...)
	c.members = append(c.members, m)
	return m
}

func (c *cluster) join(text func(*member) string) string {
	var parts []string
	for _, m := range c.members {
		parts = append(parts, text(m))
	}
	return strings.Join(parts, ",")
}

func (c *cluster) endpoints() string { return c.join(func(m *member) string { return m.url }) }

func (c *cluster) initialCluster() string {
	return c.join(func(m *member) string { return m.name + "=" + m.peerURL })
}

func (c *cluster) access(endpoints string) []string {
	return []string{"--endpoints=" + endpoints, "--cacert=" + c.PKI("etcd/ca.crt"),
		"--cert=" + c.PKI("apiserver-etcd-client.crt"), "--key=" + c.PKI("apiserver-etcd-client.key")}
}

func (c *cluster) command(t *testing.T, args ...string) *exec.Cmd {
	return exec.CommandContext(t.Context(), harness.Bin(t, "kermo-etcd-ops"), append(c.access(c.endpoints()), args...)...)
}

// background starts the tool as a process that the test can read and kill.
func (c *cluster) background(t *testing.T, args ...string) *harness.Process {
	p := harness.NewProcess(t, harness.Bin(t, "kermo-etcd-ops"), c.command(t, args...).Args[1:]...)
	p.Launch(t)
	return p
}

func (c *cluster) succeeds(t *testing.T, args ...string) string {
	t.Helper()
	said, err := c.command(t, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", args, err, said)
	}
	return string(said)
}

func fails(t *testing.T, cmd *exec.Cmd, want ...string) {
	t.Helper()
	said, err := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() != 1 {
		t.Fatalf("%v: got %v, want exit status 1\n%s", cmd.Args[1:], err, said)
	}
	says(t, string(said), want...)
}

func says(t *testing.T, text string, want ...string) {
	t.Helper()
	for _, part := range want {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

// decode returns a command's JSON, which status prints also when it fails.
func decode[T any](cmd *exec.Cmd) (result T, err error) {
	var stderr strings.Builder
	format := "--output=json"
	if filepath.Base(cmd.Path) == "etcdutl" {
		format = "--write-out=json"
	}
	cmd.Args, cmd.Stderr = append(cmd.Args, format), &stderr
	out, err := cmd.Output()
	if err = errors.Join(err, json.Unmarshal(out, &result)); err != nil {
		err = fmt.Errorf("%w\n%s%s", err, out, &stderr)
	}
	return result, err
}

type status struct {
	Quorum             bool
	FailuresSurvivable int
	Members            []struct {
		ID, Name                 string
		Leader, Learner, Healthy bool
		Revision, SizeBytes      int64
	}
	Alarms   []struct{ Kind string }
	Warnings []string
	Usage    []struct {
		Type    string
		Objects int
	}
}

func (c *cluster) await(t *testing.T, what string, holds func(status) bool) (s status) {
	t.Helper()
	harness.Eventually(t, what, func() (err error) {
		if s, err = decode[status](c.command(t, "status")); len(s.Members) == 0 || !holds(s) {
			time.Sleep(100 * time.Millisecond)
			return errors.Join(fmt.Errorf("%+v", s), err)
		}
		return nil
	})
	return s
}

func (c *cluster) awaitHealth(t *testing.T) status {
	t.Helper()
	return c.await(t, "three members are healthy", func(s status) bool { return s.FailuresSurvivable == 1 && len(s.Members) == 3 })
}

// roles returns the leader first.
func (c *cluster) roles(t *testing.T) (members []*member) {
	t.Helper()
	c.await(t, "there is a leader", func(s status) bool {
		members = slices.Clone(c.members)
		for _, listed := range s.Members {
			if i := slices.IndexFunc(members, func(m *member) bool { return m.name == listed.Name }); listed.Leader {
				members[0], members[i] = members[i], members[0]
				return true
			}
		}
		return false
	})
	return members
}

func (c *cluster) client(t *testing.T) *clientv3.Client {
	client, err := clientv3.New(c.clientConfig(t, c.endpoints()))
	harness.Must(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

func (c *cluster) clientConfig(t *testing.T, endpoints string) clientv3.Config {
	return clientv3.Config{Endpoints: strings.Split(endpoints, ","), TLS: c.EtcdTLS(t), Logger: zap.NewNop()}
}

func put(ctx context.Context, client *clientv3.Client, key string, size int) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	_, err := client.Put(ctx, key, strings.Repeat(rand.Text(), size/26+1))
	return err
}

// fill writes count values. The key's %d, if it has one, makes them different objects.
func (c *cluster) fill(t *testing.T, key string, count, size int) {
	t.Helper()
	client := c.client(t)
	for i := range count {
		harness.Eventually(t, "a write succeeds", func() error { return put(t.Context(), client, strings.ReplaceAll(key, "%d", fmt.Sprint(i)), size) })
	}
}

func (c *cluster) keys(t *testing.T, prefix string) map[string]bool {
	t.Helper()
	keys, client := map[string]bool{}, c.client(t)
	harness.Eventually(t, "the keys are read", func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		got, err := client.Get(ctx, prefix, clientv3.WithPrefix(), clientv3.WithKeysOnly())
		if err == nil {
			for _, kv := range got.Kvs {
				keys[string(kv.Key)] = true
			}
		}
		return err
	})
	return keys
}

// underLoad writes new keys while during runs, and then looks for each one that was acknowledged.
func (c *cluster) underLoad(t *testing.T, during func()) {
	t.Helper()
	ctx, stop := context.WithTimeout(t.Context(), 5*time.Minute)
	client := c.client(t)
	var acknowledged []string
	var writer sync.WaitGroup
	begun := make(chan struct{})
	writer.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			if key := fmt.Sprint("/load/", i); put(ctx, client, key, 100) == nil {
				if acknowledged = append(acknowledged, key); len(acknowledged) == 1 {
					close(begun)
				}
			}
			time.Sleep(3 * time.Millisecond)
		}
	})
	func() {
		defer writer.Wait()
		defer stop()
		select {
		case <-begun:
		case <-ctx.Done():
			t.Fatal("no write succeeds")
		}
		during()
	}()
	kept := c.keys(t, "/load/")
	if lost := slices.DeleteFunc(acknowledged, func(key string) bool { return kept[key] }); len(lost) > 0 {
		t.Errorf("acknowledged writes are lost: %v", lost)
	}
}
