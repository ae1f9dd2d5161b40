//go:build faults

package faults

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

// These are the rows of the table in docs/reliability.md.
func TestWhatEachLossMeans(t *testing.T) {
	s := newSite(t)
	for _, loss := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"without apiservers traffic flows", s.trafficFlowsWithoutAPIServers},
		{"without a quorum writes are refused", s.writesAreRefusedWithoutQuorum},
		{"without schedulers pods wait", s.podsWaitWithoutSchedulers},
		{"without controller managers healing pauses", s.healingPausesWithoutControllers},
		{"a lost worker's pods move", s.podsLeaveALostWorker},
	} {
		if !t.Run(loss.name, func(t *testing.T) { loss.run(t); s.settle(t) }) {
			t.FailNow()
		}
	}
	report(t, brokenRules(s.truth.catchUp(t)))
}

// outage is long enough for any lease to pass to another holder, if there were one.
const outage = 20 * time.Second

// without takes a static pod off some hosts while during runs.
func (s *site) without(t *testing.T, pod string, from []string, during func()) {
	move := func(old, new string) {
		for _, host := range from {
			harness.Must(t, os.Rename(s.OnDisk(host, old+pod+".yaml"), s.OnDisk(host, new+pod+".yaml")))
		}
	}
	move("/etc/kubernetes/manifests/", "/etc/kubernetes/")
	defer move("/etc/kubernetes/", "/etc/kubernetes/manifests/")
	harness.Eventually(t, pod+" has ended", func() error {
		if at := slices.IndexFunc(from, func(host string) bool { return len(running(host, strings.TrimPrefix(pod, "kube-"))) > 0 }); at >= 0 {
			return errors.New("it runs on " + from[at])
		}
		return nil
	})
	during()
}

func (s *site) podsOf(t *testing.T, app string) []corev1.Pod {
	pods, err := s.client.CoreV1().Pods("default").List(t.Context(), metav1.ListOptions{LabelSelector: "app=" + app})
	harness.Must(t, err)
	return slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool { return pod.DeletionTimestamp != nil })
}

func (s *site) trafficFlowsWithoutAPIServers(t *testing.T) {
	s.without(t, "kube-apiserver", controlPlanes, func() {
		for end := time.Now().Add(outage); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
			for _, host := range workers {
				_, err := s.get(host, webURL)
				harness.Must(t, err)
			}
		}
	})
}

func (s *site) writesAreRefusedWithoutQuorum(t *testing.T) {
	s.Kubectl(t, "create", "configmap", "before")
	s.without(t, "etcd", controlPlanes[1:], func() {
		_, err := s.TryExec(t, controlPlanes[0], "kubectl", "--server=https://"+addresses[controlPlanes[0]]+":6443", "create", "configmap", "meanwhile")
		if err == nil || !strings.Contains(err.Error(), "etcd") {
			t.Errorf("a write gave %v, want an error that names etcd", err)
		}
		_, err = s.get(workers[0], webURL)
		harness.Must(t, err)
		// The last member is unready, but must pass the probe that decides whether it is killed.
		var pod corev1.Pod
		manifest, err := os.ReadFile(s.OnDisk(controlPlanes[0], "/etc/kubernetes/manifests/etcd.yaml"))
		harness.Must(t, errors.Join(err, yaml.Unmarshal(manifest, &pod)))
		etcd, transport := pod.Spec.Containers[0], s.Transport(t, controlPlanes[0])
		_, dead := localcluster.Get(transport, "http://127.0.0.1:2381"+etcd.LivenessProbe.HTTPGet.Path)
		if _, unready := localcluster.Get(transport, "http://127.0.0.1:2381"+etcd.ReadinessProbe.HTTPGet.Path); dead != nil || unready == nil {
			t.Errorf("its liveness probe gives %v, and its readiness probe %v", dead, unready)
		}
	})
	harness.Eventually(t, "the earlier write is back", func() error {
		_, err := localcluster.Run(s.KubectlCommand(t, "get", "configmap", "before", "--request-timeout=5s"))
		return err
	})
}

func (s *site) podsWaitWithoutSchedulers(t *testing.T) {
	s.without(t, "kube-scheduler", controlPlanes, func() {
		s.Kubectl(t, "delete", "pod", s.podsOf(t, "web")[0].Name)
		time.Sleep(outage)
		if waiting := slices.DeleteFunc(s.podsOf(t, "web"), func(pod corev1.Pod) bool { return pod.Spec.NodeName != "" }); len(waiting) != 1 {
			t.Errorf("%d pods wait for a node, want the one replacement", len(waiting))
		}
	})
}

func (s *site) healingPausesWithoutControllers(t *testing.T) {
	s.without(t, "kube-controller-manager", controlPlanes, func() {
		before := s.podsOf(t, "web")
		s.Kubectl(t, "delete", "pod", before[0].Name)
		time.Sleep(outage)
		if after := s.podsOf(t, "web"); len(after) != len(before)-1 {
			t.Errorf("one of %d pods was deleted, and there are %d", len(before), len(after))
		}
	})
}

func (s *site) podsLeaveALostWorker(t *testing.T) {
	before := s.podsOf(t, "web")
	members := s.podsOf(t, "db")
	at := slices.IndexFunc(members, func(member corev1.Pod) bool {
		return slices.ContainsFunc(before, func(pod corev1.Pod) bool { return pod.Spec.NodeName == member.Spec.NodeName })
	})
	if at < 0 {
		t.Fatal("no worker has pods of both the Deployment and the StatefulSet")
	}
	lost := members[at].Spec.NodeName
	s.Local(t, "stop", lost)
	defer s.Local(t, "start", lost)
	harness.Within(t, 2*harness.Patience, "the pods are ready elsewhere", func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		web, err := s.client.CoreV1().Pods("default").List(ctx, metav1.ListOptions{LabelSelector: "app=web", FieldSelector: "spec.nodeName!=" + lost})
		if err != nil {
			return err
		}
		if moved := slices.DeleteFunc(web.Items, func(pod corev1.Pod) bool { return !ready(&pod) }); len(moved) != len(before) {
			return fmt.Errorf("%d of %d are", len(moved), len(before))
		}
		return nil
	})
	time.Sleep(outage)
	member, err := s.client.CoreV1().Pods("default").Get(t.Context(), members[at].Name, metav1.GetOptions{})
	harness.Must(t, err)
	if member.UID != members[at].UID || member.DeletionTimestamp == nil {
		t.Errorf("%s should be evicted and wait for %s, but is on %s, deleted at %v", member.Name, lost, member.Spec.NodeName, member.DeletionTimestamp)
	}
}
