package faults

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
)

// The clients use a few ConfigMaps as registers. No value is written twice.
var registers = []string{"a", "b", "c", "d"}

// A version is what a register holds. The zero version is an absent register.
type version struct {
	value    string
	revision int64
}

func versionOf(m *corev1.ConfigMap) version {
	return version{m.Data["value"], parseRevision(m.ResourceVersion)}
}

func parseRevision(text string) int64 {
	revision, _ := strconv.ParseInt(text, 10, 64) // 0 matches no change, which the checks report
	return revision
}

// An op is one request, and what came of it.
type op struct {
	verb, name string
	value      string  // to write
	expected   version // by an update or a delete
	begin, end time.Duration

	code     int // 0 if there was no whole answer
	got      version
	rows     map[string]version // of a list
	revision int64              // of a list
}

// An event is one line of a watch.
type event struct {
	deleted bool
	name    string
	version
}

// A stretch is what one watch request brought. Its client was complete up to from before, and to afterwards.
type stretch struct {
	from, to int64
	events   []event
}

// server is the way to one apiserver. It is plain HTTP, since a client library would retry and hide outcomes.
type server struct {
	url       string
	transport http.RoundTripper
}

// clients write, read and watch the registers of one namespace through all servers.
type clients struct {
	namespace string
	servers   []server
	written   atomic.Int64

	writers, watchers *crew
	ops               record[op]
	stretches         record[stretch]
	reached           [3]atomic.Int64 // by each watcher
}

func startClients(t testing.TB, servers []server, namespace string, seed uint64, pause time.Duration) *clients {
	c := &clients{namespace: namespace, servers: servers, writers: newCrew(t), watchers: newCrew(t)}
	for i := range uint64(6) {
		random, known := rand.New(rand.NewPCG(seed, i)), map[string]version{}
		c.writers.repeat(pause, func(ctx context.Context) {
			o := c.choose(random, known)
			if o = c.do(ctx, c.pick(random), o); o.code == http.StatusNotFound || o.got.revision != 0 {
				known[o.name] = o.got
			}
		})
	}
	for i := range c.reached {
		random, from := rand.New(rand.NewPCG(seed, 100+uint64(i))), int64(0)
		c.watchers.repeat(pause, func(ctx context.Context) {
			if from == 0 {
				from = c.do(ctx, c.pick(random), op{verb: "list"}).revision
			} else {
				from = c.watch(ctx, c.pick(random), from, time.Duration(200+random.IntN(3000))*time.Millisecond)
			}
			c.reached[i].Store(from)
		})
	}
	return c
}

func (c *clients) pick(random *rand.Rand) server { return c.servers[random.IntN(len(c.servers))] }

func (c *clients) choose(random *rand.Rand, known map[string]version) op {
	verbs := []string{"get", "get", "list", "list", "create", "create", "patch", "update", "update", "delete"}
	o := op{verb: verbs[random.IntN(len(verbs))], name: registers[random.IntN(len(registers))]}
	if o.verb == "update" || o.verb == "delete" {
		if o.expected = known[o.name]; o.expected.revision == 0 {
			o.verb = "get"
		}
	}
	if o.verb == "create" || o.verb == "patch" || o.verb == "update" {
		o.value = fmt.Sprint("v", c.written.Add(1))
	}
	return o
}

func (c *clients) request(ctx context.Context, s server, o op) (*http.Request, error) {
	collection := s.url + "/api/v1/namespaces/" + c.namespace + "/configmaps"
	method, url, contentType, body := http.MethodGet, collection+"/"+o.name, "application/json", []byte(nil)
	object := func(more string) []byte {
		return fmt.Appendf(nil, `{"metadata":{"name":%q,"labels":{"register":""}%s},"data":{"value":%q}}`, o.name, more, o.value)
	}
	switch o.verb {
	case "list":
		url = collection + "?labelSelector=register"
	case "watch":
		url = fmt.Sprint(collection, "?labelSelector=register&watch=true&allowWatchBookmarks=true&resourceVersion=", o.revision)
	case "create":
		method, url, body = http.MethodPost, collection, object("")
	case "patch":
		method, contentType, body = http.MethodPatch, "application/merge-patch+json", object("")
	case "update":
		method, body = http.MethodPut, object(fmt.Sprintf(`,"resourceVersion":"%d"`, o.expected.revision))
	case "delete":
		method, body = http.MethodDelete, fmt.Appendf(nil, `{"preconditions":{"resourceVersion":"%d"}}`, o.expected.revision)
	}
	request, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(body))
	if err == nil {
		request.Header.Set("Content-Type", contentType)
	}
	return request, err
}

// do makes a request and records it.
func (c *clients) do(ctx context.Context, s server, o op) op {
	ctx, cancel := context.WithTimeout(ctx, 4*time.Second)
	defer cancel()
	o.begin = now()
	var answer struct {
		corev1.ConfigMap
		Items []corev1.ConfigMap
	}
	request, err := c.request(ctx, s, o)
	if err != nil {
		panic(err)
	}
	if response, err := s.transport.RoundTrip(request); err == nil {
		if json.NewDecoder(response.Body).Decode(&answer) == nil {
			o.code = response.StatusCode
		}
		response.Body.Close()
	}
	o.end = now()
	if o.succeeded() && o.verb == "list" {
		o.rows, o.revision = map[string]version{}, parseRevision(answer.ResourceVersion)
		for _, item := range answer.Items {
			o.rows[item.Name] = versionOf(&item)
		}
	} else if o.succeeded() && o.verb != "delete" {
		o.got = versionOf(&answer.ConfigMap)
	}
	c.ops.add(o)
	return o
}

func (o op) succeeded() bool { return o.code == http.StatusOK || o.code == http.StatusCreated }

// watch follows one server for a while, and returns where to resume: 0 if it must list again.
func (c *clients) watch(ctx context.Context, s server, from int64, limit time.Duration) int64 {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	request, err := c.request(ctx, s, op{verb: "watch", revision: from})
	if err != nil {
		panic(err)
	}
	response, err := s.transport.RoundTrip(request)
	if err != nil {
		return from
	}
	defer response.Body.Close()
	seen := stretch{from: from, to: from}
	defer func() { c.stretches.add(seen) }()
	for lines := json.NewDecoder(response.Body); response.StatusCode == http.StatusOK; {
		var line struct {
			Type   string
			Object struct {
				corev1.ConfigMap
				Reason metav1.StatusReason
			}
		}
		if lines.Decode(&line) != nil || line.Type == "ERROR" {
			if line.Object.Reason == metav1.StatusReasonExpired {
				return 0
			}
			break
		}
		v := versionOf(&line.Object.ConfigMap)
		if seen.to = v.revision; line.Type != "BOOKMARK" {
			seen.events = append(seen.events, event{line.Type == "DELETED", line.Object.Name, v})
		}
	}
	return seen.to
}

// finish stops the clients once every watcher has come to the last write, so that no gap hides at the end.
func (c *clients) finish(t testing.TB) {
	c.writers.stop()
	var last op
	harness.Eventually(t, "a last write succeeds", func() error {
		for _, verb := range []string{"create", "patch"} {
			if last = c.do(t.Context(), c.servers[0], op{verb: verb, name: registers[0], value: fmt.Sprint("v", c.written.Add(1))}); last.got.revision != 0 {
				return nil
			}
		}
		return fmt.Errorf("the answer is %d", last.code)
	})
	harness.Eventually(t, "every watcher has seen the last write", func() error {
		for i := range c.reached {
			if c.reached[i].Load() < last.got.revision {
				return errors.New("one lags")
			}
		}
		return nil
	})
	c.watchers.stop()
}
