package parity

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kermo.dev/test/internal/harness"
)

var shared = harness.Shared(func(t testing.TB) *harness.Cluster { return harness.Start(t, withoutAdmission) })

func createPod(t *testing.T, name, node string, labels map[string]string, status corev1.PodStatus) *corev1.Pod {
	t.Helper()
	pods := shared(t).Client(t).CoreV1().Pods("default")
	pod, err := pods.Create(t.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels},
		Spec:       corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Name: "web", Image: "web:1"}}},
	}, create)
	harness.Must(t, err)
	if status.Phase != "" {
		pod.Status = status
		pod, err = pods.UpdateStatus(t.Context(), pod, update)
		harness.Must(t, err)
	}
	return pod
}

func hasCondition(pod *corev1.Pod, kind corev1.PodConditionType) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind && c.Status == corev1.ConditionTrue })
}

func TestAPodIsBoundOnceAndOnlyUnderItsUID(t *testing.T) {
	pods := shared(t).Client(t).CoreV1().Pods("default")
	pod := createPod(t, "unbound", "", nil, corev1.PodStatus{})
	binding := &corev1.Binding{ObjectMeta: metav1.ObjectMeta{Name: pod.Name, UID: "another"}, Target: corev1.ObjectReference{Name: "w1"}}
	if err := pods.Bind(t.Context(), binding, create); !apierrors.IsConflict(err) {
		t.Fatalf("a binding for another UID gets %v", err)
	}
	binding.UID = pod.UID
	harness.Must(t, pods.Bind(t.Context(), binding, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}))
	harness.Must(t, pods.Bind(t.Context(), binding, create))
	binding.Target.Name = "w2"
	if err := pods.Bind(t.Context(), binding, create); !apierrors.IsConflict(err) {
		t.Fatalf("a second binding gets %v", err)
	}
	pod, err := pods.Get(t.Context(), pod.Name, get)
	harness.Must(t, err)
	if pod.Spec.NodeName != "w1" || !hasCondition(pod, corev1.PodScheduled) || pod.Generation != 1 {
		t.Fatalf("the pod is on %q, in generation %d, with %v", pod.Spec.NodeName, pod.Generation, pod.Status.Conditions)
	}
}

func TestRacingEvictionsStayWithinTheBudget(t *testing.T) {
	client, app := shared(t).Client(t), map[string]string{"app": "guarded"}
	const pods, allowed = 6, 2
	for i := range pods {
		ready := []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
		createPod(t, fmt.Sprint("guarded-", i), "w1", app, corev1.PodStatus{Phase: corev1.PodRunning, Conditions: ready})
	}
	createPod(t, "guarded-unready", "w1", app, corev1.PodStatus{Phase: corev1.PodRunning})
	budgets := client.PolicyV1().PodDisruptionBudgets("default")
	budget, err := budgets.Create(t.Context(), &policyv1.PodDisruptionBudget{
		ObjectMeta: metav1.ObjectMeta{Name: "guarded"},
		Spec:       policyv1.PodDisruptionBudgetSpec{MinAvailable: new(intstr.FromInt32(pods - allowed)), Selector: &metav1.LabelSelector{MatchLabels: app}},
	}, create)
	harness.Must(t, err)
	budget.Status = policyv1.PodDisruptionBudgetStatus{ObservedGeneration: 1, DisruptionsAllowed: allowed, CurrentHealthy: pods, DesiredHealthy: pods - allowed}
	_, err = budgets.UpdateStatus(t.Context(), budget, update)
	harness.Must(t, err)

	evict := func(name string) error {
		return client.PolicyV1().Evictions("default").Evict(t.Context(), &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name}})
	}
	var evicted atomic.Int32
	var racing sync.WaitGroup
	for i := range pods {
		racing.Go(func() {
			if err := evict(fmt.Sprint("guarded-", i)); err == nil {
				evicted.Add(1)
			} else if !apierrors.IsTooManyRequests(err) || !apierrors.HasStatusCause(err, policyv1.DisruptionBudgetCause) {
				t.Errorf("an eviction gets %v", err)
			}
		})
	}
	racing.Wait()
	harness.Must(t, evict("guarded-unready")) // it is no loss to the budget

	list, err := client.CoreV1().Pods("default").List(t.Context(), metav1.ListOptions{LabelSelector: "app=guarded"})
	harness.Must(t, err)
	leaving := slices.DeleteFunc(list.Items, func(p corev1.Pod) bool {
		return p.DeletionTimestamp == nil || !hasCondition(&p, corev1.DisruptionTarget)
	})
	if evicted.Load() != allowed || len(leaving) != allowed+1 {
		t.Fatalf("%d evictions of ready pods passed, and %d pods are leaving; want %d and %d", evicted.Load(), len(leaving), allowed, allowed+1)
	}
}

func TestANamespaceStaysUntilItIsFinalized(t *testing.T) {
	namespaces := shared(t).Client(t).CoreV1().Namespaces()
	ns, err := namespaces.Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "brief-"}}, create)
	harness.Must(t, err)
	harness.Must(t, namespaces.Delete(t.Context(), ns.Name, metav1.DeleteOptions{}))
	ns, err = namespaces.Get(t.Context(), ns.Name, get)
	harness.Must(t, err)
	if ns.Status.Phase != corev1.NamespaceTerminating || ns.Labels[corev1.LabelMetadataName] != ns.Name {
		t.Fatalf("the deleted namespace is %s, with the labels %v", ns.Status.Phase, ns.Labels)
	}
	ns.Spec.Finalizers = nil
	_, err = namespaces.Finalize(t.Context(), ns, update)
	harness.Must(t, err)
	if _, err := namespaces.Get(t.Context(), ns.Name, get); !apierrors.IsNotFound(err) {
		t.Fatalf("reading the finalized namespace gives %v", err)
	}
}

func TestPodsAreSelectedByTheirOlderAndEmptyFields(t *testing.T) {
	createPod(t, "hosted", "host-7", map[string]string{"test": "fields"}, corev1.PodStatus{Phase: corev1.PodRunning, PodIP: "10.244.7.7"})
	for selector, want := range map[string]int{
		"spec.host=host-7": 1, "spec.host=other": 0, "spec.host!=host-7": 0, "status.podIP=10.244.7.7": 1, "status.podIPs=10.244.7.7": 0, "status.podIPs=": 1,
	} {
		list, err := shared(t).Client(t).CoreV1().Pods("").List(t.Context(), metav1.ListOptions{LabelSelector: "test=fields", FieldSelector: selector})
		if err != nil || len(list.Items) != want {
			t.Errorf("%s selects %d pods, want %d: %v", selector, len(list.Items), want, err)
		}
	}
}
