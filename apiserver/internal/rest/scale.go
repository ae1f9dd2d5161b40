package rest

import (
	"reflect"
	"sync"
	"time"

	autoscalingv1 "k8s.io/api/autoscaling/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"kermo.dev/apiserver/internal/managed"
)

func scaleEndpoint() *Endpoint {
	f := newForm(autoscalingv1.SchemeGroupVersion.WithKind("Scale"), reflect.TypeFor[autoscalingv1.Scale]())
	f.columns = eraseColumns([]Column[*autoscalingv1.Scale]{
		{Name: "Name", Value: func(s *autoscalingv1.Scale, _ time.Time) any { return s.Name }},
		{Name: "Desired", Type: "integer", Value: func(s *autoscalingv1.Scale, _ time.Time) any { return s.Spec.Replicas }},
		{Name: "Available", Type: "integer", Value: func(s *autoscalingv1.Scale, _ time.Time) any { return s.Status.Replicas }},
		{Name: "Age", Value: func(s *autoscalingv1.Scale, now time.Time) any {
			return duration.HumanDuration(now.Sub(s.CreationTimestamp.Time))
		}},
	})
	e := f.endpoint("scale", []string{"get", "patch", "update"}, (*exchange).serveStored)
	e.tracker = sync.OnceValue(func() *managed.Tracker {
		return managed.New(managed.Config{GVK: f.kind, Subresource: "scale", New: e.New})
	})
	return e
}

func (k *Kind) scaleOf(obj Object) (*autoscalingv1.Scale, error) {
	desired, current, selector, err := k.Scale.Get(obj)
	return &autoscalingv1.Scale{
		ObjectMeta: metav1.ObjectMeta{
			Name: obj.GetName(), Namespace: obj.GetNamespace(), UID: obj.GetUID(),
			ResourceVersion: obj.GetResourceVersion(), CreationTimestamp: obj.GetCreationTimestamp(),
		},
		Spec:   autoscalingv1.ScaleSpec{Replicas: desired},
		Status: autoscalingv1.ScaleStatus{Replicas: current, Selector: selector},
	}, err
}

// replicas says where each version of the kind keeps its count.
func (k *Kind) replicas() managed.Replicas {
	r := managed.Replicas{Version: k.GroupVersion, Paths: map[string][]string{}}
	for _, version := range k.versions() {
		var path []string
		if version.Scale != nil {
			if path = version.Scale.Path; path == nil {
				path = []string{"spec", "replicas"}
			}
		}
		r.Paths[version.GroupVersion.String()] = path
	}
	return r
}

// rescale applies an edit to old's Scale. Admission sees the Scale, and not its parent.
func (w *write) rescale(old Object, e edit) (step, error) {
	k, replicas := w.kind, w.kind.replicas()
	live, err := k.scaleOf(old)
	if err != nil {
		return step{}, err
	}
	if live.ManagedFields, err = replicas.ToScale(old.GetManagedFields()); err != nil {
		return step{}, err
	}
	proposed, err := w.propose(live, e)
	if err != nil {
		return step{}, err
	}
	scale := proposed.(*autoscalingv1.Scale)
	faults := apivalidation.ValidateObjectMeta(&scale.ObjectMeta, k.Namespaced, keySafe(nil), metadataPath)
	faults = append(faults, apivalidation.ValidateNonnegativeField(int64(scale.Spec.Replicas), field.NewPath("spec", "replicas"))...)
	if len(faults) > 0 {
		return step{}, invalid(w.endpoint.Kind.GroupKind(), w.Name, faults)
	}

	obj := old.DeepCopyObject().(Object)
	if err := k.Scale.Set(obj, scale.Spec.Replicas); err != nil {
		return step{}, err
	}
	owners, err := replicas.ToParent(old.GetManagedFields(), scale.ManagedFields)
	if err != nil {
		return step{}, err
	}
	obj.SetManagedFields(owners)
	if err := w.settle(obj, old); err != nil {
		return step{}, err
	}
	return step{obj: obj, old: old}, w.admit(scale, live)
}
