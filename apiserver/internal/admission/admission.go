// Package admission is the hook through which plugins change or refuse a write.
//
// For each attempt at a write, all mutators run in order, then the resource's own preparation and
// validation, then all validators. An attempt that loses a race is made again, so a plugin may see
// one request several times.
package admission

import (
	"context"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/authentication/user"
)

// Operation is spelled as in an AdmissionReview.
type Operation string

// The operations. A patch is an Update, or a Create if it is an apply that finds no object.
const (
	Create  Operation = "CREATE"
	Update  Operation = "UPDATE"
	Delete  Operation = "DELETE"
	Connect Operation = "CONNECT"
)

// Request is one attempt at a write.
type Request struct {
	Operation   Operation
	Kind        schema.GroupVersionKind // of Object: Scale for deployments/scale
	Resource    schema.GroupVersionResource
	Subresource string
	Namespace   string
	Name        string // empty for the mutators of an object with generateName
	User        user.Info
	DryRun      bool
	Options     runtime.Object // *metav1.CreateOptions, UpdateOptions or DeleteOptions; nil for Connect

	// Object is nil for Delete, and the options (such as *corev1.PodExecOptions) for Connect. It is
	// in the version of the request, and a typed one has an empty TypeMeta. A mutator may change it
	// or put another of the same type in its place.
	Object runtime.Object
	// Old is the stored object, for Update and Delete. It must not be changed.
	Old runtime.Object
	// Default fills in the defaults of an object like Object, for a mutator that may have removed some.
	Default func(runtime.Object)
	// Attempt lets a plugin undo what it did for a Create or Update that is then refused or loses a race.
	Attempt interface{ OnAbort(func()) }
}

// Plugin is one admission plugin. Either function may be nil. An error that is an
// apierrors.APIStatus reaches the client as it is; any other is an internal error.
type Plugin struct {
	Name     string
	Mutate   func(context.Context, *Request) error
	Validate func(context.Context, *Request) error
}

// Chain is the enabled plugins, in order.
type Chain []Plugin

// Mutate runs the mutators until one refuses.
func (c Chain) Mutate(ctx context.Context, r *Request) error {
	for _, plugin := range c {
		if plugin.Mutate == nil {
			continue
		}
		if err := plugin.Mutate(ctx, r); err != nil {
			return err
		}
	}
	return nil
}

// Validate runs the validators until one refuses.
func (c Chain) Validate(ctx context.Context, r *Request) error {
	for _, plugin := range c {
		if plugin.Validate == nil {
			continue
		}
		if err := plugin.Validate(ctx, r); err != nil {
			return err
		}
	}
	return nil
}
