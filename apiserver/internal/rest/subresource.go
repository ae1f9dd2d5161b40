package rest

import (
	"net/http"
	"net/url"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Subresource is an Action or a Stream.
type Subresource interface {
	endpoint(parent *Kind) *Endpoint
}

// Action is a subresource that takes a POST of another kind, T: pods/binding, serviceaccounts/token.
// The body passes admission first.
type Action[T any] struct {
	Name    string
	Kind    schema.GroupVersionKind
	Default func(body *T)
	// Do returns the answer: a T, or a *metav1.Status. It must honour Call.DryRun.
	Do func(c *Call, body *T) (runtime.Object, error)
}

// Stream is a subresource that speaks HTTP itself: pods/log, pods/exec, the proxies.
type Stream struct {
	Name string
	// Kind is what discovery shows: PodExecOptions, or Pod for the log.
	Kind  string
	Verbs []string
	// Options reads the query, and the path after the subresource. If it is set, the request
	// passes admission as a CONNECT with its result.
	Options func(query url.Values, tail string) (runtime.Object, error)
	// Serve returns an error only if it has written nothing.
	Serve func(c *Call, options runtime.Object, w http.ResponseWriter, r *http.Request) error
}

// Virtual declares a resource that is computed and not stored: the reviews, bindings and
// componentstatuses.
type Virtual[T any] struct {
	Names
	Deprecation string
	Default     func(body *T)
	// Create serves POST, after admission. It returns a T, or a *metav1.Status.
	Create func(c *Call, body *T) (runtime.Object, error)
	// List serves get and list.
	List    func(c *Call) ([]*T, error)
	Columns []Column[*T]
}
