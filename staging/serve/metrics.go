package serve

import (
	"fmt"
	"io"
	"net/http"
	"net/http/pprof"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"kermo.dev/staging/daemon"
	"kermo.dev/staging/kube"
	"kermo.dev/staging/version"
)

// NewRegistry returns a registry with the metrics of the process, the Go runtime, the build and
// the API client.
func NewRegistry() *prometheus.Registry {
	info := version.Info()
	build := prometheus.NewGauge(prometheus.GaugeOpts{
		Name: "kubernetes_build_info", Help: "Always 1; the labels describe the build.",
		ConstLabels: prometheus.Labels{
			"major": info.Major, "minor": info.Minor, "git_version": info.GitVersion,
			"go_version": info.GoVersion, "compiler": info.Compiler, "platform": info.Platform,
			"git_commit": info.GitCommit, "git_tree_state": info.GitTreeState, "build_date": info.BuildDate,
		},
	})
	build.Set(1)
	registry := prometheus.NewRegistry()
	registry.MustRegister(build, kube.Requests, kube.Latency, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return registry
}

// Metrics is the handler of /metrics.
func Metrics(registry prometheus.Gatherer) http.Handler {
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{})
}

// Debug is the handler of /debug/: Go's profiles under /debug/pprof/, and PUT /debug/flags/v to
// set the log level. Serve it only to authorized callers.
func Debug() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/debug/pprof/", pprof.Index)
	mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
	mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	mux.HandleFunc("PUT /debug/flags/v", setVerbosity)
	return mux
}

func setVerbosity(w http.ResponseWriter, r *http.Request) {
	body, readErr := io.ReadAll(io.LimitReader(r.Body, 16))
	v, err := strconv.Atoi(strings.TrimSpace(string(body)))
	if readErr != nil || err != nil {
		http.Error(w, "the body must be a number, as for -v", http.StatusBadRequest)
		return
	}
	if err := daemon.SetVerbosity(v); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	fmt.Fprintf(w, "verbosity is now %d\n", v)
}
