//go:build slow

package kubelet

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
)

// awaitQuota waits for the CPU quota and period of a burstable pod's first container.
func (s *scene) awaitQuota(pod *corev1.Pod, quota, period string) {
	s.Helper()
	path := fmt.Sprintf("%s/kubepods/burstable/pod%s/%s", s.node.Cgroup, pod.UID, strings.TrimPrefix(first(pod).ContainerID, "containerd://"))
	if len(s.node.CgroupDirs) == 1 {
		s.awaitFile("/sys/fs/cgroup/"+path+"/cpu.max", strings.Replace(quota, "-1", "max", 1)+" "+period+"\n")
		return
	}
	s.awaitFile("/sys/fs/cgroup/cpu/"+path+"/cpu.cfs_quota_us", quota+"\n")
	s.awaitFile("/sys/fs/cgroup/cpu/"+path+"/cpu.cfs_period_us", period+"\n")
}

func TestNewQuotaSettingsResizeNoRunningPod(t *testing.T) {
	s := onOwnNode(t, harness.Default, "featureGates: {CustomCPUCFSQuotaPeriod: true}")
	const spec = `containers: [{resources: {requests: {cpu: 10m}, limits: {cpu: 500m}}, resizePolicy: [{resourceName: cpu, restartPolicy: %s}]}]`
	restartWith := func(flags []string, names ...string) {
		check := s.undisturbed(func(p *corev1.Pod) bool { return condition(p, corev1.PodResizeInProgress).Type == "" }, names...)
		s.node.Kubelet.End(t, syscall.SIGTERM)
		s.node.Kubelet.SetFlags(flags...)
		s.node.Kubelet.Start(t)
		check()
	}
	capped := s.run("capped", fmt.Sprintf(spec, "NotRequired"))
	s.run("touchy", fmt.Sprintf(spec, "RestartContainer"))

	restartWith([]string{"--cpu-cfs-quota=false"}, "capped", "touchy")
	s.awaitQuota(capped, "50000", "100000")
	free := s.run("free", fmt.Sprintf(spec, "NotRequired"))
	s.awaitQuota(free, "-1", "100000")

	restartWith([]string{"--cpu-cfs-quota=true", "--cpu-cfs-quota-period=200ms"}, "capped", "touchy", "free")
	s.awaitQuota(capped, "50000", "100000")
	s.awaitQuota(free, "-1", "100000")

	// A real resize is still one, and brings the new settings.
	for _, pod := range []*corev1.Pod{capped, free} {
		s.resize(pod.Name, `{"limits":{"cpu":"1"}}`)
		s.awaitQuota(pod, "200000", "200000")
	}
}
