package webhook

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	admissionv1 "k8s.io/api/admission/v1"
	registration "k8s.io/api/admissionregistration/v1"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/objectmeta"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/managedfields"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/apischema"
	"kermo.dev/apiserver/internal/request"
)

// Mutate asks the mutating webhooks in turn. If any changes the object, there
// is a second round: the built-in mutators run again, so that an injected
// container gets what others got, and so does each webhook that asked for it
// and has not seen the latest change.
func (w *Webhooks) Mutate(ctx context.Context, r *admission.Request, builtin admission.Chain) error {
	p, err := w.begin(ctx, r, w.mutating)
	if p == nil {
		return err
	}
	changes := 0
	seen := map[int]int{} // for each webhook that may be reinvoked, the changes that it knows
	for ; p.round < 2; p.round++ {
		for i, h := range p.hooks {
			if known, again := seen[i]; p.round > 0 && (!again || known == changes) {
				continue
			}
			called, changed, err := p.mutate(ctx, i)
			if err != nil {
				return err
			}
			if changed {
				changes++
			}
			if called && *h.ReinvocationPolicy == registration.IfNeededReinvocationPolicy {
				seen[i] = changes
			}
		}
		if changes == 0 || p.round > 0 {
			break
		}
		before := r.Object.DeepCopyObject()
		if err := builtin.Mutate(ctx, r); err != nil {
			return err
		}
		if !equality.Semantic.DeepEqual(before, r.Object) {
			changes++
		}
	}
	return nil
}

func (p *phase) mutate(ctx context.Context, index int) (called, changed bool, err error) {
	h, r := p.hooks[index], p.request
	view, err := h.view(ctx, p.matcher, r)
	if view == nil {
		return false, false, err
	}
	err = p.call(ctx, index, view, func(answer *admissionv1.AdmissionResponse) error {
		patched, err := applyPatch(view.Object, answer)
		if patched == nil {
			return err
		}
		if patched, err = view.Restore(ctx, patched); err != nil {
			return err
		}
		if r.Default != nil {
			r.Default(patched)
		}
		keepValidOwners(ctx, h, patched, r.Object)
		changed = !equality.Semantic.DeepEqual(patched, r.Object)
		r.Object = patched
		return nil
	})
	request.Annotate(ctx, p.auditKey("mutation", index), fmt.Sprintf(`{"configuration":%q,"webhook":%q,"mutated":%t}`, h.configuration, h.Name, changed))
	return true, changed, err
}

// applyPatch returns a new object, or nil if there is nothing to apply.
func applyPatch(obj runtime.Object, answer *admissionv1.AdmissionResponse) (runtime.Object, error) {
	if len(answer.Patch) == 0 {
		return nil, nil
	}
	if *answer.PatchType != admissionv1.PatchTypeJSONPatch {
		return nil, fmt.Errorf("its patchType is %q, not JSONPatch", *answer.PatchType)
	}
	patch, err := jsonpatch.DecodePatch(answer.Patch)
	switch {
	case err != nil:
		return nil, fmt.Errorf("its patch is not a JSON patch: %w", err)
	case len(patch) == 0:
		return nil, nil
	case obj == nil:
		return nil, errors.New("it sent a patch for a request that has no object")
	}
	document, err := json.Marshal(obj)
	if err != nil {
		return nil, err
	}
	if document, err = patch.Apply(document); err != nil {
		return nil, fmt.Errorf("its patch does not apply: %w", err)
	}
	patched := reflect.New(reflect.TypeOf(obj).Elem()).Interface().(runtime.Object)
	if err := json.Unmarshal(document, patched); err != nil {
		return nil, fmt.Errorf("its patch breaks the object: %w", err)
	}
	if kind := patched.GetObjectKind().GroupVersionKind(); kind != obj.GetObjectKind().GroupVersionKind() {
		return nil, fmt.Errorf("its patch turns the object into %q", kind)
	}
	if custom, ok := patched.(runtime.Unstructured); ok {
		if _, _, err := objectmeta.GetObjectMeta(custom.UnstructuredContent(), false); err != nil {
			return nil, fmt.Errorf("its patch breaks the object's metadata: %w", err)
		}
	}
	apischema.DropNewer(patched)
	return patched, nil
}

// keepValidOwners undoes a patch's damage to the managed fields.
func keepValidOwners(ctx context.Context, h *hook, patched, before runtime.Object) {
	if after, ok := patched.(metav1.Object); ok {
		if err := managedfields.ValidateManagedFields(after.GetManagedFields()); err != nil {
			after.SetManagedFields(before.(metav1.Object).GetManagedFields())
			request.Warn(ctx, fmt.Sprintf("webhook %q left metadata.managedFields invalid, so they were restored: %v", h.Name, err))
		}
	}
}
