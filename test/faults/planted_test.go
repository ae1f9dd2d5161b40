package faults

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
)

// A bug stands between the clients and a sound apiserver.
type bug func(request *http.Request, sound http.RoundTripper) (*http.Response, error)

type buggy struct {
	bug
	sound http.RoundTripper
}

func (b buggy) RoundTrip(request *http.Request) (*http.Response, error) {
	return b.bug(request, b.sound)
}

func isWatch(request *http.Request) bool { return request.URL.Query().Has("watch") }

// staleReads answers each read with what the last one found: a true snapshot, but an old one.
func staleReads() bug {
	var last sync.Map
	return func(request *http.Request, sound http.RoundTripper) (*http.Response, error) {
		response, err := sound.RoundTrip(request)
		if err != nil || request.Method != http.MethodGet || isWatch(request) || response.StatusCode != http.StatusOK {
			return response, err
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		if old, found := last.Swap(request.URL.Path, body); found {
			body = old.([]byte)
		}
		return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(bytes.NewReader(body))}, err
	}
}

// thirdEventComes sends each watch's third event that many times.
func thirdEventComes(times int) bug {
	return func(request *http.Request, sound http.RoundTripper) (*http.Response, error) {
		response, err := sound.RoundTrip(request)
		if err != nil || !isWatch(request) {
			return response, err
		}
		reader, writer := io.Pipe()
		go func() {
			defer response.Body.Close()
			defer writer.Close()
			for lines, n := bufio.NewScanner(response.Body), 1; lines.Scan(); n++ {
				line := lines.Text() + "\n"
				if n == 3 {
					line = strings.Repeat(line, times)
				}
				_, _ = io.WriteString(writer, line) // the request's end ends the loop
			}
		}()
		return &http.Response{StatusCode: response.StatusCode, Body: reader}, nil
	}
}

func writesWithoutCompare(request *http.Request, sound http.RoundTripper) (*http.Response, error) {
	if request.Method == http.MethodPut {
		body, _ := io.ReadAll(request.Body) // it is in memory
		body = regexp.MustCompile(`,"resourceVersion":"\d+"`).ReplaceAll(body, nil)
		request.Body, request.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	}
	return sound.RoundTrip(request)
}

func lostUpdates(request *http.Request, sound http.RoundTripper) (*http.Response, error) {
	if request.Method == http.MethodPut {
		request.URL.RawQuery = "dryRun=All"
	}
	return sound.RoundTrip(request)
}

func refusedYetStored(request *http.Request, sound http.RoundTripper) (*http.Response, error) {
	response, err := sound.RoundTrip(request)
	if err == nil && request.Method == http.MethodPut {
		response.StatusCode = http.StatusServiceUnavailable
	}
	return response, err
}

// shortLists leaves out each list's first row.
func shortLists(request *http.Request, sound http.RoundTripper) (*http.Response, error) {
	response, err := sound.RoundTrip(request)
	if err != nil || !request.URL.Query().Has("labelSelector") || isWatch(request) {
		return response, err
	}
	defer response.Body.Close()
	var list corev1.ConfigMapList
	if err := json.NewDecoder(response.Body).Decode(&list); err != nil {
		return nil, err
	}
	list.Items = list.Items[min(1, len(list.Items)):]
	body, err := json.Marshal(list)
	return &http.Response{StatusCode: response.StatusCode, Body: io.NopCloser(bytes.NewReader(body))}, err
}

// serverAt returns the way to an apiserver, on connections of its own.
func serverAt(t testing.TB, config *rest.Config) server {
	secure, err := rest.TLSConfigFor(config)
	harness.Must(t, err)
	transport := &http.Transport{
		TLSClientConfig: secure, DialContext: config.Dial, TLSHandshakeTimeout: 3 * time.Second, ForceAttemptHTTP2: true,
		HTTP2: &http.HTTP2Config{SendPingTimeout: 2 * time.Second, PingTimeout: 2 * time.Second},
	}
	t.Cleanup(transport.CloseIdleConnections)
	return server{config.Host, transport}
}

func (c *clients) awaitRequests(t *testing.T, n int) {
	goal := len(c.ops.all()) + n
	harness.Eventually(t, "the clients go on", func() error {
		if len(c.ops.all()) < goal {
			return errors.New("they have made too few requests")
		}
		return nil
	})
}

func TestTheChecksCatchPlantedBugs(t *testing.T) {
	t.Parallel()
	cluster := harness.Start(t)
	truth, sound := openLedger(t, clientv3.Config{Endpoints: []string{cluster.Etcd.URL}, TLS: cluster.EtcdTLS(t)}), serverAt(t, cluster.Config())
	for _, c := range []struct {
		name string
		bug
		finding string
	}{
		{"stale-read", staleReads(), "not linearizable"},
		{"dropped-event", thirdEventComes(0), "differs from etcd"},
		{"doubled-event", thirdEventComes(2), "differs from etcd"},
		{"no-compare", writesWithoutCompare, "not linearizable"},
		{"lost-write", lostUpdates, "an acknowledged write is lost"},
		{"refused-write", refusedYetStored, "a refused write is stored"},
		{"short-list", shortLists, "is no snapshot"},
		{"none", thirdEventComes(1), ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			cluster.Kubectl(t, "create", "namespace", c.name)
			clients := startClients(t, []server{{sound.url, buggy{c.bug, sound.transport}}}, c.name, 1, time.Millisecond)
			clients.awaitRequests(t, 600)
			clients.finish(t)
			found := newHistory(clients, truth.catchUp(t)).violations()
			if c.finding == "" {
				report(t, found)
			} else if !slices.ContainsFunc(found, func(violation string) bool { return strings.Contains(violation, c.finding) }) {
				t.Errorf("no violation says %q: %.2000q", c.finding, found)
			}
		})
	}
}
