package extensions

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

const aggregatedDiscovery = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"

// weather is an aggregated apiserver with one resource.
func weather() http.Handler {
	mux := http.NewServeMux()
	fixed := func(path, body string) {
		mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			_, _ = io.WriteString(w, body)
		})
	}
	const base = "/apis/weather.example.com/v1"
	fixed(base, `{"kind":"APIResourceList","apiVersion":"v1","groupVersion":"weather.example.com/v1","resources":[
		{"name":"clouds","singularName":"cloud","kind":"Cloud","namespaced":false,"verbs":["get","list"]}]}`)
	fixed(base+"/clouds", `{"kind":"CloudList","apiVersion":"weather.example.com/v1","metadata":{},"items":[{"metadata":{"name":"cirrus"}}]}`)
	fixed("/openapi/v2", `{"swagger":"2.0","info":{"title":"weather","version":"1"},"definitions":{"weather.Cloud":{"type":"object"}},
		"paths":{"`+base+`/clouds":{"get":{"responses":{"200":{"description":"OK","schema":{"$ref":"#/definitions/weather.Cloud"}}}}}}}`)
	fixed("/openapi/v3", `{"paths":{"apis/weather.example.com/v1":{"serverRelativeURL":"/openapi/v3`+base+`"}}}`)
	fixed("/openapi/v3"+base, `{"openapi":"3.0.0","info":{"title":"weather in v3","version":"1"},"paths":{}}`)
	mux.HandleFunc(base+"/clouds/caller", func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprintf(w, `{"user":%q,"groups":%q,"extra":%q,"token":%q,"proxy":%q}`, r.Header.Get("X-Remote-User"), strings.Join(r.Header.Values("X-Remote-Group"), " "),
			r.Header.Get("X-Remote-Extra-Claimed"), r.Header.Get("Authorization"), r.TLS.PeerCertificates[0].Subject.CommonName)
	})
	mux.Handle(base+"/clouds/moved", http.RedirectHandler(base+"/clouds", http.StatusFound))
	mux.HandleFunc(base+"/clouds/cirrus/echo", func(w http.ResponseWriter, _ *http.Request) {
		if conn, stream, err := http.NewResponseController(w).Hijack(); err == nil {
			_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
			_, _ = io.Copy(conn, stream)
			_ = conn.Close()
		}
	})
	return mux
}

func TestAnAggregatedAPIIsProxiedMergedAndWatched(t *testing.T) {
	c := start(t, harness.Default, "--enable-aggregator-routing=true")
	a := connect(t, c.Config())
	const base, service = "/apis/weather.example.com/v1", apiServices + "/v1.weather.example.com"
	server, caBundle := serve(t, weather(), &tls.Config{ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: c.FrontProxyCA.Pool()}, "weather.default.svc")
	a.post(apiServices, `{metadata: {name: v1.weather.example.com}, spec: {group: weather.example.com, version: v1,
		groupPriorityMinimum: 100, versionPriority: 100, service: {namespace: default, name: weather}, caBundle: `+caBundle+`}}`).is(201)
	a.await(func() answer { return a.get(service) }, 200, "ServiceNotFound")
	a.get(base + "/clouds").is(503)

	a.expose("default", "weather", server)
	discover := func() answer { return a.send(http.MethodGet, "/apis", "", "Accept", aggregatedDiscovery) }
	a.await(discover, 200, `"clouds"`)
	a.await(func() answer { return a.get(base + "/clouds") }, 200)
	contains(t, c.Kubectl(t, "get", "clouds", "-o", "name"), "cloud.weather.example.com/cirrus")
	a.await(func() answer { return a.get("/openapi/v2") }, 200, "weather.Cloud")
	a.await(func() answer { return a.get("/openapi/v3" + base) }, 200, "weather in v3")
	a.get(base + "/clouds/moved").is(502)

	// The server learns who calls from the front proxy alone, and only after authorization.
	ann := connect(t, c.ConfigFor(t, "ann", "staff"))
	caller := func() answer {
		return ann.send(http.MethodGet, base+"/clouds/caller", "", "X-Remote-User", "root", "X-Remote-Group", "system:masters", "X-Remote-Extra-Claimed", "1", "Authorization", "Basic eDp5")
	}
	caller().is(403)
	c.Kubectl(t, "create", "clusterrolebinding", "ann", "--clusterrole=cluster-admin", "--user=ann")
	a.await(caller, 200, `{"user":"ann","groups":"staff system:authenticated","extra":"","token":"","proxy":"front-proxy-client"}`)

	config := c.Config()
	config.NextProtos = []string{"http/1.1"}
	upgrade, err := http.NewRequestWithContext(t.Context(), http.MethodGet, a.host+base+"/clouds/cirrus/echo", nil)
	harness.Must(t, err)
	upgrade.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"echo"}}
	response, err := connect(t, config).client.Do(upgrade)
	harness.Must(t, err)
	harness.Must(t, answer{code: response.StatusCode}.check(101))
	_, err = io.WriteString(response.Body.(io.Writer), "hello\n")
	harness.Must(t, err)
	line, _ := bufio.NewReader(response.Body).ReadString('\n')
	contains(t, line, "hello")
	harness.Must(t, response.Body.Close())

	server.Close()
	a.get(base + "/clouds").is(503)
	a.await(func() answer { return a.get(service) }, 200, "FailedDiscoveryCheck")
	a.await(discover, 200, `"Stale"`)
	a.get("/openapi/v2").is(200)
	a.delete(service).is(200)
	a.await(func() answer { return a.get(base + "/clouds") }, 404)
}
