//go:build faults

package faults

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"kermo.dev/test/internal/harness"
)

// settle waits until the cluster is as it should be and holds nothing else.
func (s *site) settle(t *testing.T) {
	harness.Within(t, 5*time.Minute, "the cluster converges", func() error {
		time.Sleep(time.Second) // a look is costly
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		pods, err := s.client.CoreV1().Pods("").List(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		// Evicted pods stay on record, as upstream's do.
		live := slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool { return ended(&pod) && pod.DeletionTimestamp == nil })
		if err := errors.Join(s.workloadsAreWhole(ctx, live), s.garbageIsGone(ctx)); err != nil {
			return err
		}
		for _, host := range hosts {
			err = errors.Join(err, s.holdsOnly(host, slices.DeleteFunc(slices.Clone(live), func(pod corev1.Pod) bool { return pod.Spec.NodeName != host })))
		}
		for _, host := range workers {
			for _, url := range []string{steadyURL, webURL, webURL, webURL} {
				if err == nil {
					_, err = s.get(host, url)
				}
			}
		}
		return err
	})
}

func ready(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

func (s *site) workloadsAreWhole(ctx context.Context, pods []corev1.Pod) error {
	web, err := s.client.AppsV1().Deployments("default").Get(ctx, "web", metav1.GetOptions{})
	if err != nil {
		return err
	}
	count, waiting := map[string]int{}, 0
	for _, pod := range pods {
		switch app := pod.Labels["app"]; {
		case ready(&pod):
			count[app]++
		case app == "greedy" && pod.Spec.NodeName == "":
			waiting++
		default:
			err = errors.Join(err, fmt.Errorf("%s on %q is %s and not ready", pod.Name, pod.Spec.NodeName, pod.Status.Phase))
		}
	}
	for app, want := range map[string]int{"steady": len(workers), "greedy": len(workers), "db": 2, "web": int(*web.Spec.Replicas)} {
		if count[app] != want {
			err = errors.Join(err, fmt.Errorf("%s has %d ready pods of %d", app, count[app], want))
		}
	}
	if waiting != 1 {
		err = errors.Join(err, fmt.Errorf("%d greedy pods wait, and one should", waiting))
	}
	return err
}

func (s *site) garbageIsGone(ctx context.Context) error {
	maps, err := s.client.CoreV1().ConfigMaps("default").List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, m := range maps.Items {
		orphaned := len(m.OwnerReferences) > 0 && !slices.ContainsFunc(maps.Items, func(owner corev1.ConfigMap) bool { return owner.UID == m.OwnerReferences[0].UID })
		if orphaned || m.DeletionTimestamp != nil {
			err = errors.Join(err, fmt.Errorf("%s is not collected", m.Name))
		}
	}
	return err
}

// holdsOnly compares a host's sandboxes, folders and addresses with its pods.
func (s *site) holdsOnly(host string, pods []corev1.Pod) (err error) {
	uids, podAddresses := sets.New[string](), sets.New[string]()
	for _, pod := range pods {
		if hash, static := pod.Annotations[corev1.MirrorPodAnnotationKey]; static {
			uids.Insert(hash)
		}
		uids.Insert(string(pod.UID))
		if pod.Spec.HostNetwork {
			continue
		}
		if podAddresses.Has(pod.Status.PodIP) {
			err = errors.Join(err, fmt.Errorf("%s is handed out twice", pod.Status.PodIP))
		}
		podAddresses.Insert(pod.Status.PodIP)
	}
	if sandboxes := len(running(host, "pause")); sandboxes != len(pods) {
		err = errors.Join(err, fmt.Errorf("%s runs %d sandboxes for %d pods", host, sandboxes, len(pods)))
	}
	mounts, _ := filepath.Glob(s.OnDisk(host, "/var/lib/kubelet/pods/*/volumes/*/*")) // the pattern is sound
	for _, mount := range mounts {
		if _, below, _ := strings.Cut(mount, "/kubelet/pods/"); !uids.Has(strings.Split(below, "/")[0]) {
			err = errors.Join(err, fmt.Errorf("%s keeps the volume %s", host, below))
		}
	}
	leases, _ := os.ReadDir(s.OnDisk(host, "/var/lib/cni/networks/kermo")) // absent until the first pod
	leased := sets.New[string]()
	for _, lease := range leases {
		if _, invalid := netip.ParseAddr(lease.Name()); invalid == nil {
			leased.Insert(lease.Name())
		}
	}
	if !leased.Equal(podAddresses) {
		err = errors.Join(err, fmt.Errorf("%s has reserved %v for pods with %v", host, sets.List(leased), sets.List(podAddresses)))
	}
	return err
}
