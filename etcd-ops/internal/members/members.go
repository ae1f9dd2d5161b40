// Package members adds, removes and replaces the members of an etcd cluster.
//
// Each step follows from the cluster's present state alone, so a command that was interrupted is finished by
// running it again. No step is taken that would leave too few healthy voters for a quorum.
package members

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/types"

	"kermo.dev/etcd-ops/internal/cluster"
)

// changeLimit covers the five seconds for which etcd wants its members connected before it allows a change.
const changeLimit = 30 * time.Second

// A Newcomer is a member to be. It is known by its peer URLs, since etcd learns its name only when it starts.
type Newcomer struct {
	Name     string
	PeerURLs []string
	// Wait is how long it may take to start and catch up. With zero it is left as a learner.
	Wait time.Duration
}

// Joined says where a newcomer stands.
type Joined struct {
	ID      cluster.ID `json:"id"`
	Name    string     `json:"name"`
	Learner bool       `json:"learner"`
	// EtcdFlags are those that its etcd must be started with, on an empty data folder.
	EtcdFlags []string `json:"etcdFlags"`
}

func (n *Newcomer) check() error {
	urls, err := types.NewURLs(n.PeerURLs)
	if err != nil {
		return fmt.Errorf("--peer-urls: %w", err)
	}
	if n.Name == "" || strings.ContainsAny(n.Name, ",= ") {
		return fmt.Errorf("%q cannot be a member's name", n.Name)
	}
	n.PeerURLs = urls.StringSlice()
	return nil
}

func (n *Newcomer) isAt(m *cluster.Member) bool {
	return slices.ContainsFunc(m.PeerURLs, func(url string) bool { return slices.Contains(n.PeerURLs, url) })
}

func (n *Newcomer) flags(state *cluster.State) []string {
	var peers []string
	for _, m := range state.Members {
		name := m.String()
		if n.isAt(m) {
			name = n.Name
		}
		for _, url := range m.PeerURLs {
			peers = append(peers, name+"="+url)
		}
	}
	return []string{"--name=" + n.Name, "--initial-advertise-peer-urls=" + strings.Join(n.PeerURLs, ","),
		"--initial-cluster=" + strings.Join(peers, ","), "--initial-cluster-state=existing"}
}

// Add registers a learner, which cannot cost the cluster its quorum, and promotes it once it has caught up.
func Add(ctx context.Context, c *cluster.Cluster, n Newcomer) (joined Joined, err error) {
	if err := n.check(); err != nil {
		return joined, err
	}
	err = c.Until(ctx, changeLimit, func(state *cluster.State) error {
		m := state.Find(n.isAt)
		switch namesake := state.Find(func(m *cluster.Member) bool { return m.Name == n.Name }); {
		case namesake != nil && namesake != m:
			return cluster.Final(fmt.Errorf("%s is a member already, at %s: use `member replace`", n.Name, namesake.PeerURLs[0]))
		case m != nil && m.Name != "" && m.Name != n.Name:
			return cluster.Final(fmt.Errorf("%s belongs to the member %s", m.PeerURLs[0], m))
		case m != nil && !m.Learner && !m.Healthy && m.Name != "":
			return cluster.Final(fmt.Errorf("%s is a member already, and unhealthy (%s): if its data is lost, use `member replace`", m, m.Problem))
		case m != nil:
			joined = Joined{m.ID, n.Name, m.Learner, n.flags(state)}
			return nil
		}
		leader, err := state.Leader()
		if err == nil {
			_, err = cluster.Ask(ctx, c, leader.Conn.MemberAdd, &pb.MemberAddRequest{PeerURLs: n.PeerURLs, IsLearner: true})
		}
		if errors.Is(err, rpctypes.ErrGRPCTooManyLearners) {
			return cluster.Final(errors.New("another member is still a learner: finish adding it, or remove it"))
		}
		return fmt.Errorf("adding %s: %w", n.Name, cmp.Or(err, errUnconfirmed))
	})
	if err != nil || !joined.Learner || n.Wait == 0 {
		return joined, err
	}
	c.Say("%s is a learner. Start its etcd on an empty data folder, with: %s", n.Name, strings.Join(joined.EtcdFlags, " "))
	if err := promote(ctx, c, joined.ID, n.Wait); err != nil {
		return joined, fmt.Errorf("%s is still a learner; run this command again to go on: %w", n.Name, err)
	}
	joined.Learner = false
	return joined, nil
}

// errUnconfirmed makes the next survey confirm a change, whose reply may also have been lost.
var errUnconfirmed = errors.New("the change does not show in the list of members")

func promote(ctx context.Context, c *cluster.Cluster, id cluster.ID, limit time.Duration) error {
	return c.Until(ctx, limit, func(state *cluster.State) error {
		switch m := state.Member(id); {
		case m == nil:
			return cluster.Final(errors.New("it was removed meanwhile"))
		case !m.Learner:
			return nil
		case !m.Healthy:
			return errors.New(m.Problem)
		}
		leader, err := state.Leader()
		if err == nil {
			_, err = cluster.Ask(ctx, c, leader.Conn.MemberPromote, &pb.MemberPromoteRequest{ID: uint64(id)})
		}
		return err
	})
}

func named(name string) func(*cluster.Member) bool {
	return func(m *cluster.Member) bool { return m.Name == name && name != "" || m.ID.String() == name }
}

