package cluster

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// An ID is written in hexadecimal, as etcd's own tools show it. As a JSON number it would lose digits.
type ID uint64

func (id ID) String() string { return strconv.FormatUint(uint64(id), 16) }

// MarshalText implements encoding.TextMarshaler.
func (id ID) MarshalText() ([]byte, error) { return []byte(id.String()), nil }

// A Member is healthy if it is who the list says, has a leader and, unless it is a learner, serves a
// linearizable read. Being out of space is an alarm of the cluster, and no member's ill health.
type Member struct {
	ID         ID       `json:"id"`
	Name       string   `json:"name"` // empty until it has started
	PeerURLs   []string `json:"peerURLs"`
	ClientURLs []string `json:"clientURLs"`
	Learner    bool     `json:"learner"`
	Leader     bool     `json:"leader"`
	Healthy    bool     `json:"healthy"`
	Problem    string   `json:"problem,omitempty"`

	Version        string  `json:"version,omitempty"`
	Term           uint64  `json:"term"`
	AppliedIndex   uint64  `json:"appliedIndex"`
	Revision       int64   `json:"revision"`
	Size           int64   `json:"sizeBytes"`
	SizeInUse      int64   `json:"sizeInUseBytes"`
	Quota          int64   `json:"quotaBytes,omitempty"` // etcd 3.5 does not tell
	LatencySeconds float64 `json:"latencySeconds"`

	Conn  *Conn `json:"-"` // nil if it did not answer
	Given bool  `json:"-"` // one of the given endpoints leads to it
}

func (m *Member) String() string { return cmp.Or(m.Name, m.ID.String()) }

// An Alarm is NOSPACE or CORRUPT.
type Alarm struct {
	Member ID     `json:"member"`
	Kind   string `json:"kind"`
}

// State is what one survey found.
type State struct {
	ID      ID        `json:"clusterID"`
	Members []*Member `json:"members"`
	Alarms  []Alarm   `json:"alarms"`
}

// Select returns the members that keep accepts.
func (s *State) Select(keep func(*Member) bool) []*Member {
	return slices.DeleteFunc(slices.Clone(s.Members), func(m *Member) bool { return !keep(m) })
}

// Find returns the first member that match accepts, or nil.
func (s *State) Find(match func(*Member) bool) *Member {
	if i := slices.IndexFunc(s.Members, match); i >= 0 {
		return s.Members[i]
	}
	return nil
}

// Member returns the member with an ID, or nil.
func (s *State) Member(id ID) *Member { return s.Find(func(m *Member) bool { return m.ID == id }) }

// Leader returns the leader, or an error that says why no healthy one answers.
func (s *State) Leader() (*Member, error) {
	if leader := s.Find(func(m *Member) bool { return m.Leader && m.Healthy }); leader != nil {
		return leader, nil
	}
	return nil, fmt.Errorf("no healthy leader answers: %s", s.Problems())
}

// Voters returns the members that count for quorum.
func (s *State) Voters() []*Member { return s.Select(func(m *Member) bool { return !m.Learner }) }

// Spare returns how many more voters may fail. It is negative if too few are healthy for a quorum.
func (s *State) Spare() int {
	healthy := s.Select(func(m *Member) bool { return m.Healthy && !m.Learner })
	return len(healthy) - (len(s.Voters())/2 + 1)
}

// Without returns the state that the removal of a member would leave.
func (s *State) Without(id ID) *State {
	return &State{ID: s.ID, Alarms: s.Alarms, Members: s.Select(func(m *Member) bool { return m.ID != id })}
}

// OutOfSpace reports whether the NOSPACE alarm is raised.
func (s *State) OutOfSpace() bool {
	return slices.ContainsFunc(s.Alarms, func(a Alarm) bool { return a.Kind == "NOSPACE" })
}

// Corrupt reports whether the CORRUPT alarm is raised for a member.
func (s *State) Corrupt(id ID) bool { return slices.Contains(s.Alarms, Alarm{id, "CORRUPT"}) }

// Problems names what is wrong with each unhealthy member.
func (s *State) Problems() string {
	var problems []string
	for _, m := range s.Members {
		if !m.Healthy {
			problems = append(problems, fmt.Sprintf("%s: %s", m, m.Problem))
		}
	}
	return cmp.Or(strings.Join(problems, "; "), "an election is under way")
}

// Warnings returns what an operator should know beyond the members' health.
func (s *State) Warnings() []string {
	warnings := []string{}
	warn := func(format string, args ...any) { warnings = append(warnings, fmt.Sprintf(format, args...)) }
	if voters := len(s.Voters()); voters%2 == 0 {
		warn("an even number of voting members: %d survive no more failures than %d", voters, voters-1)
	}
	for _, m := range s.Members {
		if m.Learner {
			warn("%s is a learner and has no vote: finish with `member add`", m)
		}
		if m.Quota > 0 && m.Size > m.Quota/10*8 {
			warn("%s is at %d%% of its quota", m, m.Size*100/m.Quota)
		}
	}
	return warnings
}
