// Package etcdmember adds this host to a stacked etcd and takes it out, by running kermo-etcd-ops,
// which guards the quorum. Every call can be repeated after an interruption.
package etcdmember

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"

	"kermo.dev/bootstrap/internal/pki"
)

// Member is this host's place in etcd.
type Member struct {
	Programs  string // the folder of kermo-etcd-ops
	Store     pki.Store
	Endpoints []string // of any members
	Name      string
	PeerURL   string
}

type listed struct {
	ID       string   `json:"id"`
	Name     string   `json:"name"` // empty until it has started
	PeerURLs []string `json:"peerURLs"`
}

// Add registers the member as a learner, and returns etcd's --initial-cluster for it. One that has
// run before and lost its data is replaced: it has forgotten what it voted for.
func (m Member) Add(ctx context.Context) (initialCluster string, err error) {
	self, _, err := m.find(ctx)
	if err != nil {
		return "", err
	}
	args := []string{"add", m.Name}
	if self != nil && self.Name != "" {
		args = []string{"replace", self.ID, "--name", m.Name}
	}
	var joined struct {
		EtcdFlags []string `json:"etcdFlags"`
	}
	if err := m.run(ctx, &joined, append(args, "--peer-urls", m.PeerURL, "--wait=0")...); err != nil {
		return "", err
	}
	for _, flag := range joined.EtcdFlags {
		if value, found := strings.CutPrefix(flag, "--initial-cluster="); found {
			return value, nil
		}
	}
	return "", fmt.Errorf("kermo-etcd-ops named no --initial-cluster among %v", joined.EtcdFlags)
}

// Promote waits for the member to catch up, and gives it its vote.
func (m Member) Promote(ctx context.Context, timeout time.Duration) error {
	return m.run(ctx, &struct{}{}, "add", m.Name, "--peer-urls", m.PeerURL, "--wait", timeout.String())
}

// Reachable returns why no member answers, if none does.
func (m Member) Reachable(ctx context.Context) error {
	_, _, err := m.find(ctx)
	return err
}

// Remove takes the member out, unless it is the last.
func (m Member) Remove(ctx context.Context) error {
	self, count, err := m.find(ctx)
	if err != nil || self == nil || count == 1 {
		return err
	}
	return m.run(ctx, &struct{}{}, "remove", self.ID)
}

func (m Member) find(ctx context.Context) (self *listed, count int, err error) {
	var members []listed
	err = m.run(ctx, &members, "list")
	if i := slices.IndexFunc(members, func(other listed) bool { return slices.Contains(other.PeerURLs, m.PeerURL) }); i >= 0 {
		self = &members[i]
	}
	return self, len(members), err
}

func (m Member) run(ctx context.Context, result any, args ...string) error {
	command := exec.CommandContext(ctx, m.Programs+"/kermo-etcd-ops", append([]string{
		"--output=json", "--endpoints=" + strings.Join(m.Endpoints, ","), "--cacert=" + m.Store.Path("etcd/ca.crt"),
		"--cert=" + m.Store.Path("etcd/healthcheck-client.crt"), "--key=" + m.Store.Path("etcd/healthcheck-client.key"), "member",
	}, args...)...)
	var complaints bytes.Buffer
	command.Stderr = &complaints
	output, err := command.Output()
	if err != nil {
		return fmt.Errorf("kermo-etcd-ops member %s: %w: %s", args[0], err, bytes.TrimSpace(complaints.Bytes()))
	}
	return json.Unmarshal(output, result)
}
