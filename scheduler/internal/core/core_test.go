package core_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/scheduler/internal/config"
	"kermo.dev/scheduler/internal/core"
	"kermo.dev/scheduler/internal/place"
)

// A scene is a core with the default configuration, and a clock that moves only when told to.
type scene struct {
	*core.Core
	t    testing.TB
	now  time.Time
	last map[string]core.Decision // by pod
}

func newScene(t testing.TB) *scene {
	cfg := config.Default()
	return &scene{core.New(cfg.Profiles, cfg.Timing), t, time.Unix(1000, 0), map[string]core.Decision{}}
}

func cpus(amount string) corev1.ResourceList {
	return corev1.ResourceList{"cpu": resource.MustParse(amount)}
}

func (s *scene) node(name, cpu string, edits ...func(*corev1.Node)) {
	n := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelHostname: name}}}
	n.Status.Allocatable = corev1.ResourceList{"cpu": resource.MustParse(cpu), "memory": resource.MustParse("64Gi"), "pods": resource.MustParse("110")}
	for _, edit := range edits {
		edit(n)
	}
	s.Observe(func(c *place.Cluster) { c.SetNode(n) })
}

func (s *scene) pod(name, cpu string, edits ...func(*corev1.Pod)) {
	p := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, UID: types.UID(name)},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "app", Resources: corev1.ResourceRequirements{Requests: cpus(cpu)}}}},
	}
	for _, edit := range edits {
		edit(p)
	}
	s.SetPod(p, s.now)
}

func (s *scene) remove(name string) { s.RemovePod(types.UID(name)) }

func on(node string) func(*corev1.Pod) { return func(p *corev1.Pod) { p.Spec.NodeName = node } }

func priority(value int32) func(*corev1.Pod) { return func(p *corev1.Pod) { p.Spec.Priority = &value } }

// want takes all decisions that are due, and compares them with "pod>node", "pod waits" or
// "pod evicts victims".
func (s *scene) want(want ...string) {
	s.t.Helper()
	var got []string
	for d, ok := s.Next(s.now); ok; d, ok = s.Next(s.now) {
		s.last[d.Pod.Name] = d
		var victims []string
		for _, victim := range d.Victims {
			victims = append(victims, victim.Name)
		}
		switch {
		case d.Node != "":
			got = append(got, d.Pod.Name+">"+d.Node)
		case victims != nil:
			got = append(got, d.Pod.Name+" evicts "+strings.Join(victims, ","))
		default:
			got = append(got, d.Pod.Name+" waits")
		}
	}
	if !slices.Equal(got, want) {
		s.t.Fatalf("the decisions are %q, not %q", got, want)
	}
}

func TestRoomGoesByPriorityAndThenByAge(t *testing.T) {
	s := newScene(t)
	s.pod("old", "1")
	s.pod("young", "1")
	s.pod("urgent", "1", priority(5))
	s.want("urgent waits", "old waits", "young waits")
	s.node("a", "2")
	s.want("urgent>a", "old>a", "young waits")
}

func TestOnlyAChangeThatHelpsWakesAPod(t *testing.T) {
	s := newScene(t)
	s.node("a", "4")
	s.pod("small", "1", on("a"))
	s.pod("large", "3", on("a"))
	s.pod("web", "2")
	s.want("web waits")
	s.node("tiny", "1")
	s.node("a", "4", func(n *corev1.Node) { n.Labels["colour"] = "red" })
	s.remove("small")
	s.want()
	s.now = s.now.Add(5 * time.Minute)
	s.want("web waits")
	s.pod("large", "3", on("a"), func(p *corev1.Pod) { p.Status.Phase = corev1.PodSucceeded })
	s.want("web>a")
}

func TestAFailedBindingBacksOffForLongerEachTime(t *testing.T) {
	s := newScene(t)
	s.node("a", "1")
	s.pod("web", "1")
	for _, seconds := range []time.Duration{1, 2, 4, 8, 10, 10} {
		s.want("web>a")
		s.Unbound(s.last["web"], "refused", s.now)
		s.want()
		if pause := s.NextDue().Sub(s.now); pause != seconds*time.Second {
			t.Fatalf("it pauses for %v, not %d s", pause, seconds)
		}
		s.now = s.NextDue()
	}
}

func TestNoTimerEndsAReservation(t *testing.T) {
	s := newScene(t)
	s.node("a", "1")
	s.pod("first", "1")
	s.want("first>a")
	s.now = s.now.Add(24 * time.Hour)
	s.pod("first", "1") // an update from before the binding
	s.pod("second", "1")
	s.want("second waits")
}

