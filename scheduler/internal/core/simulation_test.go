package core_test

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/scheduler/internal/core"
	"kermo.dev/scheduler/internal/place"
	"kermo.dev/scheduler/randomcluster"
)

// A state is the objects of a cluster. They are replaced, never changed.
type state struct {
	nodes      map[string]*corev1.Node
	pods       map[types.UID]*corev1.Pod
	services   map[string]*corev1.Service
	namespaces map[string]map[string]string
}

func newState() state {
	return state{map[string]*corev1.Node{}, map[types.UID]*corev1.Pod{}, map[string]*corev1.Service{}, map[string]map[string]string{}}
}

// A simulation is a cluster around a Core, with watches that lag and calls that are slow or fail.
type simulation struct {
	randomcluster.Source
	t         *testing.T
	profiles  []*place.Profile
	templates []*corev1.Pod
	names     []string // that nodes can have
	now       time.Time
	version   int
	seen      map[string]int // how often each kind of thing happened

	truth, view state // what the API holds, and what the core was shown
	core        *core.Core
	watches     [3][]func()          // events on their way: of pods, of nodes, of the rest
	calls       []core.Decision      // bindings and evictions on their way
	reserved    map[types.UID]string // by the core, as far as its decisions tell
	strays      []core.Decision      // bindings of earlier leaders that are still on their way
	backup      map[types.UID]*corev1.Pod
	unfenced    bool // new leaders leave strays alone, to show that the checks would notice
}

func pickKey[K ~string, V any](s randomcluster.Source, m map[K]V) (key K, ok bool) {
	if len(m) == 0 {
		return key, false
	}
	return randomcluster.Pick(s, slices.Sorted(maps.Keys(m))...), true
}

func set[K comparable, T any](m map[K]*T, key K, obj *T) {
	if m[key] = obj; obj == nil {
		delete(m, key)
	}
}

func (s *simulation) writePod(uid types.UID, pod *corev1.Pod) {
	if s.version++; pod != nil {
		pod.ResourceVersion = strconv.Itoa(s.version)
	}
	set(s.truth.pods, uid, pod)
	s.showPod(uid, pod)
}

func (s *simulation) showPod(uid types.UID, pod *corev1.Pod) {
	s.watches[0] = append(s.watches[0], func() {
		if set(s.view.pods, uid, pod); pod == nil || pod.Spec.NodeName != "" {
			delete(s.reserved, uid)
		}
		if pod == nil {
			s.core.RemovePod(uid)
		} else {
			s.core.SetPod(pod, s.now)
		}
	})
}

func (s *simulation) editPod(uid types.UID, edit func(*corev1.Pod)) {
	if pod := s.truth.pods[uid].DeepCopy(); pod != nil {
		edit(pod)
		s.writePod(uid, pod)
	}
}

func (s *simulation) writeNode(name string, node *corev1.Node) {
	set(s.truth.nodes, name, node)
	s.watches[1] = append(s.watches[1], func() {
		set(s.view.nodes, name, node)
		s.core.Observe(func(c *place.Cluster) {
			if node == nil {
				c.RemoveNode(name)
			} else {
				c.SetNode(node)
			}
		})
	})
}

func (s *simulation) writeService(service *corev1.Service) {
	key := service.Namespace + "/" + service.Name
	s.truth.services[key] = service
	s.watches[2] = append(s.watches[2], func() {
		s.view.services[key] = service
		s.core.Observe(func(c *place.Cluster) {
			c.SetSelector("Service", service.Namespace, service.Name, labels.SelectorFromSet(service.Spec.Selector))
		})
	})
}

func (s *simulation) writeNamespace(name string, set map[string]string) {
	s.truth.namespaces[name] = set
	s.watches[2] = append(s.watches[2], func() {
		s.view.namespaces[name] = set
		s.core.Observe(func(c *place.Cluster) { c.SetNamespace(name, set) })
	})
}

func (s *simulation) deliver(watch, events int) {
	for ; events > 0 && len(s.watches[watch]) > 0; events-- {
		s.watches[watch][0]()
		s.watches[watch] = s.watches[watch][1:]
	}
}

func (s *simulation) addPod(node string) {
	pod := randomcluster.Pick(s.Source, s.templates...).DeepCopy()
	pod.Name = fmt.Sprintf("pod-%d", s.version)
	pod.UID, pod.Spec.NodeName = types.UID(pod.Name), node
	s.writePod(pod.UID, pod)
}

func terminate(pod *corev1.Pod) { pod.DeletionTimestamp = new(metav1.Unix(100, 0)) }

// disturb makes a change that can break a rule behind the scheduler's back.
func (s *simulation) disturb() {
	name := randomcluster.Pick(s.Source, s.names...)
	switch uid, _ := pickKey(s.Source, s.truth.pods); s.IntN(7) {
	case 0, 1:
		s.writeNode(name, s.Node(name))
	case 2:
		s.writeNode(name, nil)
	case 3:
		s.addPod(name)
	case 4:
		s.editPod(uid, func(p *corev1.Pod) { p.Labels = s.Pod(nil).Labels })
	case 5:
		s.editPod(uid, func(p *corev1.Pod) { p.Spec.Containers[0].Resources = s.Pod(nil).Spec.Containers[0].Resources })
	case 6:
		s.writeNamespace(randomcluster.Pick(s.Source, "one", "two"), map[string]string{"team": randomcluster.Pick(s.Source, "red", "blue")})
	}
}

