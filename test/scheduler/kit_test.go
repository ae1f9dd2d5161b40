package scheduler

import (
	"fmt"
	"slices"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/staging/kube"
	"kermo.dev/test/internal/harness"
)

func (w *world) connect() *kube.Conn {
	conn, err := kube.Connect(w.AdminKubeconfig, "")
	harness.Must(w.t, err)
	return conn
}

func TestTheKitsClientWritesAndReportsRefusals(t *testing.T) {
	w, ctx := newWorld(t), t.Context()
	maps := kube.For[corev1.ConfigMap](w.connect()).In(w.namespace)
	made, err := maps.Create(ctx, &corev1.ConfigMap{ObjectMeta: named("a")})
	harness.Must(t, err)
	patched, err := maps.Patch(ctx, "a", types.MergePatchType, []byte(`{"data":{"k":"v"}}`))
	if err != nil || patched.Data["k"] != "v" {
		t.Fatalf("the patch gave %v, %v", patched, err)
	}
	if _, err := maps.Update(ctx, made); !apierrors.IsConflict(err) {
		t.Errorf("a stale update gave %v", err)
	}
	if err := maps.Delete(ctx, "a", *metav1.NewPreconditionDeleteOptions("another")); !apierrors.IsConflict(err) {
		t.Errorf("a delete for another UID gave %v", err)
	}
	if err := maps.Delete(ctx, "", metav1.DeleteOptions{}); err == nil {
		t.Error("an empty name deleted the collection")
	}
	harness.Must(t, maps.Delete(ctx, "a", metav1.DeleteOptions{}))
	if _, err := maps.Get(ctx, "a"); !apierrors.IsNotFound(err) {
		t.Errorf("a get after the delete gave %v", err)
	}
}

func TestTheKitsInformerFollowsInEveryEncoding(t *testing.T) {
	t.Run("protobuf", followsConfigMaps[corev1.ConfigMap])
	t.Run("metadata", followsConfigMaps[metav1.PartialObjectMetadata])
	t.Run("JSON", followsConfigMaps[unstructured.Unstructured])
}

func followsConfigMaps[T any](t *testing.T) {
	w := newWorld(t)
	maps := w.client.CoreV1().ConfigMaps(w.namespace)
	before := create(t, maps, &corev1.ConfigMap{ObjectMeta: named("before")})
	informer := kube.NewInformer(kube.At[T](w.connect(), corev1.SchemeGroupVersion.WithResource("configmaps")).In(w.namespace), kube.InformerOptions[T]{})
	changes := make(chan string, 10)
	name := func(obj *T) string {
		if obj == nil {
			return ""
		}
		return any(obj).(metav1.Object).GetName()
	}
	informer.OnChange(func(old, cur *T) { changes <- name(old) + ">" + name(cur) })
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { informer.Run(t.Context()) })
	var seen []string
	want := func(all ...string) {
		harness.Eventually(t, "the changes are seen", func() error {
			for len(changes) > 0 {
				seen = append(seen, <-changes)
			}
			if !slices.Equal(seen, all) {
				return fmt.Errorf("seen so far: %v", seen)
			}
			return nil
		})
	}
	want(">before")
	create(t, maps, &corev1.ConfigMap{ObjectMeta: named("after")})
	before.Data = map[string]string{"k": "v"}
	_, err := maps.Update(t.Context(), before, metav1.UpdateOptions{})
	harness.Must(t, err)
	harness.Must(t, maps.Delete(t.Context(), "after", atOnce))
	want(">before", ">after", "before>before", "after>")
}

func TestTheKitsRecorderCountsRepeatsInOneEvent(t *testing.T) {
	w := newWorld(t)
	recorder := kube.NewRecorder(w.connect(), "tester", "")
	pod := kube.Ref(w.pod("web", "1"))
	for range 3 {
		recorder.Eventf(pod, corev1.EventTypeWarning, "Again", "the same")
	}
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { recorder.Run(t.Context()) })
	w.wantEvent("web", "Again", "the same")
	wantText(t, w.kubectl("get", "events", "-o", "jsonpath=({.items[*].count} {.items[*].involvedObject.kind})"), "(3 Pod)")
}
