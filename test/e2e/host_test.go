//go:build slow || peer

package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
	"kermo.dev/test/internal/systemdhost"
)

// sharedKernel keeps a node off what is the whole machine's.
const sharedKernel = `
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
failSwapOn: false
oomScoreAdj: 0
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {maxPerCore: 0}
`

// host is a cluster of one node with a real systemd.
type host struct{ *systemdhost.Host }

func (h host) transport() *http.Transport { return localcluster.TransportOf(h.Proc()) }

func (h host) deployExample(t *testing.T) (url string) {
	h.Put(t, "/root/web.yaml", example(t))
	h.Run(t, "kubectl", "taint", "nodes", "--all", "node-role.kubernetes.io/control-plane-")
	h.Run(t, "kubectl", "apply", "-f", "/root/web.yaml")
	return "http://" + h.Run(t, "kubectl", "get", "service", "web", "-o=jsonpath={.spec.clusterIP}")
}

// awaitExample waits until just so many pods answer at the URL, and returns their containers.
func (h host) awaitExample(t *testing.T, url string, count int) (containers []string) {
	t.Helper()
	harness.Within(t, 2*harness.Patience, "the example answers", func() error {
		out, err := h.Try("kubectl", "get", "pods", "-l", "app=web", "-o=json", "--request-timeout=10s")
		if err != nil {
			return err
		}
		var pods corev1.PodList
		harness.Must(t, json.Unmarshal([]byte(out), &pods))
		containers = nil
		for _, pod := range pods.Items {
			if !ready(pod) {
				return fmt.Errorf("%s is not Ready: %+v", pod.Name, pod.Status)
			}
			containers = append(containers, pod.Status.ContainerStatuses[0].ContainerID)
		}
		if len(pods.Items) != count {
			return fmt.Errorf("there are %v", names(pods.Items))
		}
		return reaches(h.transport(), url, pods.Items)
	})
	return containers
}
