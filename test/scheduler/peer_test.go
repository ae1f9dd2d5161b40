//go:build peer

package scheduler

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os/exec"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"kermo.dev/scheduler/randomcluster"
	"kermo.dev/test/internal/harness"
)

var clusters = flag.Uint64("clusters", 500, "how many random clusters to compare on")

// A trial puts random clusters, one after another, to upstream's scheduler and to Kermo's rules.
type trial struct {
	*harness.Cluster
	client *kubernetes.Clientset
	config string // Kermo's: the same profiles under other names, so that upstream leaves its pod alone
	seen   map[string]int
}

// Kermo's side is `kermo-scheduler explain`, which shows all of its best nodes and not only one.
func TestUpstreamsChoiceIsAmongKermosBestOnRandomClusters(t *testing.T) {
	c := harness.New(t)
	c.StartEtcd(t, harness.NoFsync)
	c.StartAPIServer(t, harness.Upstream, withoutControllers+",StorageObjectInUseProtection")
	quiet := c.Config()
	quiet.WarningHandler = rest.NoWarnings{} // about selectors that match nothing, which are drawn on purpose
	x := trial{c, harness.Clientset(t, quiet), writeFile(t, randomcluster.Configuration("kermo-")), map[string]int{}}
	for name, labels := range randomcluster.Namespaces {
		create(t, x.client.CoreV1().Namespaces(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels}})
	}
	for name, value := range randomcluster.Priorities {
		create(t, x.client.SchedulingV1().PriorityClasses(), &schedulingv1.PriorityClass{ObjectMeta: named(name), Value: value})
	}
	for _, set := range randomcluster.ReplicaSets() {
		create(t, x.client.AppsV1().ReplicaSets(set.Namespace), set)
	}
	for _, class := range randomcluster.Classes() {
		create(t, x.client.StorageV1().StorageClasses(), class)
	}
	c.StartScheduler(t, harness.Upstream, "--leader-elect=false", "--config="+writeFile(t,
		randomcluster.Configuration("")+"clientConnection: {qps: 1000, burst: 1000, kubeconfig: "+c.AdminKubeconfig+"}\n"))

	for seed := range *clusters {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			defer x.clear(t)
			pod, storage := x.build(t, seed)
			kermo := x.askKermo(t, pod)
			x.compare(t, kermo, x.askUpstream(t, pod, storage))
		})
	}
	t.Log(x.seen)
}

// build creates a cluster, and returns the pod to be placed in it.
func (x trial) build(t *testing.T, seed uint64) (*corev1.Pod, randomcluster.Storage) {
	s, core := randomcluster.New(seed), x.client.CoreV1()
	var nodes []*corev1.Node
	var names []string
	for i := range 3 + s.IntN(8) {
		names = append(names, fmt.Sprintf("node-%d-%d", seed, i))
		nodes = append(nodes, s.Node(names[i]))
		create(t, core.Nodes(), nodes[i])
	}
	if service := s.Service("service"); s.Chance(50) {
		create(t, core.Services(service.Namespace), service)
	}
	var storage randomcluster.Storage
	if s.Chance(25) {
		storage = s.Storage(fmt.Sprint("claim-", seed), nodes)
	}
	for _, claim := range storage.Claims {
		create(t, core.PersistentVolumeClaims(claim.Namespace), claim)
	}
	for _, volume := range storage.Volumes {
		volume = create(t, core.PersistentVolumes(), volume)
		volume.Status.Phase = corev1.VolumeAvailable
		_, err := core.PersistentVolumes().UpdateStatus(t.Context(), volume, metav1.UpdateOptions{})
		harness.Must(t, err)
	}
	for _, csiNode := range storage.CSINodes {
		create(t, x.client.StorageV1().CSINodes(), csiNode)
	}
	for i := range s.IntN(18) {
		pod := s.Pod(names)
		pod.Name, pod.Spec.NodeName = fmt.Sprintf("tenant-%d-%d", seed, i), randomcluster.Pick(s, names...)
		if storage.Claims != nil && s.Chance(40) {
			s.Mount(pod, storage)
		}
		create(t, core.Pods(pod.Namespace), pod)
		if s.Chance(10) { // it stays, terminating
			harness.Must(t, core.Pods(pod.Namespace).Delete(t.Context(), pod.Name, metav1.DeleteOptions{}))
		}
	}
	pod := s.Pod(names)
	if pod.Name = fmt.Sprint("pod-", seed); storage.Claims != nil {
		s.Mount(pod, storage)
	}
	return pod, storage
}

