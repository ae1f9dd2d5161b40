package core_test

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/scheduler/internal/config"
	"kermo.dev/scheduler/internal/core"
	"kermo.dev/scheduler/internal/place"
	"kermo.dev/scheduler/randomcluster"
)

var seeds = flag.Uint64("seeds", 60, "how many random histories to run")

func loadProfiles(t testing.TB) []*place.Profile {
	path := filepath.Join(t.TempDir(), "config.yaml")
	if err := os.WriteFile(path, []byte(randomcluster.Configuration("")), 0o600); err != nil {
		t.Fatal(err)
	}
	cfg, _, err := config.Load(path)
	if err != nil {
		t.Fatal(err)
	}
	return cfg.Profiles
}

// In every history each decision must be the reference's, and no pod that fits may be left waiting.
// In half of them only the scheduler places pods and nodes do not change, and there the cluster
// itself must never break a rule, however late or lost the bindings and whoever leads.
func TestRandomHistoriesAgreeWithTheReference(t *testing.T) {
	profiles, seen := loadProfiles(t), map[string]int{}
	for seed := range *seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			if err := newSimulation(t, seed, profiles, seen).run(seed%2 == 0); err != nil {
				t.Fatal(err)
			}
		})
	}
	t.Log(seen)
	for _, kind := range []string{"choices", "refusals", "preemptions", "failed bindings", "leaders", "bindings that outlived their leader", "restores"} {
		if seen[kind] == 0 {
			t.Errorf("no history had %s", kind)
		}
	}
}

func TestWithoutTheFenceALateBindingBreaksARule(t *testing.T) {
	profiles := loadProfiles(t)
	for seed := range uint64(500) {
		s := newSimulation(t, seed, profiles, map[string]int{})
		s.unfenced = true
		if err := s.run(true); err != nil {
			t.Logf("seed %d: %v", seed, err)
			return
		}
	}
	t.Error("no history needs the fence, so none tests it")
}

func newSimulation(t *testing.T, seed uint64, profiles []*place.Profile, seen map[string]int) *simulation {
	return &simulation{Source: randomcluster.New(seed), t: t, profiles: profiles, seen: seen, now: time.Unix(0, 0), truth: newState()}
}

// run plays one history. If it is calm, it returns the first rule that the cluster breaks.
func (s *simulation) run(calm bool) error {
	for i := range 3 + s.IntN(20) {
		s.names = append(s.names, fmt.Sprintf("node-%d", i))
		if s.Chance(80) {
			s.truth.nodes[s.names[i]] = s.Node(s.names[i])
		}
	}
	for range 2 + s.IntN(6) {
		s.templates = append(s.templates, s.Pod(s.names))
	}
	s.truth.namespaces = maps.Clone(randomcluster.Namespaces)
	s.elect()
	for range 250 {
		s.now = s.now.Add(300 * time.Millisecond)
		uid, _ := pickKey(s.Source, s.truth.pods)
		switch roll, name := s.IntN(100), randomcluster.Pick(s.Source, s.names...); {
		case roll < 18:
			s.addPod("")
		case roll < 40:
			s.deliver(randomcluster.Pick(s.Source, 0, 0, 0, 1, 2), 1+s.IntN(5))
		case roll < 62:
			for i := s.IntN(3); i >= 0 && s.decide(); i-- {
			}
		case roll < 64:
			s.landStray()
		case roll < 74:
			s.finishCall(true)
		case roll < 79:
			s.writePod(uid, nil)
		case roll < 81:
			s.editPod(uid, terminate)
		case roll < 85:
			s.report()
		case roll < 86:
			s.writeService(s.Service("service"))
		case roll < 88:
			s.elect()
		case roll < 91:
			s.checkWaiting()
		case !calm && roll < 93:
			s.restore()
		case !calm:
			s.disturb()
		case s.truth.nodes[name] == nil:
			s.writeNode(name, s.Node(name))
		default:
			if err := s.brokenRule(); err != nil {
				return err
			}
		}
	}
	for s.decide() {
	}
	if s.checkWaiting(); !calm {
		return nil
	}
	for len(s.calls)+len(s.strays) > 0 {
		s.landStray()
		s.finishCall(true)
	}
	return s.brokenRule()
}

// reference is the plain scheduler, looking at what the core was shown and has decided.
func (s *simulation) reference() reference {
	r := reference{nodes: s.view.nodes, services: s.view.services, namespaces: s.view.namespaces}
	at := func(pod corev1.Pod, node string) *corev1.Pod {
		pod.Spec.NodeName = node
		return &pod
	}
	for uid, pod := range s.view.pods {
		if pod.Spec.NodeName != "" {
			r.pods = append(r.pods, pod)
		} else if s.reserved[uid] != "" {
			r.pods = append(r.pods, at(*pod, s.reserved[uid]))
		} else if node := s.core.Nominated(uid); node != "" {
			r.nominees = append(r.nominees, at(*pod, node))
		}
	}
	return r
}

