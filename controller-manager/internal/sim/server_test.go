package sim

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/workload"
)

// widgets stands for any custom resource.
var widgets = &api.Resource{GroupVersionKind: schema.GroupVersionKind{Group: "example.com", Version: "v1", Kind: "Widget"}, Plural: "widgets", Namespaced: true}

var resources = append(slices.Clone(api.Builtin), widgets)

// everything is the pseudo-subresource through which a test writes an object's spec and status at once.
const everything = "*"

// server models what controllers rely on in an apiserver: versions, preconditions, subresources,
// generations, finalizers and graceful deletion.
type server struct {
	now      time.Time
	revision int
	objects  map[api.Ref]api.Object
	history  map[*api.Resource][]change
}

type change struct {
	obj     api.Object
	deleted bool
}

func clone[T api.Object](obj T) T { return obj.DeepCopyObject().(T) }

func compareRefs(a, b api.Ref) int {
	return cmp.Or(cmp.Compare(a.Resource.Kind, b.Resource.Kind), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

// find returns the objects of a collection, or the one that is named.
func (s *server) find(want api.Ref) (found []api.Object) {
	refs := workload.Where(slices.Collect(maps.Keys(s.objects)), func(ref api.Ref) bool {
		return ref.Resource == want.Resource && cmp.Or(want.Namespace, ref.Namespace) == ref.Namespace && cmp.Or(want.Name, ref.Name) == ref.Name
	})
	slices.SortFunc(refs, compareRefs)
	for _, ref := range refs {
		found = append(found, s.objects[ref])
	}
	return found
}

func all[T api.Object](s *server) (found []T) {
	for _, obj := range s.find(api.Named[T]("", "")) {
		found = append(found, obj.(T))
	}
	return found
}

func (s *server) commit(ref api.Ref, obj api.Object) {
	ns, _ := obj.(*corev1.Namespace)
	gone := obj.GetDeletionTimestamp() != nil && *obj.GetDeletionGracePeriodSeconds() == 0 && len(obj.GetFinalizers()) == 0 && (ns == nil || len(ns.Spec.Finalizers) == 0)
	s.revision++
	obj.SetResourceVersion(strconv.Itoa(s.revision))
	s.history[ref.Resource] = append(s.history[ref.Resource], change{obj, gone})
	if s.objects[ref] = obj; gone {
		delete(s.objects, ref)
	}
}

// write returns the object as the write left it.
func (s *server) write(w api.Write) (api.Object, error) {
	old := s.objects[w.Ref]
	switch {
	case w.Verb == api.Create && old != nil:
		return nil, apierrors.NewAlreadyExists(w.Resource.GroupResource(), w.Name)
	case w.Verb == api.Create:
		obj := clone(w.Object)
		obj.SetUID(types.UID(fmt.Sprint("uid-", s.revision+1)))
		obj.SetCreationTimestamp(metav1.NewTime(s.now.Truncate(time.Second)))
		obj.SetGeneration(1)
		setDefaults(obj)
		s.commit(w.Ref, obj)
		return obj, nil
	case w.Name == "":
		for _, obj := range s.find(w.Ref) {
			s.delete(w.Resource.Ref(obj), obj, w.Options)
		}
		return nil, nil
	case old == nil:
		return nil, apierrors.NewNotFound(w.Resource.GroupResource(), w.Name)
	case w.Verb == api.Delete:
		if p := w.Options.Preconditions; p != nil && (*p.UID != old.GetUID() || p.ResourceVersion != nil && *p.ResourceVersion != old.GetResourceVersion()) {
			return nil, conflict(w.Ref)
		}
		return s.delete(w.Ref, old, w.Options), nil
	case w.Object != nil:
		return s.update(w, old, clone(w.Object))
	}
	patch := w.JSON
	if w.Subresource == "scale" {
		var scale struct{ Spec json.RawMessage }
		must(json.Unmarshal(patch, &scale))
		patch = fmt.Appendf(nil, `{"spec":%s}`, scale.Spec)
	}
	next := w.Resource.New()
	must(json.Unmarshal(get(jsonpatch.MergePatch(get(json.Marshal(old)), patch)), next))
	return s.update(w, old, next)
}

func conflict(ref api.Ref) error {
	return apierrors.NewConflict(ref.Resource.GroupResource(), ref.Name, errors.New("it has changed"))
}

func field(obj api.Object, name string) reflect.Value {
	return reflect.ValueOf(obj).Elem().FieldByName(name)
}

func (s *server) update(w api.Write, old, next api.Object) (api.Object, error) {
	if next.GetResourceVersion() != old.GetResourceVersion() || next.GetUID() != old.GetUID() {
		return nil, conflict(w.Ref)
	}
	switch status := field(next, "Status"); {
	case w.Subresource == "status" || w.Subresource == "approval":
		annotations := next.GetAnnotations()
		next = clone(old)
		field(next, "Status").Set(status)
		if _, ok := next.(*appsv1.Deployment); ok {
			next.SetAnnotations(annotations)
		}
	case w.Subresource != everything && status.IsValid():
		status.Set(field(clone(old), "Status"))
	}
	if equality.Semantic.DeepEqual(old, next) {
		return old, nil
	}
	if spec := field(next, "Spec"); spec.IsValid() && !equality.Semantic.DeepEqual(spec.Interface(), field(old, "Spec").Interface()) {
		next.SetGeneration(old.GetGeneration() + 1)
	}
	s.commit(w.Ref, next)
	return next, nil
}

func (s *server) delete(ref api.Ref, old api.Object, options metav1.DeleteOptions) api.Object {
	next, grace := clone(old), int64(0)
	if pod, ok := old.(*corev1.Pod); ok && pod.Spec.NodeName != "" && !workload.Finished(pod) && options.GracePeriodSeconds == nil {
		grace = 30
	}
	if old.GetDeletionTimestamp() != nil && *old.GetDeletionGracePeriodSeconds() <= grace {
		return old
	}
	if policy := options.PropagationPolicy; policy != nil && *policy == metav1.DeletePropagationOrphan {
		next.SetFinalizers(append(next.GetFinalizers(), metav1.FinalizerOrphanDependents))
	} else if policy != nil && *policy == metav1.DeletePropagationForeground {
		next.SetFinalizers(append(next.GetFinalizers(), metav1.FinalizerDeleteDependents))
	}
	next.SetDeletionTimestamp(&metav1.Time{Time: s.now.Truncate(time.Second).Add(workload.Seconds(grace))})
	next.SetDeletionGracePeriodSeconds(&grace)
	s.commit(ref, next)
	return next
}

// must and get are for what cannot fail unless the test itself is wrong.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

func get[T any](value T, err error) T {
	must(err)
	return value
}
