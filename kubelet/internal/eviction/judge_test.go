package eviction

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"kermo.dev/kubelet/internal/config"
)

func TestSoftThresholdWaitsForItsGraceAndHoldsUntilEnoughIsReclaimed(t *testing.T) {
	soft := []config.Threshold{{Signal: config.Memory, Level: config.Level{Percent: 10}, Reclaim: config.Level{Amount: 50}, Soft: true, Grace: time.Minute}}
	var crossed crossings
	now := time.Now()
	for i, step := range []struct {
		available      uint64
		crossed, acute int
	}{{120, 0, 0}, {90, 1, 0}, {200, 0, 0}, {90, 1, 0}, {90, 1, 0}, {90, 1, 1}, {120, 1, 1}, {150, 0, 0}} {
		var acute []config.Threshold
		now = now.Add(30 * time.Second)
		crossed, acute = judge(soft, map[config.Signal]reading{config.Memory: {step.available, 1000}}, crossed, now)
		if len(crossed) != step.crossed || len(acute) != step.acute {
			t.Errorf("step %d: %d crossed and %d acute, want %+v", i, len(crossed), len(acute), step)
		}
	}
}

func TestPodsOverTheirRequestsGoFirstThenByPriority(t *testing.T) {
	pod := func(name string, priority int32, request int64, use uint64) candidate {
		p := &corev1.Pod{Spec: corev1.PodSpec{Priority: &priority, Containers: []corev1.Container{{
			Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceMemory: *resource.NewQuantity(request, resource.BinarySI)}},
		}}}}
		p.Name = name
		return candidate{pod: p, stats: statsapi.PodStats{Memory: &statsapi.MemoryStats{WorkingSetBytes: &use}}}
	}
	left := []candidate{pod("within", 0, 900, 800), pod("important", 9, 0, 700), pod("slightly", 0, 100, 110), pod("greedy", 0, 100, 300)}
	for _, want := range []string{"greedy", "slightly", "important", "within"} {
		if got := victim(left, config.Memory).pod.Name; got != want {
			t.Fatalf("%s goes, want %s", got, want)
		}
		left = slices.DeleteFunc(left, func(c candidate) bool { return c.pod.Name == want })
	}
}
