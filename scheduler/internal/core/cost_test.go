package core_test

import (
	"fmt"
	"runtime"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// BenchmarkCostPerPod takes pods from arrival to reservation, in apps of 100, on clusters of growing
// size. The oldest pods leave, so that the cluster never fills. Run it with -benchtime=10000x: the one
// pass over all nodes that the first pods cost is part of the figure.
func BenchmarkCostPerPod(b *testing.B) {
	spread := func(p *corev1.Pod, _ int) {
		siblings := &metav1.LabelSelector{MatchLabels: p.Labels}
		p.Spec.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{
			{MaxSkew: 1, TopologyKey: corev1.LabelTopologyZone, WhenUnsatisfiable: corev1.DoNotSchedule, LabelSelector: siblings},
		}
		p.Spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{{TopologyKey: corev1.LabelHostname, LabelSelector: siblings}},
		}}
	}
	unlike := func(p *corev1.Pod, i int) {
		p.Spec.Containers[0].Resources.Requests["memory"] = *resource.NewQuantity(int64(1<<20+i), resource.BinarySI)
	}
	mixed := func(p *corev1.Pod, i int) { unlike(p, i%100) } // more kinds in turn than there are rankings
	for _, kind := range []struct {
		name string
		edit func(*corev1.Pod, int)
	}{{"plain", func(*corev1.Pod, int) {}}, {"spread", spread}, {"mixed", mixed}, {"unlike", unlike}} {
		for _, nodes := range []int{500, 5000, 50000} {
			b.Run(fmt.Sprintf("%s/nodes=%d", kind.name, nodes), func(b *testing.B) {
				s := newScene(b)
				for i := range nodes {
					s.node(fmt.Sprint("node-", i), "16", func(n *corev1.Node) { n.Labels[corev1.LabelTopologyZone] = fmt.Sprint(i % 3) })
				}
				runtime.GC()
				before := processorTime(b)
				for i := 0; b.Loop(); i++ {
					s.pod(fmt.Sprint(i), "100m", func(p *corev1.Pod) {
						p.Labels = map[string]string{"app": fmt.Sprint(i / 100)}
						kind.edit(p, i)
					})
					if d, _ := s.Next(time.Time{}); d.Node == "" {
						b.Fatal(d.Message)
					}
					s.remove(fmt.Sprint(i - 10000))
				}
				b.ReportMetric(float64((processorTime(b)-before).Microseconds())/float64(b.N), "cpu-µs/pod")
			})
		}
	}
}

// BenchmarkCostBesideWaitingPods is the plain case on 5,000 nodes, while 1,000 pods that are unlike
// each other fit nowhere.
func BenchmarkCostBesideWaitingPods(b *testing.B) {
	s := newScene(b)
	for i := range 1000 {
		s.pod(fmt.Sprint("huge-", i), fmt.Sprint(100+i))
	}
	for i := range 5000 {
		s.node(fmt.Sprint("node-", i), "16")
	}
	for _, ok := s.Next(s.now); ok; {
		_, ok = s.Next(s.now)
	}
	before := processorTime(b)
	for i := 0; b.Loop(); i++ {
		s.pod(fmt.Sprint(i), "100m")
		if d, _ := s.Next(s.now); d.Node == "" {
			b.Fatal(d.Message)
		}
	}
	b.ReportMetric(float64((processorTime(b)-before).Microseconds())/float64(b.N), "cpu-µs/pod")
}

// processorTime includes the garbage collector's threads, and not the time that other programs take.
func processorTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		b.Fatal(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