func (r reference) with(profiles []*place.Profile, pod *corev1.Pod) reference {
	r.profile = profiles[slices.IndexFunc(profiles, func(p *place.Profile) bool { return p.Name == pod.Spec.SchedulerName })]
	return r
}

func (r reference) without(gone func(*corev1.Pod) bool) reference {
	r.pods = slices.DeleteFunc(slices.Clone(r.pods), gone)
	return r
}

func (s *simulation) decide() bool {
	r := s.reference()
	d, ok := s.core.Next(s.now)
	if !ok {
		return false
	}
	pod := s.view.pods[d.Pod.UID]
	if r = r.with(s.profiles, pod); pod.Spec.NodeName != "" || s.reserved[pod.UID] != "" || pod.DeletionTimestamp != nil {
		s.t.Fatalf("%s needs no node, but was tried", pod.Name)
	}
	if d.Node != "" {
		s.checkChoice(r, pod, d.Node)
		s.reserved[pod.UID] = d.Node
	} else {
		s.checkRefusal(r, pod, d.Nominated != "")
	}
	if d.Victims != nil {
		s.checkVictims(r, pod, d)
	}
	if d.Node != "" || d.Victims != nil {
		s.calls = append(s.calls, d)
	}
	return true
}

func (s *simulation) checkChoice(r reference, pod *corev1.Pod, node string) {
	feasible := r.feasible(pod)
	if !slices.Contains(feasible, r.nodes[node]) {
		s.t.Fatalf("%s went to %s, where it does not fit", pod.Name, node)
	}
	wasNominated := slices.ContainsFunc(r.nominees, func(p *corev1.Pod) bool { return p.UID == pod.UID && p.Spec.NodeName == node })
	scores := r.scores(pod, feasible)
	if _, best := bounds(scores); scores[node] != best && !wasNominated {
		s.t.Fatalf("%s went to %s, but the scores are %v", pod.Name, node, scores)
	}
	s.seen["choices"]++
}

func (s *simulation) checkRefusal(r reference, pod *corev1.Pod, nominated bool) {
	s.seen["refusals"]++
	for _, n := range r.nodes {
		if r.fits(pod, n) {
			s.t.Fatalf("%s has no node, but fits on %s", pod.Name, n.Name)
		}
		lower := func(p *corev1.Pod) bool { return p.Spec.NodeName == n.Name && *p.Spec.Priority < *pod.Spec.Priority }
		if !nominated && slices.ContainsFunc(r.pods, lower) && r.without(lower).fits(pod, n) {
			s.t.Fatalf("%s has no node, but could preempt on %s", pod.Name, n.Name)
		}
	}
}

func (s *simulation) checkVictims(r reference, pod *corev1.Pod, d core.Decision) {
	s.seen["preemptions"]++
	victims := map[types.UID]bool{}
	for _, victim := range d.Victims {
		victims[victim.UID] = true
	}
	for _, p := range r.pods {
		if victims[p.UID] && (p.Spec.NodeName != d.Nominated || *p.Spec.Priority >= *pod.Spec.Priority) {
			s.t.Fatalf("%s may not evict %s", pod.Name, p.Name)
		}
	}
	if !r.without(func(p *corev1.Pod) bool { return victims[p.UID] }).fits(pod, r.nodes[d.Nominated]) {
		s.t.Fatalf("evicting %v does not make room for %s", d.Victims, pod.Name)
	}
}

func (s *simulation) checkWaiting() {
	r := s.reference()
	for uid, pod := range s.view.pods {
		if s.core.Waiting(uid) {
			s.checkRefusal(r.with(s.profiles, pod), pod, s.core.Nominated(uid) != "")
		}
	}
}

// brokenRule checks the rules that stay true once they were: room, ports and anti-affinity.
func (s *simulation) brokenRule() error {
	r := reference{nodes: s.truth.nodes, namespaces: s.truth.namespaces, pods: slices.Collect(maps.Values(s.truth.pods))}
	r = r.without(func(p *corev1.Pod) bool { return p.Spec.NodeName == "" })
	r.profile = &place.Profile{}
	if slices.ContainsFunc(s.templates, func(p *corev1.Pod) bool { return p.Spec.SchedulerName == "curved" }) {
		r.profile.IgnoredGroups = []string{"example.com"} // which that profile is told to overcommit
	}
	for _, pod := range r.pods {
		others, n := r.without(func(p *corev1.Pod) bool { return p == pod }), r.nodes[pod.Spec.NodeName]
		if !others.hasRoom(pod, n) || !others.portsFree(pod, n) || !others.avoids(pod, n) {
			return fmt.Errorf("%s breaks a rule on %s", pod.Name, n.Name)
		}
	}
	return nil
}
