package access

import (
	"context"
	"maps"
	"net/http"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
)

// recordedWalk has what upstream 1.34.3 answers. TestRecordedWalkIsUpstreams checks and rewrites it.
const recordedWalk = "testdata/walk.txt"

var methodOfVerb = map[string]string{
	"get": "GET", "list": "GET", "watch": "GET", "create": "POST", "update": "PUT", "patch": "PATCH", "delete": "DELETE", "deletecollection": "DELETE",
}

var otherPaths = []string{
	"/", "/api", "/api/v1", "/apis", "/apis/apps", "/apis/apps/v1", "/version", "/healthz", "/healthz/ping", "/livez", "/livez/ping", "/readyz", "/readyz/ping",
	"/metrics", "/metrics/slis", "/openapi/v2", "/openapi/v3", "/openid/v1/jwks", "/.well-known/openid-configuration",
	"/debug/pprof/", "/debug/pprof/cmdline", "/debug/flags/v", "/logs/", "/configz", "/statusz", "/nonsense",
}

// routes lists a request for every verb of everything in discovery, and for the other paths.
func routes(t *testing.T, c *harness.Cluster) (all []string) {
	_, groups, err := c.Client(t).Discovery().ServerGroupsAndResources()
	harness.Must(t, err)
	for _, group := range groups {
		root := "/apis/" + group.GroupVersion
		if group.GroupVersion == "v1" {
			root = "/api/v1"
		}
		for _, resource := range group.APIResources {
			for _, verb := range resource.Verbs {
				all = append(all, routesOf(root, resource, verb)...)
			}
		}
	}
	for _, other := range otherPaths {
		all = append(all, "GET "+other, "POST "+other)
	}
	return all
}

// routesOf names objects that do not exist, but for the node's own name, w1.
func routesOf(root string, resource metav1.APIResource, verb string) (routes []string) {
	plural, subresource, _ := strings.Cut(resource.Name, "/")
	onCollection := subresource == "" && slices.Contains([]string{"list", "watch", "create", "deletecollection"}, verb)
	scopes, names := []string{""}, []string{"absent"}
	if resource.Namespaced {
		scopes = []string{"namespaces/ours", "namespaces/theirs"}
		if verb == "list" || verb == "watch" {
			scopes = append(scopes, "")
		}
	}
	if plural == "leases" {
		scopes = append(scopes, "namespaces/kube-node-lease")
	}
	if onCollection {
		names = []string{""}
	} else if plural == "nodes" || plural == "csinodes" || plural == "leases" {
		names = append(names, "w1")
	}
	for _, scope := range scopes {
		for _, name := range names {
			route := methodOfVerb[verb] + " " + path.Join(root, scope, plural, name, subresource)
			if verb == "watch" {
				route += "?watch=true"
			}
			routes = append(routes, route)
		}
	}
	return routes
}

// callers are those of the walk, in the order of its columns.
func callers(t *testing.T, c *harness.Cluster) []*http.Client {
	admin := c.Client(t)
	aggregate(t, admin)
	bind(t, admin, newNamespace(t, admin, "ours"), "viewer", "view")
	bind(t, admin, newNamespace(t, admin, "theirs"), "their-admin", "admin")
	harness.Eventually(t, "the roles work", func() error { return do(clientFor(t, c, "their-admin").RbacV1().Roles("theirs").List(ctx, list)).err })
	var clients []*http.Client
	for _, config := range []*rest.Config{
		c.Anonymous(), c.ConfigFor(t, "no-role"), c.ConfigFor(t, "viewer"), c.ConfigFor(t, "their-admin"), c.ConfigFor(t, "system:node:w1", "system:nodes"),
	} {
		config.Timeout = harness.Patience
		clients = append(clients, do(rest.HTTPClientFor(config)).must(t))
	}
	return clients
}

// verdicts asks each client's way in: "+" if it got past authorization, "-" for 403 and "?" for 401.
// A fault of the server or a 429 says nothing of authorization, and is a "!", which no test expects.
func verdicts(clients []*http.Client, url, route string) (string, error) {
	method, target, _ := strings.Cut(route, " ")
	var marks string
	for _, client := range clients {
		var body string
		if method == "DELETE" {
			body = `{"dryRun":["All"]}` // upstream gives no verdict on malformed options
		} else if method != "GET" {
			body = "{" // malformed, so that nothing is changed
		}
		r, err := http.NewRequestWithContext(context.Background(), method, url+target, strings.NewReader(body))
		if err != nil {
			return "", err
		}
		r.Header.Set("Content-Type", "application/json")
		response, err := client.Do(r)
		if err != nil {
			return "", err
		}
		response.Body.Close()
		mark, refused := map[int]string{http.StatusUnauthorized: "?", http.StatusForbidden: "-"}[response.StatusCode]
		if code := response.StatusCode; code >= http.StatusInternalServerError || code == http.StatusTooManyRequests {
			mark = "!"
		} else if !refused {
			mark = "+"
		}
		marks += mark
	}
	return marks, nil
}

func walk(t *testing.T, clients []*http.Client, url string, routes []string) map[string]string {
	answers := map[string]string{}
	var mu sync.Mutex
	var walkers errgroup.Group
	walkers.SetLimit(4)
	for _, route := range routes {
		walkers.Go(func() error {
			marks, err := verdicts(clients, url, route)
			mu.Lock()
			defer mu.Unlock()
			answers[route] = marks
			return err
		})
	}
	harness.Must(t, walkers.Wait())
	return answers
}

func TestEveryRouteLetsInWhomUpstreamDoes(t *testing.T) {
	t.Parallel()
	c := start(t, harness.Default)
	upstream := map[string]string{}
	for line := range strings.Lines(string(do(os.ReadFile(recordedWalk)).must(t))) {
		if marks, route, _ := strings.Cut(strings.TrimSpace(line), " "); marks != "#" {
			upstream[route] = marks
		}
	}
	clients := callers(t, c)
	all := slices.AppendSeq(routes(t, c), maps.Keys(upstream))
	slices.Sort(all)
	for route, got := range walk(t, clients, c.URL, slices.Compact(all)) {
		want, known := upstream[route]
		if !known {
			want = "-----" // what upstream lacks, its roles do not grant
		}
		if got != want {
			t.Errorf("%s: got %s, want %s", route, got, want)
		}
	}

	// The daemons' own ports ask the apiserver, and open only their health checks.
	serving := []string{"--tls-cert-file=" + c.PKI("apiserver.crt"), "--tls-private-key-file=" + c.PKI("apiserver.key")}
	for _, daemon := range []*harness.Daemon{
		c.StartScheduler(t, harness.Default, serving...), c.StartControllerManager(t, harness.Default, serving...), c.StartCloudControllerManager(t, serving...),
	} {
		var own []string
		for _, other := range otherPaths {
			if !slices.ContainsFunc([]string{"/api", "/openapi", "/version"}, func(open string) bool { return strings.HasPrefix(other, open) }) {
				own = append(own, "GET "+other)
			}
		}
		for route, got := range walk(t, clients, daemon.URL, own) {
			want := "-----"
			if route == "GET /healthz" || route == "GET /livez" || route == "GET /readyz" {
				want = "+++++"
			}
			if got != want {
				t.Errorf("%s of %s: got %s, want %s", route, path.Base(daemon.Path), got, want)
			}
		}
	}
}
