package managed

import (
	"encoding/json"
	"fmt"
	"math/rand"
	"reflect"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	autoscalingv1 "k8s.io/api/autoscaling/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kermo.dev/apiserver/internal/apischema"
)

func configOf(gv schema.GroupVersion, sample runtime.Object) Config {
	t := reflect.TypeOf(sample).Elem()
	return Config{GVK: gv.WithKind(t.Name()), New: func() runtime.Object { return reflect.New(t).Interface().(runtime.Object) }}
}

var words = []string{"", "a", "a b", "a!", "ab", "b", "c", "z", "TCP", `q"\`, "<é>\n\b", "10", "9", "{", "}"}

// mutate changes a few random places of v, and reaches deep ones by growing them.
func mutate(r *rand.Rand, shape *apischema.Shape, v reflect.Value) {
	if v.Kind() == reflect.Pointer || shape.Class >= apischema.Struct {
		if r.Intn(14) == 0 {
			v.SetZero()
			return
		}
	}
	if v.Kind() == reflect.Pointer {
		if v.IsNil() {
			v.Set(reflect.New(shape.Go))
		}
		v = v.Elem()
	}
	switch shape.Class {
	case apischema.Struct:
		for range r.Intn(3 + len(shape.Fields)/4) {
			if f := &shape.Fields[r.Intn(len(shape.Fields))]; f.Name != "managedFields" {
				mutate(r, f.Shape, f.In(v))
			}
		}
	case apischema.List:
		switch n := v.Len(); {
		case r.Intn(12) == 0:
			v.Set(reflect.MakeSlice(v.Type(), 0, 0))
		case n == 0 || r.Intn(3) == 0:
			v.Set(reflect.Append(v, reflect.Zero(shape.Elem.Go)))
			mutate(r, shape.Elem, v.Index(n))
			for _, key := range []string{"name", "type", "containerPort", "port", "ip", "uid", "mountPath"} {
				if f := shape.Elem.Field(key); f != nil {
					mutate(r, f.Shape, f.In(v.Index(n)))
				}
			}
		case r.Intn(4) == 0:
			reflect.Swapper(v.Interface())(0, n-1)
			v.SetLen(n - r.Intn(2))
		default:
			mutate(r, shape.Elem, v.Index(r.Intn(n)))
		}
	case apischema.Map:
		if v.IsNil() {
			v.Set(reflect.MakeMap(v.Type()))
		}
		var value reflect.Value
		if r.Intn(4) > 0 {
			value = reflect.New(shape.Elem.Go).Elem()
			mutate(r, shape.Elem, value)
		}
		v.SetMapIndex(reflect.ValueOf(words[r.Intn(len(words))]).Convert(v.Type().Key()), value)
	default:
		mutateLeaf(r, v)
	}
}

func mutateLeaf(r *rand.Rand, v reflect.Value) {
	switch p := v.Addr().Interface().(type) {
	case *resource.Quantity:
		*p = resource.MustParse([]string{"1", "1000m", "1Ki", "1024"}[r.Intn(4)])
	case *metav1.Time:
		*p = metav1.Unix(r.Int63n(2)+1000, r.Int63n(2))
	case *intstr.IntOrString:
		*p = intstr.Parse(words[r.Intn(len(words))])
	case *[]byte:
		*p = []byte(words[r.Intn(len(words))])
	case *runtime.RawExtension:
		p.Raw = []byte([]string{`{"a":1,"b":2}`, `{"b":2,"a":1}`, `{"a":2}`}[r.Intn(3)])
	default:
		if v.CanInt() {
			v.SetInt([]int64{0, 9, 80, 443, 8080}[r.Intn(5)])
		} else if v.Kind() == reflect.Bool {
			v.SetBool(r.Intn(2) == 0)
		} else if v.Kind() == reflect.String {
			v.SetString(words[r.Intn(len(words))])
		}
	}
}

// owners renders entries without their times, in the order of their names.
func owners(obj runtime.Object) map[string]string {
	found := map[string]string{}
	for _, e := range obj.(metav1.Object).GetManagedFields() {
		fresh := e.Time != nil && e.Time.Unix() > 1e6
		found[fmt.Sprint(e.Manager, "/", e.Subresource, "/", e.Operation)] = fmt.Sprint(fresh, e.FieldsV1.GetRawString())
	}
	return found
}

func TestFastPathAgreesWithStockFieldManager(t *testing.T) {
	core, apps := corev1.SchemeGroupVersion, appsv1.SchemeGroupVersion
	for _, base := range []Config{
		configOf(core, &corev1.Pod{}), configOf(core, &corev1.Service{}), configOf(core, &corev1.Node{}),
		configOf(core, &corev1.Secret{}), configOf(core, &corev1.Event{}), configOf(core, &corev1.ServiceAccount{}),
		configOf(apps, &appsv1.StatefulSet{}), configOf(apps, &appsv1.ControllerRevision{}),
	} {
		t.Run(base.GVK.Kind, func(t *testing.T) {
			main, status, resize := base, base, base
			main.Ignored = [][]string{{"status"}}
			status.Subresource, status.Ignored = "status", [][]string{{"spec"}, {"metadata", "labels"}}
			resize.Subresource, resize.Only = "resize", [][]string{{"spec", "containers", anyItem, "resources"}, {"metadata"}}
			trackers := []*Tracker{New(main), New(main), New(status), New(resize)}
			fast, writes := 0, 0
			for seed := range int64(40) {
				r := rand.New(rand.NewSource(seed))
				live := base.New()
				for step := range 15 {
					tracker, manager := trackers[r.Intn(len(trackers))], words[r.Intn(3)]
					updated := live.DeepCopyObject()
					for range 3 {
						mutate(r, apischema.ShapeOf(reflect.TypeOf(live)), reflect.ValueOf(updated).Elem())
					}
					withoutKind(updated)
					writes++
					before := live.DeepCopyObject()
					want := tracker.updateStock(live.DeepCopyObject(), updated.DeepCopyObject(), manager)
					if !tracker.updateTyped(live, updated, manager) {
						continue
					}
					fast++
					if !reflect.DeepEqual(owners(updated), owners(want)) {
						from, _ := json.Marshal(live)
						to, _ := json.Marshal(updated)
						t.Fatalf("seed %d step %d:\n got %v\nwant %v\nfrom %s\n  to %s", seed, step, owners(updated), owners(want), from, to)
					}
					if !reflect.DeepEqual(live, before) {
						t.Fatalf("seed %d step %d: the live object changed", seed, step)
					}
					live = updated.DeepCopyObject()
					for _, e := range live.(metav1.Object).GetManagedFields() {
						*e.Time = metav1.Unix(int64(step), 0)
					}
				}
			}
			if fast < writes/2 {
				t.Errorf("only %d of %d writes took the fast path", fast, writes)
			}
		})
	}
}

func parse(t *testing.T, text string) *unstructured.Unstructured {
	t.Helper()
	u := &unstructured.Unstructured{}
	if err := u.UnmarshalJSON([]byte(text)); err != nil {
		t.Fatal(err)
	}
	return u
}

func deployment(t *testing.T, spec string) *unstructured.Unstructured {
	return parse(t, `{"apiVersion":"apps/v1","kind":"Deployment","metadata":{"name":"web"},"spec":`+spec+`}`)
}

func TestApplyMergesConflictsAndPrunes(t *testing.T) {
	tracker := New(configOf(appsv1.SchemeGroupVersion, &appsv1.Deployment{}))
	apply := func(live runtime.Object, spec, manager string, force bool) *appsv1.Deployment {
		t.Helper()
		obj, err := tracker.Apply(live, deployment(t, spec), manager, force)
		if err != nil {
			t.Fatal(err)
		}
		return obj.(*appsv1.Deployment)
	}
	live := apply(nil, `{"replicas":2,"paused":true,"template":{"spec":{"containers":[{"name":"a","ports":[{"containerPort":80}]}]}}}`, "one", false)
	if got := owners(live)["one//Apply"]; !strings.Contains(got, `k:{\"containerPort\":80,\"protocol\":\"TCP\"}`) {
		t.Errorf("the port's key lacks its default protocol: %s", got)
	}
	if _, err := tracker.Apply(live, deployment(t, `{"replicas":3}`), "two", false); !apierrors.IsConflict(err) {
		t.Errorf("taking another's field: got %v, want a conflict", err)
	}
	live = apply(live, `{"replicas":3,"template":{"spec":{"containers":[{"name":"b"}]}}}`, "two", true)
	live = apply(live, `{}`, "one", false)
	if s := live.Spec; *s.Replicas != 3 || s.Paused || len(s.Template.Spec.Containers) != 1 || live.Kind != "" {
		t.Errorf("after the first manager let go: %+v", live)
	}
	for _, bad := range []string{`{"replicas":5000000000}`, `{"unknown":1}`, `{"template":{"spec":{"schedulingGroup":{}}}}`} {
		if _, err := tracker.Apply(live, deployment(t, bad), "two", true); err == nil {
			t.Errorf("applying %s succeeded", bad)
		}
	}
}