func (x trial) clear(t *testing.T) {
	ctx, core, all := t.Context(), x.client.CoreV1(), metav1.ListOptions{}
	for namespace := range randomcluster.Namespaces {
		harness.Must(t, core.Pods(namespace).DeleteCollection(ctx, atOnce, all))
		harness.Must(t, core.PersistentVolumeClaims(namespace).DeleteCollection(ctx, atOnce, all))
		harness.Must(t, core.RESTClient().Delete().Namespace(namespace).Resource("services").Do(ctx).Error())
	}
	harness.Must(t, core.Nodes().DeleteCollection(ctx, atOnce, all))
	harness.Must(t, core.PersistentVolumes().DeleteCollection(ctx, atOnce, all))
	harness.Must(t, x.client.StorageV1().CSINodes().DeleteCollection(ctx, atOnce, all))
}

type kermoAnswer struct {
	Fits       bool
	Preemption *struct{ Node string }
	Nodes      []struct {
		Node  string
		Fits  bool
		Total int
	}
	text string
}

func (x trial) askKermo(t *testing.T, pod *corev1.Pod) (answer kermoAnswer) {
	twin := pod.DeepCopy()
	twin.Name, twin.Spec.SchedulerName = "twin", "kermo-"+pod.Spec.SchedulerName
	create(t, x.client.CoreV1().Pods(pod.Namespace), twin)
	out, err := exec.CommandContext(t.Context(), harness.Bin(t, "kermo-scheduler"),
		"explain", "pod/twin", "-n", pod.Namespace, "-o", "json", "--config", x.config, "--kubeconfig", x.AdminKubeconfig).CombinedOutput()
	if answer.text = string(out); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	harness.Must(t, json.Unmarshal(out, &answer))
	return answer
}

type upstreamAnswer struct {
	node, message string
	preempts      bool
}

// askUpstream waits for the first sign of upstream's decision: on the pod, or on its storage.
func (x trial) askUpstream(t *testing.T, pod *corev1.Pod, storage randomcluster.Storage) (answer upstreamAnswer) {
	ctx, core := t.Context(), x.client.CoreV1()
	watch, err := core.Pods(pod.Namespace).Watch(ctx, metav1.ListOptions{
		FieldSelector: "metadata.name=" + pod.Name, ResourceVersion: create(t, core.Pods(pod.Namespace), pod).ResourceVersion,
	})
	harness.Must(t, err)
	defer watch.Stop()
	harness.Eventually(t, "upstream decides", func() error {
		select {
		case event := <-watch.ResultChan():
			pod := event.Object.(*corev1.Pod)
			answer = upstreamAnswer{pod.Spec.NodeName, condition(pod, corev1.PodScheduled).Message, pod.Status.NominatedNodeName != ""}
			return nil
		default:
		}
		if storage.Claims != nil {
			claim, err := core.PersistentVolumeClaims(pod.Namespace).Get(ctx, pod.Spec.Volumes[0].PersistentVolumeClaim.ClaimName, metav1.GetOptions{})
			harness.Must(t, err)
			volumes, err := core.PersistentVolumes().List(ctx, metav1.ListOptions{})
			harness.Must(t, err)
			answer.node = claim.Annotations[selectedNode]
			for _, volume := range volumes.Items {
				if volume.Spec.StorageClassName == "local" && volume.Spec.ClaimRef != nil {
					answer.node = volume.Name
				}
			}
		}
		if answer.node == "" {
			return errors.New("not yet")
		}
		return nil
	})
	return answer
}

func (x trial) compare(t *testing.T, kermo kermoAnswer, upstream upstreamAnswer) {
	var best []string
	fitting := 0
	for _, n := range kermo.Nodes {
		if kermo.Fits && n.Fits {
			if fitting++; n.Total == kermo.Nodes[0].Total {
				best = append(best, n.Node)
			}
		}
	}
	switch {
	case kermo.Fits && !slices.Contains(best, upstream.node), !kermo.Fits && upstream.node != "", upstream.preempts != (kermo.Preemption != nil):
		t.Errorf("upstream says %+v, and Kermo:\n%s", upstream, kermo.text)
	case upstream.preempts:
		x.seen["both preempt"]++
	case !kermo.Fits:
		x.seen["fits nowhere"]++
	case len(best) < fitting:
		x.seen["decided by score"]++
	default:
		x.seen["decided by filters"]++
	}
}
