package controllers_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"kermo.dev/test/internal/harness"
)

// nodes plays the scheduler and every kubelet. A pod does what its image says: "exit-N" ends with that
// code, "unready..." runs without becoming ready, "slow-stop" stays when it is deleted, and any other runs.
// A pod goes to a node of the pool in its nodeSelector, or else to one without a pool.
type nodes struct {
	client *kubernetes.Clientset

	mu      sync.Mutex
	pools   map[string][]string
	silent  map[string]bool
	counter int
}

func startNodes(t testing.TB, client *kubernetes.Clientset) *nodes {
	n := &nodes{client: client, pools: map[string][]string{}, silent: map[string]bool{}}
	ctx, cancel := context.WithCancel(context.Background())
	queue := workqueue.NewTypedDelayingQueue[string]()
	enqueue := func(obj any) { queue.Add(cache.MetaObjectToName(obj.(*corev1.Pod)).String()) }
	pods, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(client.CoreV1().RESTClient(), "pods", "", fields.Everything()), ObjectType: &corev1.Pod{},
		Handler: cache.ResourceEventHandlerFuncs{AddFunc: enqueue, UpdateFunc: func(_, obj any) { enqueue(obj) }},
	})
	go informer.RunWithContext(ctx)
	for range 4 {
		go func() {
			for key, stop := queue.Get(); !stop; key, stop = queue.Get() {
				if obj, ok, _ := pods.GetByKey(key); ok && n.run(ctx, obj.(*corev1.Pod).DeepCopy()) != nil {
					queue.AddAfter(key, 200*time.Millisecond)
				}
				queue.Done(key)
			}
		}()
	}
	t.Cleanup(func() {
		cancel()
		queue.ShutDown()
	})
	return n
}

func (n *nodes) add(t testing.TB, name, pool, zone string) {
	t.Helper()
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{
		Name: name, Labels: map[string]string{"pool": pool, corev1.LabelTopologyZone: zone},
		Annotations: map[string]string{"volumes.kubernetes.io/controller-managed-attach-detach": "true"},
	}}
	if pool != "" { // which keeps it out of the sums for topology hints
		node.Labels["node-role.kubernetes.io/control-plane"] = ""
	}
	node.Status.Allocatable = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("4")}
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastHeartbeatTime: metav1.Now()}}
	_, err := n.client.CoreV1().Nodes().Create(t.Context(), node, metav1.CreateOptions{})
	harness.Must(t, err)
	_, err = n.client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Create(t.Context(), &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       coordinationv1.LeaseSpec{RenewTime: new(metav1.NowMicro())}, // upstream overlooks the renewals of one that it first saw without
	}, metav1.CreateOptions{})
	harness.Must(t, err)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.pools[pool], n.silent[name] = append(n.pools[pool], name), false
	if pool != "" {
		t.Cleanup(func() { n.silence(name) })
	}
}

// silence stops a node's kubelet.
func (n *nodes) silence(name string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.silent[name] = true
}

func (n *nodes) alive(pool ...string) (names []string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for name, members := range n.pools {
		if len(pool) == 0 || name == pool[0] {
			names = append(names, members...)
		}
	}
	return slices.DeleteFunc(names, func(name string) bool { return n.silent[name] })
}

func (n *nodes) next() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.counter++
	return n.counter
}

// keepBeating sends heartbeats until the test ends.
func (n *nodes) keepBeating(t testing.TB) {
	go func() {
		for ; t.Context().Err() == nil; time.Sleep(time.Second) {
			n.beat(t.Context())
		}
	}()
}

// beat renews the leases of the nodes that are not silent.
func (n *nodes) beat(ctx context.Context) {
	var beating sync.WaitGroup
	for _, name := range n.alive() {
		beating.Go(func() { // one that fails is made up for by the next
			patch := fmt.Appendf(nil, `{"spec":{"renewTime":%q}}`, time.Now().Format(metav1.RFC3339Micro))
			_, _ = n.client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
		})
	}
	beating.Wait()
}

// run takes a pod one step on. An error has it tried again.
func (n *nodes) run(ctx context.Context, pod *corev1.Pod) error {
	pods, image := n.client.CoreV1().Pods(pod.Namespace), pod.Spec.Containers[0].Image
	finished := pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
	exit, exits := strings.CutPrefix(image, "exit-")
	switch {
	case pod.Spec.NodeName == "":
		return n.schedule(ctx, pod)
	case !slices.Contains(n.alive(), pod.Spec.NodeName), pod.DeletionTimestamp != nil && image == "slow-stop":
		return nil
	case pod.DeletionTimestamp != nil && finished && *pod.DeletionGracePeriodSeconds > 0:
		return pods.Delete(ctx, pod.Name, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(pod.UID))})
	case finished:
		return nil
	case pod.DeletionTimestamp != nil:
		finish(pod, 137)
	case exits:
		code, _ := strconv.Atoi(exit)
		finish(pod, int32(code))
	case pod.Status.Phase == corev1.PodRunning:
		return nil
	default:
		number := n.next()
		pod.Status.Phase, pod.Status.StartTime, pod.Status.PodIP = corev1.PodRunning, new(metav1.Now()), fmt.Sprintf("10.244.%d.%d", number/250, number%250+1)
		setReady(pod, !strings.HasPrefix(image, "unready"))
	}
	_, err := pods.UpdateStatus(ctx, pod, metav1.UpdateOptions{})
	return err
}

func (n *nodes) schedule(ctx context.Context, pod *corev1.Pod) error {
	candidates := n.alive(pod.Spec.NodeSelector["pool"])
	if affinity := pod.Spec.Affinity; affinity != nil && affinity.NodeAffinity != nil { // a DaemonSet's
		candidates = affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms[0].MatchFields[0].Values
	}
	if len(candidates) == 0 || pod.DeletionTimestamp != nil {
		return nil
	}
	return n.client.CoreV1().Pods(pod.Namespace).Bind(ctx, &corev1.Binding{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name, UID: pod.UID}, Target: corev1.ObjectReference{Kind: "Node", Name: candidates[n.next()%len(candidates)]},
	}, metav1.CreateOptions{})
}

func finish(pod *corev1.Pod, code int32) {
	if pod.Status.Phase = corev1.PodFailed; code == 0 {
		pod.Status.Phase = corev1.PodSucceeded
	}
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{{
		Name: "c", Image: pod.Spec.Containers[0].Image,
		State: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: code, FinishedAt: metav1.Now()}},
	}}
	setReady(pod, false)
}

func setReady(pod *corev1.Pod, ready bool) {
	c := corev1.PodCondition{Type: corev1.PodReady, Status: corev1.ConditionFalse, LastTransitionTime: metav1.Now()}
	if ready {
		c.Status = corev1.ConditionTrue
	}
	pod.Status.Conditions = append(slices.DeleteFunc(pod.Status.Conditions, func(old corev1.PodCondition) bool { return old.Type == c.Type }), c)
}