func TestScalingTakesTheReplicaCount(t *testing.T) {
	parent, err := New(configOf(appsv1.SchemeGroupVersion, &appsv1.Deployment{})).Apply(nil, deployment(t, `{"replicas":2,"paused":true}`), "one", false)
	if err != nil {
		t.Fatal(err)
	}
	d := parent.(*appsv1.Deployment)
	replicas := Replicas{Version: appsv1.SchemeGroupVersion, Paths: map[string][]string{"apps/v1": {"spec", "replicas"}}}
	scale := &autoscalingv1.Scale{Spec: autoscalingv1.ScaleSpec{Replicas: 2}}
	if scale.ManagedFields, err = replicas.ToScale(d.ManagedFields); err != nil {
		t.Fatal(err)
	}
	config := configOf(autoscalingv1.SchemeGroupVersion, scale)
	config.Subresource = "scale"
	scaled := New(config).Update(scale, &autoscalingv1.Scale{Spec: autoscalingv1.ScaleSpec{Replicas: 5}}, "hpa")
	if d.ManagedFields, err = replicas.ToParent(d.ManagedFields, scaled.(*autoscalingv1.Scale).ManagedFields); err != nil {
		t.Fatal(err)
	}
	got := owners(d)
	if !strings.HasSuffix(got["hpa/scale/Update"], `{"f:spec":{"f:replicas":{}}}`) || !strings.HasSuffix(got["one//Apply"], `{"f:spec":{"f:paused":{}}}`) {
		t.Errorf("owners after scaling: %v", got)
	}
}

