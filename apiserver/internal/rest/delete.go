package rest

import (
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/watchcache"
)

// delete removes an object, or marks it as deleted if a grace period or a finalizer holds it.
func (w *write) delete(options *metav1.DeleteOptions) (result, error) {
	k := w.kind
	return w.transact(func(current *watchcache.Entry) (step, error) {
		if current == nil {
			return step{}, apierrors.NewNotFound(k.resource(), w.Name)
		}
		old, err := k.object(w.Context, current)
		if err != nil {
			return step{}, err
		}
		if err := w.checkPreconditions(old, options.Preconditions); err != nil {
			return step{}, err
		}
		if err := w.admitDeletion(old, options); err != nil {
			return step{}, err
		}
		obj := old.DeepCopyObject().(Object)
		if !k.markDeleted(obj, options, time.Now()) {
			return step{}, nil
		}
		remove := k.released(obj, obj)
		if remove && k.GracePeriod == nil {
			obj = old.DeepCopyObject().(Object) // the answer shows no mark that was never stored
		}
		return step{obj: obj, old: old, remove: remove}, nil
	})
}

func (w *write) checkPreconditions(obj Object, want *metav1.Preconditions) error {
	var failed error
	switch {
	case want == nil:
		return nil
	case want.UID != nil && *want.UID != obj.GetUID():
		failed = fmt.Errorf("the precondition asks for UID %s, and the object has %s: it was deleted and made again", *want.UID, obj.GetUID())
	case want.ResourceVersion != nil && *want.ResourceVersion != obj.GetResourceVersion():
		failed = fmt.Errorf("the precondition asks for resourceVersion %s, and the object has %s", *want.ResourceVersion, obj.GetResourceVersion())
	default:
		return nil
	}
	return apierrors.NewConflict(schema.GroupResource{Group: w.kind.GroupVersion.Group, Resource: w.kind.Kind}, w.Name, failed)
}

func (w *write) admitDeletion(old Object, options *metav1.DeleteOptions) error {
	if len(w.admission) == 0 {
		return nil
	}
	r := w.admissionRequest(nil, old)
	r.Operation, r.Options = admission.Delete, options.DeepCopy()
	if err := w.admission.Mutate(w.Context, r); err != nil {
		return err
	}
	return w.admission.Validate(w.Context, r)
}

// markDeleted records a request for deletion in obj. It reports false if a grace period is running
// that the request does not shorten.
func (k *Kind) markDeleted(obj Object, options *metav1.DeleteOptions, now time.Time) bool {
	requested := options.GracePeriodSeconds
	if requested != nil && *requested < 0 {
		requested = new(int64(1))
	}
	setDeadline := func(at time.Time, grace int64) {
		obj.SetDeletionTimestamp(new(metav1.NewTime(at).Rfc3339Copy()))
		obj.SetDeletionGracePeriodSeconds(&grace)
	}
	first := obj.GetDeletionTimestamp() == nil
	switch running := graceOf(obj); {
	case first:
		var grace int64
		if k.GracePeriod != nil {
			grace = k.GracePeriod(obj, requested)
		}
		setDeadline(now.Add(seconds(grace)), grace)
		if obj.GetGeneration() > 0 {
			obj.SetGeneration(obj.GetGeneration() + 1)
		}
	case running > 0 && (requested == nil || *requested >= running):
		return false
	case running > 0:
		if at := obj.GetDeletionTimestamp().Add(seconds(*requested) - seconds(running)); at.After(now) {
			setDeadline(at, *requested)
		} else {
			setDeadline(now, min(*requested, 1))
		}
	}
	if !k.NoGarbageCollection {
		obj.SetFinalizers(withPropagation(obj.GetFinalizers(), k.propagation(obj, options)))
	}
	if first && k.OnDelete != nil {
		k.OnDelete(obj)
	}
	return true
}

// seconds converts a count from a client, which may be anything, to at most a century.
func seconds(count int64) time.Duration {
	return time.Duration(min(count, 100*365*24*3600)) * time.Second
}

func graceOf(obj Object) int64 {
	if grace := obj.GetDeletionGracePeriodSeconds(); grace != nil {
		return *grace
	}
	return 0
}

// released reports whether nothing holds obj any more, given the deletion recorded in marked.
func (k *Kind) released(obj, marked Object) bool {
	return marked.GetDeletionTimestamp() != nil && graceOf(marked) <= 0 && len(obj.GetFinalizers()) == 0 && (k.Held == nil || !k.Held(obj))
}

// propagation is the policy that the request names, or else the one that the object carries, or
// else the resource's.
func (k *Kind) propagation(obj Object, options *metav1.DeleteOptions) metav1.DeletionPropagation {
	orphan := options.OrphanDependents //nolint:staticcheck // old clients still send it
	switch {
	case options.PropagationPolicy != nil:
		return *options.PropagationPolicy
	case orphan != nil && !*orphan:
		return metav1.DeletePropagationBackground
	case orphan != nil, slices.Contains(obj.GetFinalizers(), metav1.FinalizerOrphanDependents):
		return metav1.DeletePropagationOrphan
	case slices.Contains(obj.GetFinalizers(), metav1.FinalizerDeleteDependents):
		return metav1.DeletePropagationForeground
	case k.OrphanByDefault:
		return metav1.DeletePropagationOrphan
	}
	return metav1.DeletePropagationBackground
}

// withPropagation leaves, of the garbage collector's two finalizers, the one that asks for policy.
func withPropagation(finalizers []string, policy metav1.DeletionPropagation) []string {
	for asksFor, finalizer := range map[metav1.DeletionPropagation]string{
		metav1.DeletePropagationOrphan:     metav1.FinalizerOrphanDependents,
		metav1.DeletePropagationForeground: metav1.FinalizerDeleteDependents,
	} {
		if asksFor != policy {
			finalizers = slices.DeleteFunc(finalizers, func(f string) bool { return f == finalizer })
		} else if !slices.Contains(finalizers, finalizer) {
			finalizers = append(finalizers, finalizer)
		}
	}
	if len(finalizers) == 0 {
		return nil
	}
	return finalizers
}
