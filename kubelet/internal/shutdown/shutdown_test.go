package shutdown

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/kubelet/internal/config"
	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/pods"
)

var stages = []config.ShutdownStage{{Priority: 0, Grace: 30 * time.Second}, {Priority: 1000, Grace: 20 * time.Second}, {Priority: 5000, Grace: 10 * time.Second}}

func TestPodsStopByPriorityAndStaticOnesLast(t *testing.T) {
	for priority, want := range map[int32]int{-5: 0, 0: 0, 999: 0, 1000: 1, 4999: 1, config.CriticalPriority: 2} {
		pod := &pods.Pod{Pod: &corev1.Pod{Spec: corev1.PodSpec{Priority: &priority}}}
		if got := stageOf(stages, pod); got != want {
			t.Errorf("priority %d is in stage %d, want %d", priority, got, want)
		}
		if pod.Annotations = map[string]string{cri.AnnotationSource: cri.SourceFile}; stageOf(stages, pod) != 2 {
			t.Errorf("a static pod of priority %d is not in the last stage", priority)
		}
	}
}

func TestStagesShrinkAlikeToLogindsPatience(t *testing.T) {
	if got := fitted(stages, time.Hour); !slices.Equal(got, stages) {
		t.Errorf("with time to spare they are %v", got)
	}
	if got := fitted(stages, 30*time.Second); got[0].Grace != 15*time.Second || got[2].Grace != 5*time.Second {
		t.Errorf("in half the time they are %v", got)
	}
}
