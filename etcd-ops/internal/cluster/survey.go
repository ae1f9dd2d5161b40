package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// A probe is what one URL said about itself.
type probe struct {
	conn    *Conn
	status  *pb.StatusResponse // nil if it did not answer
	list    *pb.MemberListResponse
	latency time.Duration
	err     error
}

// Survey asks every member for its state. It works without a quorum, and fails only if nobody answers.
func (c *Cluster) Survey(ctx context.Context) (*State, error) {
	probes := map[string]*probe{}
	c.probeAll(ctx, probes, slices.Concat(c.access.Endpoints, c.known))
	source, err := c.bestInformed(probes)
	if err != nil {
		return nil, err
	}
	c.known = nil
	for _, m := range source.list.Members {
		c.known = append(c.known, m.ClientURLs...)
	}
	c.probeAll(ctx, probes, c.known)

	state := &State{ID: c.id, Alarms: []Alarm{}}
	for _, listed := range source.list.Members {
		m := &Member{ID: ID(listed.ID), Name: listed.Name, PeerURLs: listed.PeerURLs, ClientURLs: append([]string{}, listed.ClientURLs...), Learner: listed.IsLearner}
		c.describe(m, probes)
		state.Members = append(state.Members, m)
	}
	slices.SortFunc(state.Members, func(a, b *Member) int { return cmp.Compare(a.String(), b.String()) })
	// The status carries the alarms as text. Asking for them properly would be a raft proposal, which needs a quorum.
	for _, text := range source.status.Errors {
		if match := alarmText.FindStringSubmatch(text); match != nil {
			id, _ := strconv.ParseUint(match[1], 10, 64) // an alarm of member 0 has no ID
			state.Alarms = append(state.Alarms, Alarm{ID(id), match[2]})
		}
	}
	return state, nil
}

var alarmText = regexp.MustCompile(`(?:memberID:\s*(\d+)\s+)?alarm:\s*(\w+)`)

func (c *Cluster) probeAll(ctx context.Context, probes map[string]*probe, endpoints []string) {
	var running sync.WaitGroup
	for _, endpoint := range endpoints {
		if probes[endpoint] != nil {
			continue
		}
		p := &probe{}
		probes[endpoint] = p
		if p.conn, p.err = c.conn(endpoint); p.err == nil {
			running.Go(func() { p.err = c.probe(ctx, p) })
		}
	}
	running.Wait()
}

func (c *Cluster) probe(ctx context.Context, p *probe) (err error) {
	if p.status, err = Ask(ctx, c, p.conn.Status, &pb.StatusRequest{}); err != nil {
		return err
	}
	if p.status.Leader == 0 {
		err = errors.New("it has no leader")
	} else {
		began := time.Now()
		_, err = Ask(ctx, c, p.conn.Range, &pb.RangeRequest{Key: []byte("health"), Serializable: p.status.IsLearner})
		p.latency = time.Since(began)
	}
	if p.status.IsLearner { // it does not list members
		return err
	}
	// After the linearizable read, the member's own list is current. Without a quorum it is the best there is.
	var listErr error
	p.list, listErr = Ask(ctx, c, p.conn.MemberList, &pb.MemberListRequest{})
	return cmp.Or(err, listErr)
}

// bestInformed picks whose member list counts: a healthy member's, and among equals the most advanced one's.
func (c *Cluster) bestInformed(probes map[string]*probe) (best *probe, err error) {
	var failures []error
	var first *probe
	for _, endpoint := range c.access.Endpoints {
		switch p := probes[endpoint]; {
		case p.list == nil:
			failures = append(failures, fmt.Errorf("%s: %w", endpoint, cmp.Or(p.err, errors.New("it is a learner"))))
		case first == nil:
			first, c.id = p, ID(p.status.Header.ClusterId)
		case p.status.Header.ClusterId != uint64(c.id):
			return nil, fmt.Errorf("%s and %s belong to different clusters", first.conn.URL, p.conn.URL)
		}
	}
	for _, p := range probes {
		if p.list == nil || p.status.Header.ClusterId != uint64(c.id) {
			continue
		}
		if best == nil || p.err == nil && best.err != nil ||
			(p.err == nil) == (best.err == nil) && p.status.RaftAppliedIndex > best.status.RaftAppliedIndex {
			best = p
		}
	}
	if best == nil {
		return nil, fmt.Errorf("no etcd member answers: %w", errors.Join(failures...))
	}
	return best, nil
}

func (c *Cluster) describe(m *Member, probes map[string]*probe) {
	isIt := func(endpoint string) bool {
		s := probes[endpoint].status
		return s != nil && s.Header.MemberId == uint64(m.ID) && s.Header.ClusterId == uint64(c.id)
	}
	m.Given = slices.ContainsFunc(c.access.Endpoints, isIt)
	candidates := slices.Concat(c.access.Endpoints, m.ClientURLs)
	at := slices.IndexFunc(candidates, isIt)
	switch {
	case at >= 0:
	case len(m.ClientURLs) == 0:
		m.Problem = "it has not started"
		return
	case probes[m.ClientURLs[0]].status != nil:
		m.Problem = "another etcd answers at " + m.ClientURLs[0]
		return
	default:
		m.Problem = probes[m.ClientURLs[0]].err.Error()
		return
	}
	p := probes[candidates[at]]
	s := p.status
	m.Conn, m.Healthy, m.Leader, m.LatencySeconds = p.conn, p.err == nil, s.Leader == uint64(m.ID), p.latency.Seconds()
	m.Version, m.Term, m.AppliedIndex, m.Revision = s.Version, s.RaftTerm, s.RaftAppliedIndex, s.Header.Revision
	m.Size, m.SizeInUse, m.Quota = s.DbSize, s.DbSizeInUse, s.DbSizeQuota
	if p.err != nil {
		m.Problem = p.err.Error()
	}
}
