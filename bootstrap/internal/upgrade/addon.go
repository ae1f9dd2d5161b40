package upgrade

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/staging/kube"
)

// imagesAnnotation on a Node lists the images of the last release that was loaded there.
const imagesAnnotation = "kermo.dev/images"

// An addon is a DaemonSet or a Deployment in kube-system. Its versions are the images of its first
// container, and its own controller rolls them out.
type addon struct {
	*Host
	name, image string
	daemonSet   bool
}

// workload is what the two kinds have in common.
type workload struct {
	name      string
	daemonSet bool
	selector  *metav1.LabelSelector
	pod       corev1.PodSpec
	// byHand is set if a changed template replaces no pod.
	byHand                            bool
	wanted, total, updated, available int32
	observed                          bool
}

func (h *Host) workloads(ctx context.Context) (all []workload, err error) {
	sets, _, err := kube.For[appsv1.DaemonSet](h.conn).In(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	for _, set := range sets {
		all = append(all, workload{
			name: set.Name, daemonSet: true, selector: set.Spec.Selector, pod: set.Spec.Template.Spec,
			byHand: set.Spec.UpdateStrategy.Type == appsv1.OnDeleteDaemonSetStrategyType, observed: set.Status.ObservedGeneration >= set.Generation,
			wanted: set.Status.DesiredNumberScheduled, total: set.Status.CurrentNumberScheduled, updated: set.Status.UpdatedNumberScheduled, available: set.Status.NumberAvailable,
		})
	}
	deployments, _, err := kube.For[appsv1.Deployment](h.conn).In(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{})
	for _, d := range deployments {
		all = append(all, workload{
			name: d.Name, selector: d.Spec.Selector, pod: d.Spec.Template.Spec, byHand: d.Spec.Paused, observed: d.Status.ObservedGeneration >= d.Generation,
			wanted: *d.Spec.Replicas, total: d.Status.Replicas, updated: d.Status.UpdatedReplicas, available: d.Status.AvailableReplicas,
		})
	}
	return all, err
}

func (a *addon) read(ctx context.Context) (workload, error) {
	all, err := a.workloads(ctx)
	for _, w := range all {
		if w.name == a.name && w.daemonSet == a.daemonSet {
			return w, nil
		}
	}
	if err == nil {
		err = retry.Final(fmt.Errorf("kube-system has no workload %s", a.name))
	}
	return workload{}, err
}

func (a *addon) versions(ctx context.Context) (installed, offered string, err error) {
	w, err := a.read(ctx)
	if err != nil {
		return "", "", err
	}
	offered, err = a.release.offeredImage(a.image, a.repository)
	return w.pod.Containers[0].Image, offered, err
}

// notLoaded names the nodes that an add-on has to wait for.
type notLoaded []string

func (n notLoaded) Error() string { return "its image is not yet on " + strings.Join(n, ", ") }

func (a *addon) keep(ctx context.Context, _, offered string) error {
	w, err := a.read(ctx)
	if err != nil {
		return err
	}
	if w.byHand {
		return fmt.Errorf("%s is paused or has the update strategy OnDelete, so a new image would not be tried", a.name)
	}
	if loaded, err := a.release.image(a.image); err != nil || loaded != offered {
		return err // a registry has it
	}
	nodes, _, err := kube.For[corev1.Node](a.conn).List(ctx, metav1.ListOptions{LabelSelector: corev1.LabelOSStable + "=linux"})
	var missing notLoaded
	for _, node := range nodes {
		if !slices.Contains(strings.Split(node.Annotations[imagesAnnotation], ","), offered) {
			missing = append(missing, node.Name)
		}
	}
	if len(missing) > 0 {
		return missing
	}
	return err
}

func (a *addon) install(ctx context.Context, image string) error {
	patch, err := json.Marshal([]map[string]string{{"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": image}})
	if err != nil {
		return err
	}
	return retry.Until(ctx, apiPatience, func(ctx context.Context) (err error) {
		if a.daemonSet {
			_, err = kube.For[appsv1.DaemonSet](a.conn).In(metav1.NamespaceSystem).Patch(ctx, a.name, types.JSONPatchType, patch)
		} else {
			_, err = kube.For[appsv1.Deployment](a.conn).In(metav1.NamespaceSystem).Patch(ctx, a.name, types.JSONPatchType, patch)
		}
		return err
	})
}

// await gives each pod the gate's time, so that a large cluster fails only if its rollout stands still.
func (a *addon) await(ctx context.Context, image string) error {
	started := time.Now()
	for reached, before := int32(0), int32(0); ; before = reached {
		var final bool
		err := a.gate.pass(ctx, func(ctx context.Context) (string, error) {
			w, err := a.read(ctx)
			if err != nil {
				return "", err
			}
			pods, _, err := kube.For[corev1.Pod](a.conn).In(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: metav1.FormatLabelSelector(w.selector)})
			if err != nil {
				return "", err
			}
			containers, err := runningAs(pods, image, started)
			if final = err != nil; final {
				return "", retry.Final(err)
			}
			if w.observed {
				reached = max(reached, w.updated)
			}
			if !w.observed || w.updated != w.wanted || w.total != w.wanted || w.available != w.wanted {
				return "", fmt.Errorf("of its %d pods, %d are updated and %d available", w.wanted, w.updated, w.available)
			}
			return containers, nil
		})
		if err == nil || final || reached == before || ctx.Err() != nil {
			return err
		}
	}
}

// runningAs names the containers of the pods with this image, or the pod that keeps ending.
func runningAs(pods []*corev1.Pod, image string, since time.Time) (string, error) {
	var containers []string
	for _, pod := range pods {
		if pod.Spec.Containers[0].Image != image || pod.DeletionTimestamp != nil {
			continue
		}
		for _, status := range pod.Status.ContainerStatuses {
			containers = append(containers, status.ContainerID)
			last := status.LastTerminationState.Terminated
			if status.RestartCount >= crashLimit-1 && status.State.Running == nil && last != nil && last.StartedAt.After(since.Add(-time.Second)) {
				return "", fmt.Errorf("the pod %s on %s keeps ending, last with status %d", pod.Name, pod.Spec.NodeName, last.ExitCode)
			}
		}
	}
	return strings.Join(containers, ","), nil
}
