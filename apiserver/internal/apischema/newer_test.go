package apischema

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	autoscalingv2 "k8s.io/api/autoscaling/v2"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// The library's fixtures fill in every field, at its own level and at older ones.
func TestDropNewerLeavesExactlyTheServedFields(t *testing.T) {
	dir, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "k8s.io/api").Output()
	if err != nil {
		t.Fatal(err)
	}
	read := func(level, name string, obj runtime.Object) runtime.Object {
		data, err := os.ReadFile(filepath.Join(strings.TrimSpace(string(dir)), "testdata", level, name+".json"))
		if err != nil {
			t.Fatal(err)
		}
		obj = obj.DeepCopyObject()
		if err := json.Unmarshal(data, obj); err != nil {
			t.Fatal(err)
		}
		return obj
	}
	for name, empty := range map[string]runtime.Object{
		"core.v1.Pod": &corev1.Pod{}, "core.v1.Node": &corev1.Node{}, "apps.v1.StatefulSet": &appsv1.StatefulSet{},
		"batch.v1.CronJob": &batchv1.CronJob{}, "storage.k8s.io.v1.CSIDriver": &storagev1.CSIDriver{},
		"resource.k8s.io.v1.ResourceSlice":       &resourcev1.ResourceSlice{},
		"autoscaling.v2.HorizontalPodAutoscaler": &autoscalingv2.HorizontalPodAutoscaler{},
	} {
		got, want := read("HEAD", name, empty), read("v1.34.0", name, empty)
		if len(DropNewer(got)) == 0 {
			t.Errorf("%s: no field was dropped", name)
		}
		if dropped := DropNewer(want); dropped != nil {
			t.Errorf("%s: served fields were dropped: %v", name, dropped)
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%s:\n%s", name, diff)
		}
	}
}

func TestDropNewerNamesEachField(t *testing.T) {
	pod := &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{
		{}, {VolumeMounts: []corev1.VolumeMount{{BindMountOptions: []string{"noexec"}}}},
	}}}
	if got, want := DropNewer(pod), []string{"spec.containers[1].volumeMounts[0].bindMountOptions"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if n := testing.AllocsPerRun(10, func() { DropNewer(pod) }); n != 0 {
		t.Errorf("a clean object cost %v allocations", n)
	}
}