func TestAResizeHoldsItsLargerSideUntilItIsDone(t *testing.T) {
	running := func(cpu string, conditions ...corev1.PodCondition) func(*corev1.Pod) {
		return func(p *corev1.Pod) {
			p.Spec.NodeName, p.Status.Conditions = "a", conditions
			p.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "app", Resources: &corev1.ResourceRequirements{Requests: cpus(cpu)}}}
		}
	}
	s := newScene(t)
	s.node("a", "4")
	s.pod("db", "1", running("3"))
	s.pod("web", "2")
	s.want("web waits")
	s.pod("db", "1", running("1"))
	s.want("web>a")
	s.pod("db", "9", running("1"))
	s.pod("cache", "1")
	s.want("cache waits")
	s.pod("db", "9", running("1", corev1.PodCondition{Type: corev1.PodResizePending, Status: corev1.ConditionTrue, Reason: corev1.PodReasonInfeasible}))
	s.want("cache>a")
}

func TestOverheadPodLevelAndAbsurdRequestsCount(t *testing.T) {
	s := newScene(t)
	s.node("a", "2")
	s.pod("sandboxed", "2", func(p *corev1.Pod) { p.Spec.Overhead = cpus("1m") })
	s.pod("pod-level", "1", func(p *corev1.Pod) { p.Spec.Resources = &corev1.ResourceRequirements{Requests: cpus("3")} })
	s.pod("absurd", "9223372036854775807")
	s.want("sandboxed waits", "pod-level waits", "absurd waits")
}

func TestSmallPodsDoNotPileUpOnOneLargeNode(t *testing.T) {
	s := newScene(t)
	s.node("a", "1000")
	s.node("b", "1000")
	tiny := func(p *corev1.Pod) { p.Spec.Containers[0].Resources.Requests["memory"] = resource.MustParse("1Ki") }
	s.pod("one", "1m", on("a"), tiny)
	s.pod("two", "1m", tiny)
	s.want("two>b")
}

func TestPreemptionTakesTheCheapestVictims(t *testing.T) {
	type tenant struct {
		node, cpu string
		priority  int32
		started   int64
		guarded   bool
	}
	for name, c := range map[string]struct {
		tenants []tenant
		want    string
	}{
		"no more than needed":       {[]tenant{{"a", "2", 1, 0, false}, {"a", "2", 2, 0, false}, {"b", "4", 99, 0, false}}, "urgent evicts 0"},
		"the lowest priority":       {[]tenant{{"a", "4", 5, 0, false}, {"b", "3", 1, 0, false}, {"b", "1", 9, 0, false}}, "urgent evicts 1"},
		"the fewest":                {[]tenant{{"a", "1", 1, 0, false}, {"a", "1", 1, 0, false}, {"a", "2", 99, 0, false}, {"b", "4", 1, 0, false}}, "urgent evicts 3"},
		"the youngest":              {[]tenant{{"a", "4", 1, 10, false}, {"b", "4", 1, 20, false}}, "urgent evicts 1"},
		"a node outside a budget":   {[]tenant{{"a", "4", 1, 0, true}, {"b", "4", 9, 0, false}}, "urgent evicts 1"},
		"a pod outside a budget":    {[]tenant{{"a", "2", 1, 0, true}, {"a", "2", 9, 0, false}, {"b", "4", 99, 0, false}}, "urgent evicts 1"},
		"a budget, if nothing else": {[]tenant{{"a", "4", 1, 0, true}, {"b", "4", 99, 0, false}}, "urgent evicts 0"},
		"never an equal":            {[]tenant{{"a", "4", 50, 0, false}, {"b", "4", 50, 0, false}}, "urgent waits"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.node("a", "4")
			s.node("b", "4")
			guarded := &metav1.LabelSelector{MatchLabels: map[string]string{"guarded": "true"}}
			s.Observe(func(c *place.Cluster) {
				c.SetBudget("default", "guard", &policyv1.PodDisruptionBudget{Spec: policyv1.PodDisruptionBudgetSpec{Selector: guarded}})
			})
			for i, tenant := range c.tenants {
				s.pod(fmt.Sprint(i), tenant.cpu, on(tenant.node), priority(tenant.priority), func(p *corev1.Pod) {
					p.Labels, p.Status.StartTime = map[string]string{"guarded": fmt.Sprint(tenant.guarded)}, new(metav1.Unix(tenant.started, 0))
				})
			}
			s.pod("urgent", "2", priority(50))
			s.want(c.want)
		})
	}
}

func TestANomineeWaitsForItsVictimsAndKeepsTheirRoom(t *testing.T) {
	s := newScene(t)
	s.node("a", "2")
	s.pod("x", "1", on("a"))
	s.pod("y", "1", on("a"))
	s.pod("polite", "2", priority(9), func(p *corev1.Pod) { p.Spec.PreemptionPolicy = new(corev1.PreemptNever) })
	s.want("polite waits")
	s.remove("polite")
	s.pod("urgent", "2", priority(5))
	s.want("urgent evicts x,y")
	s.remove("x")
	s.pod("replacement", "1")
	s.want("replacement waits", "urgent waits")
	s.remove("y")
	s.want("urgent>a")
}

