//go:build faults

package faults

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
)

// settle waits until the cluster is as it should be and holds nothing else.
func (s *site) settle(t *testing.T) {
	harness.Within(t, 5*time.Minute, "the cluster converges", func() error {
		time.Sleep(time.Second) // a look is costly
		return s.unsettled(t)
	})
}

func (s *site) unsettled(t *testing.T) error {
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	pods, err := s.client.CoreV1().Pods("").List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	services, err := s.client.CoreV1().Services("").List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	// Evicted pods stay on record, as upstream's do.
	live := slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool { return ended(&pod) && pod.DeletionTimestamp == nil })
	if err := errors.Join(s.workloadsAreWhole(ctx, live), s.garbageIsGone(ctx)); err != nil {
		return err
	}
	for _, host := range hosts {
		own := slices.DeleteFunc(slices.Clone(live), func(pod corev1.Pod) bool { return pod.Spec.NodeName != host })
		err = errors.Join(err, s.holdsOnly(t, host, own), s.routesOnly(t, host, services.Items, live))
	}
	for _, host := range workers {
		for _, to := range workers {
			for _, url := range []string{"http://" + steady[to], webURL} {
				if err == nil {
					_, err = s.get(host, url)
				}
			}
		}
	}
	return err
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
