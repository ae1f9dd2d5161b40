//go:build faults

package faults

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

var (
	nodeMetrics  = map[string]string{"kubelet": "https://127.0.0.1:10250", "proxy": "http://127.0.0.1:10249", "netd": "http://127.0.0.1:10247"}
	planeMetrics = map[string]string{
		"apiserver": "https://127.0.0.1:6443", "scheduler": "https://127.0.0.1:10259",
		"controller-manager": "https://127.0.0.1:10257", "etcd-ops": "http://127.0.0.1:2383",
		"cloud-controller-manager": "https://127.0.0.1:10258",
	}
)

// slack is how far a gauge may rise, beyond a tenth of itself. A process that restarts fails on its start time.
var slack = map[string]float64{"process_resident_memory_bytes": 4 << 20, "go_goroutines": 10, "process_open_fds": 5}

const startTime = "process_start_time_seconds"

func TestNoDaemonGrowsUnderChurn(t *testing.T) {
	const looks = 60
	length, s := time.Duration(setting(t, "KERMO_SOAK_MINUTES", 30))*time.Minute, newSite(t)
	load := newCrew(t)
	s.churn(load, 1)
	samples := map[string][]float64{}
	for range looks {
		time.Sleep(length / looks)
		s.sample(t, samples)
	}
	load.stop()
	s.settle(t)
	changes := s.truth.catchUp(t)
	t.Logf("%d changes in %v", len(changes), length)
	report(t, brokenRules(changes))
	for _, name := range slices.Sorted(maps.Keys(samples)) {
		values, gauge := samples[name], strings.Fields(name)[2]
		// The first third fills caches and histories. The least of a third is free of what was under way.
		middle, last := slices.Min(values[looks/3:2*looks/3]), slices.Min(values[2*looks/3:])
		if gauge == startTime {
			if values[looks-1]-values[0] > 1 {
				t.Errorf("%s: it restarted", name)
			}
		} else if t.Logf("%s: %.0f, then %.0f", name, middle, last); last > 1.1*middle+slack[gauge] {
			t.Errorf("%s grows", name)
		}
	}
}

// sample adds each daemon's gauges, under "HOST DAEMON GAUGE".
func (s *site) sample(t *testing.T, samples map[string][]float64) {
	admin, err := rest.TLSConfigFor(s.Config(t))
	harness.Must(t, err)
	admin.InsecureSkipVerify = true // most of them sign their own certificates
	for _, host := range hosts {
		daemons, transport := maps.Clone(nodeMetrics), s.Transport(t, host)
		if transport.TLSClientConfig = admin; slices.Contains(controlPlanes, host) {
			maps.Copy(daemons, planeMetrics)
		}
		for daemon, url := range daemons {
			metrics, err := localcluster.Get(transport, url+"/metrics")
			harness.Must(t, err)
			for _, gauge := range append(slices.Collect(maps.Keys(slack)), startTime) {
				_, rest, _ := strings.Cut(metrics, "\n"+gauge+" ")
				value, err := strconv.ParseFloat(number.FindString(rest), 64)
				if err != nil {
					t.Fatalf("%s on %s has no %s", daemon, host, gauge)
				}
				name := fmt.Sprint(host, " ", daemon, " ", gauge)
				samples[name] = append(samples[name], value)
			}
		}
	}
}

var number = regexp.MustCompile(`^\S+`)
