package serving

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"kermo.dev/apiserver/internal/request"
)

const (
	clientPeriod = 30 * time.Second
	maxClients   = 256
	clientsShown = 20
	maxTextKept  = 100
)

// A client is one user's traffic. The fields after the counts describe the latest request.
type client struct {
	User     string `json:"user"`
	Requests int    `json:"requests"`
	Rejected int    `json:"rejected"`
	Verb     string `json:"verb"`
	Resource string `json:"resource"`
	Agent    string `json:"agent"`
	Address  string `json:"address"`
}

// Clients finds the users who send the most requests. Their names would be a label without bound, so
// they are no metric. Memory is bounded as in the Misra-Gries summary: a newcomer to a full table
// costs everyone one request, and so a count is short by at most a maxClients-th of all requests.
type Clients struct {
	mu                sync.Mutex
	period            time.Duration // the number of the current one
	current, previous map[string]*client
}

func (c *Clients) turn(now time.Duration) {
	period := now / clientPeriod
	if c.current != nil && period <= c.period {
		return
	}
	if c.previous = c.current; period > c.period+1 {
		c.previous = nil
	}
	c.period, c.current = period, map[string]*client{}
}

func (c *Clients) count(now time.Duration, info *request.Info, r *http.Request, code int) {
	name := "(not authenticated)"
	if info.User != nil {
		name = info.User.GetName()
	}
	agent := r.UserAgent()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.turn(now)
	entry := c.current[name]
	if entry == nil && len(c.current) == maxClients {
		maps.DeleteFunc(c.current, func(_ string, other *client) bool {
			other.Requests--
			return other.Requests == 0
		})
		return
	} else if entry == nil {
		entry = &client{User: name}
		c.current[name] = entry
	}
	if entry.Requests++; code == http.StatusTooManyRequests && info.Subresource != "eviction" {
		entry.Rejected++
	}
	entry.Address = r.RemoteAddr
	keepShort(&entry.Verb, info.Verb)
	keepShort(&entry.Resource, cmp.Or(info.Resource, info.Path))
	keepShort(&entry.Agent, agent)
}

// keepShort copies a part of a request only when it changes, and never holds on to the rest.
func keepShort(kept *string, text string) {
	if text = text[:min(len(text), maxTextKept)]; *kept != text {
		*kept = strings.Clone(text)
	}
}

type clientReport struct {
	Seconds float64  `json:"seconds"`
	Clients []client `json:"clients"`
}

func (c *Clients) report(now time.Duration) clientReport {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.turn(now)
	sums := map[string]client{}
	for _, period := range []map[string]*client{c.previous, c.current} {
		for name, entry := range period {
			sum := *entry
			sum.Requests += sums[name].Requests
			sum.Rejected += sums[name].Rejected
			sums[name] = sum
		}
	}
	busiest := slices.SortedFunc(maps.Values(sums), func(a, b client) int { return cmp.Or(b.Requests-a.Requests, strings.Compare(a.User, b.User)) })
	return clientReport{min(now, clientPeriod+now%clientPeriod).Seconds(), busiest[:min(len(busiest), clientsShown)]}
}

// ServeHTTP answers with the busiest users of the last 30 to 60 seconds.
func (c *Clients) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(c.report(uptime())) // the caller has gone
}