// Remove takes out the member with a name or ID.
func Remove(ctx context.Context, c *cluster.Cluster, name string) (*cluster.Member, error) {
	state, err := c.Survey(ctx)
	if err != nil {
		return nil, err
	}
	if err := clearAlarmsOfTheGone(ctx, c, state); err != nil { // an earlier run may have got no further
		return nil, err
	}
	found := state.Select(named(name))
	if len(found) != 1 {
		return nil, fmt.Errorf("%q names %d of the members %v: give one name or ID", name, len(found), state.Members)
	}
	return found[0], remove(ctx, c, found[0].ID)
}

func remove(ctx context.Context, c *cluster.Cluster, id cluster.ID) error {
	return c.Until(ctx, changeLimit, func(state *cluster.State) error {
		m, rest := state.Member(id), state.Without(id)
		switch {
		case m == nil:
			return clearAlarmsOfTheGone(ctx, c, state)
		case len(rest.Voters()) == 0:
			return cluster.Final(fmt.Errorf("%s is the only voting member", m))
		case state.Spare() < 0:
			return cluster.Final(fmt.Errorf("there is no quorum to remove %s with (%s): start the members again, or see `recover-quorum`", m, state.Problems()))
		case rest.Spare() < 0:
			return cluster.Final(fmt.Errorf("removing %s would lose the quorum: first mend or remove %s", m, rest.Problems()))
		}
		leader, err := state.Leader()
		if leader == m {
			err = c.HandOver(ctx, state, leader)
		} else if err == nil {
			_, err = cluster.Ask(ctx, c, leader.Conn.MemberRemove, &pb.MemberRemoveRequest{ID: uint64(id)})
		}
		return fmt.Errorf("removing %s: %w", m, cmp.Or(err, errUnconfirmed))
	})
}

// clearAlarmsOfTheGone lets the cluster take writes again: etcd keeps a CORRUPT alarm after its member has left.
func clearAlarmsOfTheGone(ctx context.Context, c *cluster.Cluster, state *cluster.State) error {
	for _, alarm := range state.Alarms {
		// With the ID 0, etcd could not tell which member is wrong.
		if alarm.Member == 0 || !state.Corrupt(alarm.Member) || state.Member(alarm.Member) != nil {
			continue
		}
		leader, err := state.Leader()
		if err == nil {
			c.Say("clearing the CORRUPT alarm of %s, which is no member any more", alarm.Member)
			_, err = cluster.Ask(ctx, c, leader.Conn.Alarm, &pb.AlarmRequest{Action: pb.AlarmRequest_DEACTIVATE, MemberID: uint64(alarm.Member), Alarm: pb.AlarmType_CORRUPT})
		}
		if err != nil {
			return fmt.Errorf("clearing the CORRUPT alarm of %s: %w", alarm.Member, err)
		}
	}
	return nil
}

// Replace puts a newcomer in the place of the member with the name or ID old.
//
// A healthy member stays until the newcomer votes, if the two differ in name and address. Any other goes first:
// a dead voter only raises the quorum.
func Replace(ctx context.Context, c *cluster.Cluster, old string, n Newcomer) (Joined, error) {
	if err := n.check(); err != nil {
		return Joined{}, err
	}
	state, err := c.Survey(ctx)
	if err != nil {
		return Joined{}, err
	}
	if err := clearAlarmsOfTheGone(ctx, c, state); err != nil { // an earlier run may have got no further
		return Joined{}, err
	}
	// In the same place and under the same name, a learner or a healthy voter is the newcomer of an earlier run.
	isNewcomer := func(m *cluster.Member) bool {
		return n.isAt(m) && m.Name == n.Name && m.ID.String() != old && (m.Learner || m.Healthy) && !state.Corrupt(m.ID)
	}
	leaving := state.Find(func(m *cluster.Member) bool { return named(old)(m) && !isNewcomer(m) })
	if leaving == nil {
		if m := state.Find(isNewcomer); m != nil && !m.Learner && m.Name == old {
			c.Say("%s is healthy, so it is taken for the new member. To rebuild it all the same, run `member replace %s --name %[1]s`", m, m.ID)
		} else {
			c.Say("no member %s is left to remove", old)
		}
		return Add(ctx, c, n)
	}
	if n.Name == leaving.ID.String() {
		return Joined{}, errors.New("give the new member's --name")
	}
	for _, m := range state.Without(leaving.ID).Members { // find out before anything is removed
		if m.Name != "" && n.isAt(m) != (m.Name == n.Name) {
			return Joined{}, fmt.Errorf("the new name or peer URL is that of the member %s at %s", m, m.PeerURLs[0])
		}
	}
	if !leaving.Healthy || state.Corrupt(leaving.ID) || n.isAt(leaving) || leaving.Name == n.Name {
		c.Say("removing %s (%s)", leaving, leaving.ID)
		if err := remove(ctx, c, leaving.ID); err != nil {
			return Joined{}, err
		}
		return Add(ctx, c, n)
	}
	joined, err := Add(ctx, c, n)
	if err != nil || joined.Learner {
		return joined, err
	}
	c.Say("removing %s (%s)", leaving, leaving.ID)
	return joined, remove(ctx, c, leaving.ID)
}
