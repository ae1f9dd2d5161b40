// Package api is the vocabulary in which controllers speak of the cluster: resources, references to
// objects, and writes as values. Server is the one door to the outside; a real apiserver and the
// simulation both stand behind it.
package api

import (
	"context"
	"net/url"
	"path"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Object is any API object, or only its metadata.
type Object interface {
	metav1.Object
	runtime.Object
}

// Ref names an object. Without a name it stands for a collection.
type Ref struct {
	Resource        *Resource
	Namespace, Name string
}

// RefOf names an object of a built-in type.
func RefOf(obj Object) Ref { return ResourceOf(obj).Ref(obj) }

// Named names an object of the built-in type T.
func Named[T Object](namespace, name string) Ref {
	return Ref{ResourceFor[T](), namespace, name}
}

// Path is the URL path of the object or collection.
func (r Ref) Path() string {
	prefix := Prefix(r.Resource.GroupVersion())
	if r.Namespace != "" {
		prefix += "/namespaces/" + r.Namespace
	}
	return path.Join(prefix, r.Resource.Plural, url.PathEscape(r.Name))
}

// Prefix is the URL path of an API version.
func Prefix(version schema.GroupVersion) string {
	if version.Group == "" {
		return "/api/" + version.Version
	}
	return "/apis/" + version.String()
}

func (r Ref) String() string {
	return r.Resource.Kind + " " + path.Join(r.Namespace, r.Name)
}

// Verb is what a write does.
type Verb string

// The verbs. A Delete without a name deletes a whole collection.
const (
	Create Verb = "Create"
	Update Verb = "Update"
	Patch  Verb = "Patch"
	Delete Verb = "Delete"
)

// Write is one request that changes the cluster.
type Write struct {
	Verb Verb
	Ref
	Subresource string
	// Seen is the cached object from which the write was planned. It is nil for a Create.
	Seen Object
	// Object is the body of a Create or Update of a built-in type.
	Object Object
	// JSON is a merge patch, or the body of an Update when the type is not built in.
	JSON []byte
	// Options go with a Delete.
	Options metav1.DeleteOptions
}

// Server is an apiserver, as one controller sees it. Every read is consistent.
type Server interface {
	// Do makes a write and returns the object's new resourceVersion, or nothing for a Delete.
	Do(ctx context.Context, write Write) (string, error)
	// List returns the metadata of a collection, or of the one object that ref names. An absent object
	// gives an empty list and a type that is not served gives an error: the two are never confused.
	List(ctx context.Context, ref Ref) ([]metav1.PartialObjectMetadata, error)
	// Read decodes the JSON at a path, which may end in a query, into a value.
	Read(ctx context.Context, path string, into any) error
	// Allowed asks whether a user may do something.
	Allowed(ctx context.Context, spec authorizationv1.SubjectAccessReviewSpec) (bool, error)
	// Discover asks which resources are served.
	Discover(ctx context.Context) (Catalog, error)
}

// Lookup reads one object's metadata from the server. It returns nil if the object does not exist.
func Lookup(ctx context.Context, server Server, ref Ref) (*metav1.PartialObjectMetadata, error) {
	items, err := server.List(ctx, ref)
	for i := range items {
		if items[i].Name == ref.Name {
			return &items[i], nil
		}
	}
	return nil, err
}

// Catalog is what discovery found.
type Catalog struct {
	// Resources holds each resource once, in its preferred version.
	Resources []Served
	// Failed holds the API groups that did not answer, with the cause.
	Failed map[string]error
}

// Served is a resource with the verbs that it takes.
type Served struct {
	*Resource
	Verbs []string
}
