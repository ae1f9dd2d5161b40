package api

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"

	"kermo.dev/test/internal/harness"
)

// A view is a selection of pods, with the events that a watch of it must give.
type view struct {
	namespace, labels, fields string
	watch                     watch.Interface
	want                      []string
}

func (v *view) options() metav1.ListOptions {
	return metav1.ListOptions{LabelSelector: v.labels, FieldSelector: v.fields}
}

func (v *view) selects(pod *corev1.Pod) bool {
	if pod == nil || v.namespace != "" && pod.Namespace != v.namespace {
		return false
	}
	byLabel, _ := labels.Parse(v.labels)
	return byLabel.Matches(labels.Set(pod.Labels)) &&
		fields.ParseSelectorOrDie(v.fields).Matches(fields.Set{"metadata.name": pod.Name, "spec.nodeName": pod.Spec.NodeName})
}

func describe(pod *corev1.Pod) string {
	return fmt.Sprint(pod.Namespace, "/", pod.Name, "@", pod.ResourceVersion, " ", pod.Labels["app"], " ", pod.Spec.NodeName)
}

// expect notes what a change from old to pod at a revision looks like in the view.
func (v *view) expect(old, pod *corev1.Pod, revision string) {
	switch was, is := v.selects(old), v.selects(pod); {
	case was && is:
		v.want = append(v.want, "MODIFIED "+describe(pod))
	case is:
		v.want = append(v.want, "ADDED "+describe(pod))
	case was:
		gone := old.DeepCopy()
		gone.ResourceVersion = revision
		v.want = append(v.want, "DELETED "+describe(gone))
	}
}

// change creates, relabels, binds or deletes a pod, and returns what is left of it and the write's revision.
func change(t *testing.T, client kubernetes.Interface, random *rand.Rand, namespace, name string, old *corev1.Pod, step int) (*corev1.Pod, string) {
	ctx, pods := t.Context(), client.CoreV1().Pods(namespace)
	app, node := fmt.Sprint("app", random.IntN(3)), fmt.Sprint("node", random.IntN(2))
	pod, err := new(corev1.Pod), error(nil)
	switch choice := random.IntN(4); {
	case old == nil:
		pod, err = pods.Create(ctx, &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"model": "", "app": app}},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "c", Image: "i"}}},
		}, metav1.CreateOptions{})
	case choice == 0:
		harness.Must(t, client.CoreV1().RESTClient().Delete().Namespace(namespace).Resource("pods").Name(name).Param("gracePeriodSeconds", "0").Do(ctx).Into(pod))
		return nil, pod.ResourceVersion
	case choice == 1 && old.Spec.NodeName == "":
		harness.Must(t, pods.Bind(ctx, &corev1.Binding{ObjectMeta: metav1.ObjectMeta{Name: name}, Target: corev1.ObjectReference{Name: node}}, metav1.CreateOptions{}))
		pod, err = pods.Get(ctx, name, metav1.GetOptions{})
	default:
		patch := fmt.Appendf(nil, `{"metadata":{"labels":{"app":%q},"annotations":{"step":"%d"}}}`, app, step)
		pod, err = pods.Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	}
	harness.Must(t, err)
	return pod, pod.ResourceVersion
}

// The cache finds objects and wakes watchers through indexes. A map and plain matching must agree with it.
func TestListsAndWatchesAgreeWithAPlainModel(t *testing.T) {
	client, ctx, random := shared(t).Client(t), t.Context(), rand.New(rand.NewPCG(1, 2))
	namespaces := []string{newNamespace(t, client, "model"), newNamespace(t, client, "model-too")}
	var views []*view
	for _, namespace := range []string{"", "model"} {
		for _, byLabel := range []string{"model", "app=app0", "model,app notin (app1)"} {
			for _, byField := range []string{"", "spec.nodeName=node0", "spec.nodeName=", "metadata.name=p1", "spec.nodeName!=node1"} {
				v := &view{namespace: namespace, labels: byLabel, fields: byField}
				var err error
				v.watch, err = client.CoreV1().Pods(namespace).Watch(ctx, v.options())
				harness.Must(t, err)
				defer v.watch.Stop()
				views = append(views, v)
			}
		}
	}

	model := map[string]*corev1.Pod{}
	for step := range 300 {
		namespace, name := namespaces[random.IntN(2)], fmt.Sprint("p", random.IntN(5))
		old := model[namespace+"/"+name]
		pod, revision := change(t, client, random, namespace, name, old, step)
		model[namespace+"/"+name] = pod
		for _, v := range views {
			v.expect(old, pod, revision)
		}

		v := views[random.IntN(len(views))]
		var want, got []string
		for _, key := range slices.Sorted(maps.Keys(model)) {
			if v.selects(model[key]) {
				want = append(want, describe(model[key]))
			}
		}
		options := v.options()
		options.Limit = int64(random.IntN(4))
		for more := true; more; more = options.Continue != "" {
			list, err := client.CoreV1().Pods(v.namespace).List(ctx, options)
			harness.Must(t, err)
			for _, item := range list.Items {
				got = append(got, describe(&item))
			}
			options.Continue = list.Continue
		}
		if !slices.Equal(got, want) {
			t.Fatalf("step %d, namespace %q, %+v:\n got %q\nwant %q", step, v.namespace, options, got, want)
		}
	}

	for _, v := range views {
		for i, want := range v.want {
			event := nextEvent(t, v.watch)
			if got := string(event.Type) + " " + describe(event.Object.(*corev1.Pod)); got != want {
				t.Fatalf("namespace %q, %+v: event %d is %q, want %q", v.namespace, v.options(), i, got, want)
			}
		}
	}
}
