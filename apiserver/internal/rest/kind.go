package rest

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"sync"

	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/apiserver/internal/managed"
)

// Declared is a Resource or a Virtual.
type Declared interface {
	kind() *Kind
}

// Kind is a served resource, in one version. It does not change once it is added.
type Kind struct {
	Declaration[Object]

	form       *form
	endpoints  []*Endpoint
	registry   *Registry
	collection *collection // nil for a Virtual
}

// Endpoint is a resource or one of its subresources.
type Endpoint struct {
	Subresource string
	Kind        schema.GroupVersionKind
	Verbs       []string
	// New returns an empty object of Kind. It is nil for a Stream.
	New func() runtime.Object

	form    *form
	part    *Part[Object] // set for Status and the Parts
	tracker func() *managed.Tracker
	serve   func(*exchange) error
	// anyPath marks a Stream, which takes a path after its name.
	anyPath bool
}

func (n *Names) complete(goType reflect.Type) {
	n.Kind = cmp.Or(n.Kind, goType.Name())
	n.ListKind = cmp.Or(n.ListKind, n.Kind+"List")
	n.Singular = cmp.Or(n.Singular, strings.ToLower(n.Kind))
}

func newKind(d Declaration[Object], goType reflect.Type) *Kind {
	d.complete(goType)
	if d.ValidateName == nil {
		d.ValidateName = apivalidation.NameIsDNSSubdomain
	}
	k := &Kind{Declaration: d, form: newForm(d.GroupVersion.WithKind(d.Kind), goType)}
	k.form.listKind, k.form.prune, k.form.defaults = d.ListKind, d.Prune, d.Default
	k.form.rowConditions = d.RowConditions
	if !k.form.protobuf {
		k.form.jsonHead = fmt.Appendf(nil, `{"apiVersion":%q,`, d.GroupVersion)
	}
	if len(d.Columns) > 0 {
		k.form.columns = d.Columns
	}
	return k
}

func newStoredKind(d Declaration[Object], goType reflect.Type) *Kind {
	k := newKind(d, goType)
	verbs := []string{"create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"}
	if k.NoDeleteCollection {
		verbs = slices.Delete(verbs, 2, 3)
	}
	var own Part[Object]
	if k.Status != nil {
		own.Ignored = [][]string{{"status"}}
	}
	k.addStoredEndpoint("", verbs, own)

	parts := maps.Clone(k.Parts)
	if k.Status != nil {
		status := *k.Status
		if status.Ignored == nil && status.Only == nil {
			status.Ignored = [][]string{{"spec"}}
		}
		parts["status"] = status
	}
	for name, part := range parts {
		if part.Verbs == nil {
			part.Verbs = []string{"get", "patch", "update"}
		}
		k.addStoredEndpoint(name, part.Verbs, part).part = &part
	}
	if k.Scale != nil {
		k.add(scaleEndpoint())
	}
	for _, sub := range k.Subresources {
		k.add(sub.endpoint(k))
	}
	return k
}

func (k *Kind) addStoredEndpoint(subresource string, verbs []string, part Part[Object]) *Endpoint {
	e := k.form.endpoint(subresource, verbs, (*exchange).serveStored)
	e.tracker = sync.OnceValue(func() *managed.Tracker {
		config := managed.Config{
			GVK: k.GVK(), Subresource: subresource, New: e.New, Default: k.form.setDefaults,
			Ignored: part.Ignored, Only: part.Only, Types: k.Types,
		}
		if len(k.versions()) > 1 {
			config.Convert = k.convert
		}
		return managed.New(config)
	})
	k.add(e)
	return e
}

func (k *Kind) add(e *Endpoint) {
	k.endpoints = append(slices.Clip(k.endpoints), e)
	slices.SortFunc(k.endpoints, func(a, b *Endpoint) int { return strings.Compare(a.Subresource, b.Subresource) })
}

// New returns an empty object.
func (k *Kind) New() Object { return k.form.new() }

// GVK names the kind.
func (k *Kind) GVK() schema.GroupVersionKind { return k.form.kind }

// GVR names the resource.
func (k *Kind) GVR() schema.GroupVersionResource { return k.GroupVersion.WithResource(k.Plural) }

// Stored reports whether the kind's objects are in etcd, which a Virtual's are not.
func (k *Kind) Stored() bool { return k.collection != nil }

// StorageKind names the version in which objects are stored.
func (k *Kind) StorageKind() schema.GroupVersionKind {
	kind := k.collection.kind.GVK()
	if format := k.collection.kind.Format; format != nil {
		kind.Version = cmp.Or(format.Version, kind.Version)
	}
	return kind
}

// Count returns how many objects there are, or -1 if the resource is not cached.
func (k *Kind) Count() int {
	if k.collection == nil {
		return -1
	}
	objects, _ := k.collection.Size()
	return objects
}

// Endpoints returns the resource itself, then its subresources by name.
func (k *Kind) Endpoints() []*Endpoint { return k.endpoints }

func (k *Kind) endpoint(subresource string) *Endpoint {
	for _, e := range k.endpoints {
		if e.Subresource == subresource {
			return e
		}
	}
	return nil
}

func (k *Kind) resource() schema.GroupResource { return k.GVR().GroupResource() }

// allows reports whether the endpoint serves a request. A proxy passes on OPTIONS, which has no verb.
func (e *Endpoint) allows(verb, method string) bool {
	return slices.Contains(e.Verbs, verb) || e.Subresource == "proxy" && method == http.MethodOptions
}

// toStored converts an object to the version in which it is stored.
func (k *Kind) toStored(ctx context.Context, obj Object) (Object, error) {
	if k.StoredAs == nil {
		return obj, nil
	}
	return k.StoredAs.To(ctx, obj)
}

func (k *Kind) fromStored(ctx context.Context, stored Object) (Object, error) {
	if k.StoredAs == nil {
		return stored, nil
	}
	return k.StoredAs.From(ctx, stored)
}
