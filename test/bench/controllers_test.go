//go:build bench

package bench

import (
	"context"
	"fmt"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"kermo.dev/staging/kube"
	"kermo.dev/test/internal/harness"
)

// TestControllerManagerDeployments starts a controller-manager on 1,000 waiting Deployments of 10 pods. The
// pace is from its start until the last Deployment counts all its pods. Its CPU is taken once it is idle,
// so Events that it put off count too.
func TestControllerManagerDeployments(t *testing.T) {
	const replicas = 10
	figures := []figure{{"CPU a pod", inSeconds, 3, 8}, {"pods created a second", perSecond, 2, 5}, {"peak memory", inBytes, 2.5, 5}}
	compare(t, figures, func(t *testing.T, r *run) {
		deployments := scaled(t, 1000)
		c := harness.New(t)
		c.StartEtcd(t)
		c.StartAPIServer(t, r.impl)
		client := protobufClient(t, c.Config())
		harness.Eventually(t, "the default service account is made", func() error {
			account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "default"}}
			_, err := client.CoreV1().ServiceAccounts(metav1.NamespaceDefault).Create(t.Context(), account, metav1.CreateOptions{})
			return err
		})
		inParallel(t, 32, deployments, func(i int) error {
			pod := chartPod(i * podsPerApp)
			_, err := client.AppsV1().Deployments(pod.Namespace).Create(t.Context(), &appsv1.Deployment{
				ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("app-", i)},
				Spec: appsv1.DeploymentSpec{
					Replicas: new(int32(replicas)), Selector: &metav1.LabelSelector{MatchLabels: pod.Labels},
					Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels}, Spec: pod.Spec},
				},
			}, metav1.CreateOptions{})
			return err
		})

		manager := c.NewControllerManager(t, r.impl, "--kube-api-qps=100000", "--kube-api-burst=100000")
		manager.Launch(t)
		defer r.profile(t, c, manager, "controller-manager")()
		defer r.profile(t, c, &c.Daemon, "apiserver under the controllers")()
		awaitReplicas(t, c, deployments)
		pods := float64(deployments * replicas)
		r.record("pods created a second", pods/time.Since(manager.Started).Seconds())
		used := cpuTime(t, manager.PID())
		for before := time.Duration(0); used-before > 20*time.Millisecond; {
			time.Sleep(time.Second)
			before, used = used, cpuTime(t, manager.PID())
		}
		r.record("CPU a pod", used.Seconds()/pods)
		r.record("peak memory", peakMemory(t, manager.PID()))
	})
}

func awaitReplicas(t *testing.T, c *harness.Cluster, deployments int) {
	conn, err := kube.NewConn(c.Config())
	harness.Must(t, err)
	ctx, done := context.WithTimeout(t.Context(), 30*time.Minute)
	defer done()
	client, full := kube.For[appsv1.Deployment](conn), map[string]bool{}
	note := func(d *appsv1.Deployment) {
		if d.Spec.Replicas != nil && d.Status.Replicas == *d.Spec.Replicas { // a bookmark has no spec
			full[d.Name] = true
		}
		if len(full) == deployments {
			done()
		}
	}
	client.Follow(ctx, metav1.ListOptions{}, func(ctx context.Context) (string, error) {
		list, err := client.Each(ctx, metav1.ListOptions{}, note)
		return list.ResourceVersion, err
	}, func(_ watch.EventType, d *appsv1.Deployment) { note(d) })
	if len(full) < deployments {
		t.Fatalf("only %d of %d Deployments got their pods", len(full), deployments)
	}
}
