package plugins

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/authz"
)

// ownerReferences keeps users from having the garbage collector delete, or hold back, what they could not.
func ownerReferences(env *environment) (admission.Plugin, error) {
	return admission.Plugin{Validate: func(ctx context.Context, r *admission.Request) error {
		obj, ok := r.Object.(metav1.Object)
		if !ok || authz.Privileged(r.User) {
			return nil
		}
		var before []metav1.OwnerReference
		if old, ok := r.Old.(metav1.Object); ok {
			before = old.GetOwnerReferences()
		}
		if equality.Semantic.DeepEqual(obj.GetOwnerReferences(), before) {
			return nil
		}
		deletion := &authz.Attributes{
			User: r.User, Verb: "delete", ResourceRequest: true, APIGroup: r.Resource.Group, APIVersion: r.Resource.Version,
			Resource: r.Resource.Resource, Subresource: r.Subresource, Namespace: r.Namespace, Name: r.Name,
		}
		if r.Operation != admission.Create && !env.authorizer.Allows(ctx, deletion) {
			return forbidden(r, "changing an object's owners needs the right to delete it")
		}
		for _, owner := range obj.GetOwnerReferences() {
			blocked := slices.ContainsFunc(before, func(o metav1.OwnerReference) bool { return o.UID == owner.UID && blocks(o) })
			if blocks(owner) && !blocked && !env.mayHoldBack(ctx, r, owner) {
				return forbidden(r, "blockOwnerDeletion needs the right to update the finalizers of the %s %q", owner.Kind, owner.Name)
			}
		}
		return nil
	}}, nil
}

func blocks(owner metav1.OwnerReference) bool {
	return owner.BlockOwnerDeletion != nil && *owner.BlockOwnerDeletion
}

func (env *environment) mayHoldBack(ctx context.Context, r *admission.Request, owner metav1.OwnerReference) bool {
	for _, kind := range env.registry.Kinds() {
		if kind.GVK() != schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind) {
			continue
		}
		question := &authz.Attributes{
			User: r.User, Verb: "update", ResourceRequest: true, APIGroup: kind.GroupVersion.Group, APIVersion: kind.GroupVersion.Version,
			Resource: kind.Plural, Subresource: "finalizers", Name: owner.Name,
		}
		if kind.Namespaced {
			question.Namespace = r.Namespace
		}
		return env.authorizer.Allows(ctx, question)
	}
	return false
}