func BenchmarkUpdate(b *testing.B) {
	limits := corev1.ResourceList{"cpu": resource.MustParse("100m"), "memory": resource.MustParse("1Gi")}
	probe := &corev1.Probe{ProbeHandler: corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Path: "/", Port: intstr.FromInt32(80)}}, PeriodSeconds: 10}
	container := corev1.Container{Name: "web", Image: "web", LivenessProbe: probe, ReadinessProbe: probe, Resources: corev1.ResourceRequirements{Limits: limits, Requests: limits}}
	for i := range 8 {
		container.Env = append(container.Env, corev1.EnvVar{Name: fmt.Sprint("V", i), Value: "x"})
	}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"a": "b", "c": "d", "e": "f"}}, Spec: corev1.PodSpec{Containers: []corev1.Container{container}}}
	tracker := New(configOf(corev1.SchemeGroupVersion, pod))
	b.Run("create", func(b *testing.B) {
		for b.Loop() {
			pod.ManagedFields = nil
			tracker.Update(nil, pod, "creator")
		}
	})
	running := pod.DeepCopy()
	running.Status = corev1.PodStatus{Phase: corev1.PodRunning, Conditions: []corev1.PodCondition{{Type: "Ready"}, {Type: "Initialized"}}}
	b.Run("status", func(b *testing.B) {
		for b.Loop() {
			running.ManagedFields = nil
			tracker.Update(pod, running, "kubelet")
		}
	})
}
