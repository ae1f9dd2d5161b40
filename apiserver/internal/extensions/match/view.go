package match

import (
	"context"
	"fmt"

	admissionv1 "k8s.io/api/admission/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	attributes "k8s.io/apiserver/pkg/admission"
	celplugin "k8s.io/apiserver/pkg/admission/plugin/cel"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/rest"
)

// View is a request in the version that a webhook or a policy asked for.
type View struct {
	// Object and Old are copies that carry their apiVersion and kind.
	Object, Old runtime.Object
	// Review describes the request, without its objects.
	Review *admissionv1.AdmissionRequest

	matcher    *Matcher
	attributes *attributes.VersionedAttributes
	// from and to are nil when the objects need no conversion.
	from, to *rest.Kind
}

var optionKinds = map[admission.Operation]string{
	admission.Create: "CreateOptions", admission.Update: "UpdateOptions", admission.Delete: "DeleteOptions",
}

// View presents the request as one for the resource that Match returned.
func (m *Matcher) View(ctx context.Context, r *admission.Request, resource schema.GroupVersionResource) (*View, error) {
	v, kind := &View{matcher: m}, r.Kind
	if resource != r.Resource {
		from, to := m.Registry.Lookup(r.Resource), m.Registry.Lookup(resource)
		if from == nil || to == nil {
			return nil, fmt.Errorf("%s is no longer served", resource)
		}
		if kind == from.GVK() { // a Scale is the same in every version
			v.from, v.to, kind = from, to, to.GVK()
		}
	}
	var err error
	if v.Object, err = v.present(ctx, r.Object, kind); err != nil {
		return nil, err
	}
	if v.Old, err = v.present(ctx, r.Old, kind); err != nil {
		return nil, err
	}
	options := WithKind(r.Options, metav1.SchemeGroupVersion.WithKind(optionKinds[r.Operation]))
	record := attributes.NewAttributesRecord(v.Object, v.Old, r.Kind, r.Namespace, r.Name, r.Resource, r.Subresource,
		attributes.Operation(r.Operation), options, r.DryRun, r.User)
	v.attributes = &attributes.VersionedAttributes{
		Attributes: record, VersionedKind: kind,
		VersionedObject: attributes.NewLazyObject(v.Object), VersionedOldObject: attributes.NewLazyObject(v.Old),
	}
	v.Review = celplugin.CreateAdmissionRequest(record, metav1.GroupVersionResource(resource), metav1.GroupVersionKind(kind))
	return v, nil
}

func (v *View) present(ctx context.Context, obj runtime.Object, kind schema.GroupVersionKind) (runtime.Object, error) {
	if obj != nil && v.from != nil {
		converted, err := v.from.Convert(ctx, obj.(rest.Object), v.to)
		if err != nil {
			return nil, err
		}
		obj = converted
	}
	return WithKind(obj, kind), nil
}

// Restore turns an object like View.Object into one like the request's own.
func (v *View) Restore(ctx context.Context, obj runtime.Object) (runtime.Object, error) {
	if _, ok := obj.(runtime.Unstructured); !ok {
		obj.GetObjectKind().SetGroupVersionKind(schema.GroupVersionKind{})
	}
	if v.from == nil {
		return obj, nil
	}
	return v.to.Convert(ctx, obj.(rest.Object), v.from)
}

// WithKind returns a copy of obj, which may be nil, with its apiVersion and kind set.
func WithKind(obj runtime.Object, kind schema.GroupVersionKind) runtime.Object {
	if obj == nil {
		return nil
	}
	obj = obj.DeepCopyObject()
	obj.GetObjectKind().SetGroupVersionKind(kind)
	return obj
}