// finishCall lets one of the calls under way succeed or fail.
func (s *simulation) finishCall(leaderAlive bool) {
	if len(s.calls) == 0 {
		return
	}
	i := s.IntN(len(s.calls))
	d := s.calls[i]
	s.calls = slices.Delete(s.calls, i, i+1)
	switch fails := s.Chance(20); {
	case fails && !leaderAlive:
	case d.Node != "" && !s.core.Binding(d):
	case fails && d.Node != "":
		s.seen["failed bindings"]++
		delete(s.reserved, d.Pod.UID)
		s.core.Unbound(d, "refused", s.now)
	case fails:
		s.core.Spared(d.Pod.UID, d.Victims, "refused", s.now)
	case d.Node != "":
		s.editPod(d.Pod.UID, func(p *corev1.Pod) { p.Spec.NodeName = cmp.Or(p.Spec.NodeName, d.Node) })
		s.core.Concluded(d, s.now)
	default:
		s.core.Concluded(d, s.now)
		for _, victim := range d.Victims {
			s.editPod(victim.UID, terminate)
		}
	}
}

func (s *simulation) report() {
	var reports []core.Report
	for r, ok := s.core.NextReport(); ok; r, ok = s.core.NextReport() {
		reports = append(reports, r)
	}
	slices.SortFunc(reports, func(a, b core.Report) int { return strings.Compare(a.Pod.Name, b.Pod.Name) })
	for _, r := range reports {
		if pod := s.truth.pods[r.Pod.UID]; pod != nil && pod.ResourceVersion == r.ResourceVersion {
			s.editPod(pod.UID, func(p *corev1.Pod) {
				p.Status.NominatedNodeName = r.Nominated
				p.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Reason: r.Reason, Message: r.Message}}
			})
		}
	}
}

// landStray lets the API take up a binding of an earlier leader.
func (s *simulation) landStray() {
	if len(s.strays) == 0 {
		return
	}
	d := s.strays[0]
	s.strays = s.strays[1:]
	s.seen["bindings that outlived their leader"]++
	if pod := s.truth.pods[d.Pod.UID]; pod != nil && pod.ResourceVersion == d.ResourceVersion {
		s.editPod(pod.UID, func(p *corev1.Pod) { p.Spec.NodeName = d.Node })
	}
}

// restore takes a backup of the pods, or goes back to it. The events on their way are lost, and the core lists.
func (s *simulation) restore() {
	if s.backup == nil {
		s.backup = maps.Clone(s.truth.pods)
		return
	}
	s.seen["restores"]++
	s.truth.pods, s.view.pods, s.watches[0], s.backup = s.backup, map[types.UID]*corev1.Pod{}, nil, nil
	listed := map[types.UID]bool{}
	for _, uid := range slices.Sorted(maps.Keys(s.truth.pods)) {
		listed[uid] = true
		s.showPod(uid, s.truth.pods[uid])
	}
	s.deliver(0, len(s.watches[0]))
	s.core.Relisted(listed, s.now, s.now)
	maps.DeleteFunc(s.reserved, func(uid types.UID, _ string) bool {
		return !listed[uid] || !slices.ContainsFunc(s.calls, func(d core.Decision) bool { return d.Pod.UID == uid && s.core.Binding(d) })
	})
}

// elect replaces the core. The old one's calls land, are lost, or stay on their way for any length of
// time. The new one fences, and lists everything.
func (s *simulation) elect() {
	s.seen["leaders"]++
	s.calls = slices.DeleteFunc(s.calls, func(d core.Decision) bool {
		slow := d.Node != "" && s.Chance(70)
		if slow {
			s.strays = append(s.strays, d)
		}
		return slow
	})
	for len(s.calls) > 0 {
		s.finishCall(false)
	}
	s.core = core.New(s.profiles, core.Timing{InitialBackoff: time.Second, MaxBackoff: 10 * time.Second, MaxWait: 1000 * time.Hour})
	s.view, s.watches, s.reserved = newState(), [3][]func(){}, map[types.UID]string{}
	for _, uid := range slices.Sorted(maps.Keys(s.truth.pods)) {
		if pod := s.truth.pods[uid]; s.core.NeedsFence(pod) && !s.unfenced {
			s.editPod(uid, func(*corev1.Pod) {})
		} else {
			s.showPod(uid, pod)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.truth.nodes)) {
		s.writeNode(name, s.truth.nodes[name])
	}
	for _, service := range s.truth.services {
		s.writeService(service)
	}
	for name, set := range s.truth.namespaces {
		s.writeNamespace(name, set)
	}
	for _, watch := range s.Perm(len(s.watches)) {
		s.deliver(watch, len(s.watches[watch]))
	}
	for _, rs := range randomcluster.ReplicaSets() {
		s.core.Observe(func(c *place.Cluster) {
			c.SetSelector("ReplicaSet", rs.Namespace, rs.Name, labels.SelectorFromSet(rs.Spec.Selector.MatchLabels))
		})
	}
}
