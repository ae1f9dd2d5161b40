package server

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"
)

// hostMetrics are the metrics that a node's other daemons serve on the loopback link only. The table is
// fixed, so that no caller chooses where the kubelet connects.
var hostMetrics = map[string]string{
	"etcd":                    "http://127.0.0.1:2381/metrics",
	"kermo-etcd-ops":          "http://127.0.0.1:2383/metrics",
	"kermo-netd":              "http://127.0.0.1:10247/metrics",
	"kube-proxy":              "http://127.0.0.1:10249/metrics",
	"kube-controller-manager": "https://127.0.0.1:10257/metrics",
	"kube-scheduler":          "https://127.0.0.1:10259/metrics",
}

var loopback = &http.Client{
	Timeout:       30 * time.Second,
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	// The two daemons with TLS sign their own certificates.
	Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableCompression: true, IdleConnTimeout: 80 * time.Second},
}

// relayMetrics lets Prometheus scrape those daemons with no port opened. The kubelet lends no
// credential of its own: a daemon that checks its callers gets the caller's token, and decides.
func (s *Server) relayMetrics(w http.ResponseWriter, r *http.Request) {
	name := r.PathValue("daemon")
	url, known := hostMetrics[name]
	if !known {
		http.Error(w, fmt.Sprintf("the kubelet relays no metrics of %q", name), http.StatusNotFound)
		return
	}
	ask, err := http.NewRequestWithContext(r.Context(), http.MethodGet, url, nil)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	ask.Header["Accept"], ask.Header["Accept-Encoding"] = r.Header["Accept"], r.Header["Accept-Encoding"]
	if strings.HasPrefix(url, "https:") {
		// Elsewhere any user of the host could be listening on that port for tokens.
		if s.pods.Find("kube-system", name+"-"+s.config.NodeName) == nil {
			http.Error(w, name+" is no static pod of this node", http.StatusNotFound)
			return
		}
		ask.Header["Authorization"] = r.Header["Authorization"]
	}
	answer, err := loopback.Do(ask)
	if err != nil {
		http.Error(w, fmt.Sprintf("%s does not answer: %v", name, err), http.StatusBadGateway)
		return
	}
	defer answer.Body.Close()
	w.Header()["Content-Type"], w.Header()["Content-Encoding"] = answer.Header["Content-Type"], answer.Header["Content-Encoding"]
	w.WriteHeader(answer.StatusCode)
	if _, err := io.Copy(w, answer.Body); err != nil {
		panic(http.ErrAbortHandler) // part of a page must not pass for the whole
	}
}
