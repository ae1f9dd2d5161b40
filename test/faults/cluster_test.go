//go:build faults

package faults

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"kermo.dev/test/internal/harness"
)

func setting(t *testing.T, name string, standard uint64) uint64 {
	text := os.Getenv(name)
	if text == "" {
		return standard
	}
	value, err := strconv.ParseUint(text, 10, 32)
	if err != nil {
		t.Fatalf("%s is %q, but must be a whole number", name, text)
	}
	return value
}

func TestAClusterLosesNothingUnderRandomFaults(t *testing.T) {
	first, seeds, count := setting(t, "KERMO_FAULT_SEED", 1), setting(t, "KERMO_FAULT_SEEDS", 10), setting(t, "KERMO_FAULT_COUNT", 30)
	s := newSite(t)
	s.stock(t)
	for seed := first; seed < first+seeds; seed++ {
		if !t.Run(fmt.Sprint("seed-", seed), func(t *testing.T) { s.endure(t, seed, int(count)) }) {
			t.FailNow()
		}
	}
	// The apiservers free what a failed create has left once it has been unused for two minutes.
	harness.Within(t, 5*time.Minute, "no address or port is held in vain", func() error {
		time.Sleep(time.Second)
		return s.allocationsAreExact(t.Context())
	})
	for _, kind := range slices.Sorted(maps.Keys(s.injected)) {
		t.Logf("%4d × %s", s.injected[kind], kind)
	}
}

// endure runs one seed: faults under load, then healing, then the checks.
func (s *site) endure(t *testing.T, seed uint64, count int) {
	namespace := fmt.Sprint("seed-", seed)
	s.Kubectl(t, "create", "namespace", namespace)
	clients, load, watchers := startClients(t, s.servers, namespace, seed, 100*time.Millisecond), newCrew(t), newCrew(t)
	var twins record[string]
	var probes record[probe]
	var members int
	s.churn(load, seed)
	s.sendTraffic(watchers, &probes)
	watchers.repeat(200*time.Millisecond, func(context.Context) { members += lookForTwins(&twins) })

	random := rand.New(rand.NewPCG(seed, 0))
	s.roll(t, seed)
	harm := s.strike(t, random, count)
	load.stop()
	clients.finish(t)
	s.settle(t)
	watchers.stop()

	changes := s.truth.catchUp(t)
	h := newHistory(clients, changes)
	unserved, judged, across := unexcused(probes.all(), harm)
	t.Logf("%v; %d requests to healthy pods, %d of them between hosts", h, judged, across)
	report(t, slices.Concat(h.violations(), h.tooThin(), brokenRules(changes), twins.all(), unserved))
	if judged-across < 10 || across < 10 || members < 10 {
		t.Errorf("the checks saw too little: %d requests to pods, %d between hosts, and %d sights of the StatefulSet", judged, across, members)
	}
}

// recovery is how long after a fault's end a worker has to serve again.
const recovery = harness.Patience

// strike injects faults in rounds: on one or two control-plane hosts, which may cost etcd its quorum,
// and on a worker. One worker gets only faults that must not stop its pods.
func (s *site) strike(t *testing.T, random *rand.Rand, count int) (harm []spell) {
	spared := oneOf(random, workers...)
	for count > 0 {
		order, worker := random.Perm(len(controlPlanes)), oneOf(random, workers...)
		struck := oneOf(random, []string{controlPlanes[order[0]]}, []string{controlPlanes[order[0]], worker}, []string{worker, controlPlanes[order[0]]},
			[]string{worker, controlPlanes[order[0]], controlPlanes[order[1]]})
		length := oneOf[time.Duration](random, 1, 1, 2, 2, 3, 3, 5, 5, 8, 8, 12, 18, 40) * time.Second
		var healers []func()
		for _, host := range struck[:min(len(struck), count)] {
			f := drawFault(random, host)
			for host == spared && !f.spares {
				f = drawFault(random, host)
			}
			t.Logf("%s: %s on %s for %v", time.Now().Format(time.TimeOnly), f.what, host, length)
			from, heal := now(), f.begin(s, t)
			if heal == nil {
				continue
			}
			s.injected[f.kind]++
			healers, count = append(healers, func() {
				if heal(); !f.spares {
					harm = append(harm, spell{host, from, now() + recovery})
				}
			}), count-1
		}
		time.Sleep(length)
		for _, heal := range healers {
			heal()
		}
		// The next round meets a cluster that takes writes, but has not finished recovering.
		harness.Eventually(t, "etcd has a quorum", func() error {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			_, err := s.truth.etcd.Get(ctx, "quorum")
			return err
		})
		time.Sleep(time.Duration(random.IntN(3000)) * time.Millisecond)
	}
	return harm
}