func TestAStatusIsReportedUntilThePodShowsIt(t *testing.T) {
	s := newScene(t)
	s.pod("web", "1", func(p *corev1.Pod) { p.ResourceVersion = "1" })
	s.want("web waits")
	s.NextReport()
	s.pod("web", "1", func(p *corev1.Pod) { p.ResourceVersion = "2" }) // another's write beat the report
	r, ok := s.NextReport()
	if !ok || r.ResourceVersion != "2" || r.Reason != corev1.PodReasonUnschedulable {
		t.Fatalf("the report is %+v", r)
	}
	s.pod("web", "1", func(p *corev1.Pod) {
		p.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Reason: r.Reason, Message: r.Message}}
	})
	if r, ok := s.NextReport(); ok {
		t.Errorf("it is reported again: %+v", r)
	}
}

func TestANodeKeptForANomineeDoesNotHideTheNodesLikeIt(t *testing.T) {
	s := newScene(t)
	s.node("kept", "64")
	s.node("other", "2")
	s.pod("x", "1", on("kept"))
	s.pod("urgent", "64", priority(5))
	s.pod("one", "1")
	s.pod("two", "1") // the second of its kind, and so placed by a ranking
	s.want("urgent evicts x", "one>other", "two>other")
}

func TestAPodThatLeavesOpensItsWholeZone(t *testing.T) {
	s := newScene(t)
	inZone := func(n *corev1.Node) { n.Labels[corev1.LabelTopologyZone] = "z" }
	s.node("tiny", "1", inZone)
	s.node("roomy", "8", inZone)
	s.pod("loner", "1", on("tiny"), func(p *corev1.Pod) {
		p.Spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{{TopologyKey: corev1.LabelTopologyZone, LabelSelector: &metav1.LabelSelector{}}},
		}}
	})
	s.pod("web", "2")
	s.want("web waits")
	s.remove("loner")
	s.want("web>roomy")
}

func TestABurstOfPreemptorsDoesNotOverspendABudget(t *testing.T) {
	s := newScene(t)
	guarded := func(p *corev1.Pod) {
		p.Labels = map[string]string{"app": "db"}
		p.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
	}
	budget := func(healthy, allowed int32) {
		s.Observe(func(c *place.Cluster) {
			c.SetBudget("default", "db", &policyv1.PodDisruptionBudget{
				Spec:   policyv1.PodDisruptionBudgetSpec{Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": "db"}}},
				Status: policyv1.PodDisruptionBudgetStatus{CurrentHealthy: healthy, DisruptionsAllowed: allowed},
			})
		})
	}
	for i := range 4 {
		db, web := fmt.Sprint("db", i), fmt.Sprint("web", i)
		s.node(db, "1")
		s.node(web, "1")
		s.pod(db, "1", on(db), priority(int32(i)), guarded)
		s.pod(web, "1", on(web), priority(int32(10+i)))
	}
	urgent := func(name string) { s.pod(name, "1", priority(50)) }
	budget(4, 2)
	urgent("a")
	urgent("b")
	urgent("c")
	s.want("a evicts db0", "b evicts db1", "c evicts web0")

	s.pod("db0", "1", on("db0"), guarded, terminate)
	s.remove("db1")
	budget(3, 1) // its controller has seen only the first go
	s.want("a waits", "b>db1")
	urgent("d")
	s.want("d evicts web1")

	s.pod("db4", "0", on("db1"), priority(99), guarded)
	budget(3, 1) // it has seen the second go, and a replacement come
	urgent("e")
	s.want("e evicts db2")
}

// relist ends a list that began a moment from now, and in which the given pods were.
func (s *scene) relist(names ...types.UID) {
	listed := map[types.UID]bool{}
	for _, name := range names {
		listed[name] = true
	}
	s.now = s.now.Add(time.Second)
	s.Relisted(listed, s.now, s.now)
}

func TestAPodThatARestoreUnbindsIsScheduledAgain(t *testing.T) {
	s := newScene(t)
	s.node("a", "1")
	s.pod("web", "1")
	s.want("web>a")
	first := s.last["web"]
	s.pod("web", "1", on("a"))
	s.pod("web", "1")
	s.want("web>a")

	s.Unbound(first, "a late answer to the first binding", s.now)
	s.relist("web") // which cannot show a binding that is still under way
	s.pod("other", "1")
	s.want("other waits")
	s.remove("other")

	s.Concluded(s.last["web"], s.now)
	s.relist("web") // the binding was undone before the watch showed it
	s.want("web>a")
}

func TestAVictimThatARestoreBringsBackIsEvictedAgain(t *testing.T) {
	for _, seenToGo := range []bool{true, false} {
		s := newScene(t)
		s.node("a", "1")
		s.pod("x", "1", on("a"))
		s.pod("urgent", "1", priority(5))
		s.want("urgent evicts x")
		s.Concluded(s.last["urgent"], s.now)
		if seenToGo {
			s.pod("x", "1", on("a"), terminate)
		}
		s.pod("x", "1", on("a"))
		s.relist("x", "urgent")
		s.want("urgent evicts x")
	}
}
