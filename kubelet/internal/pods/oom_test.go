package pods

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/kubelet/internal/cri"
)

func TestAKillThatTheRuntimeMissedIsNamed(t *testing.T) {
	end := func(id, reason string, code int32) *cri.Container {
		return &cri.Container{ID: id, Name: "main", Reason: reason, ExitCode: code}
	}
	before := &corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{
		Name:                 "main",
		LastTerminationState: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ContainerID: "containerd://known", Reason: "OOMKilled"}},
	}}}
	for _, c := range []struct {
		name   string
		ended  []*cri.Container
		killed bool
		want   []string
	}{
		{"the count grew", []*cri.Container{end("a", "Error", 137), end("b", "Error", 1)}, true, []string{"OOMKilled", "Error"}},
		{"another's SIGKILL", []*cri.Container{end("a", "Error", 137)}, false, []string{"Error"}},
		{"the runtime named another", []*cri.Container{end("a", "Error", 137), end("b", "OOMKilled", 137)}, true, []string{"Error", "OOMKilled"}},
		{"two that it could be", []*cri.Container{end("a", "Error", 137), end("b", "Error", 137)}, true, []string{"Error", "Error"}},
		{"after a restart of the kubelet", []*cri.Container{end("a", "Error", 137), end("known", "Error", 137)}, false, []string{"Error", "OOMKilled"}},
	} {
		nameOOMKills(c.ended, c.killed, before)
		var got []string
		for _, ended := range c.ended {
			got = append(got, ended.Reason)
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: the reasons are %v, want %v", c.name, got, c.want)
		}
	}
}
