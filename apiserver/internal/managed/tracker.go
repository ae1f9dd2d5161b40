// Package managed keeps metadata.managedFields and carries out server-side
// apply. Applies go through apimachinery's field manager. Ordinary writes to
// typed objects take a fast path that yields the same entries: it compares the
// Go structs and edits the encoded field sets in place.
package managed

import (
	"reflect"
	"sync"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/managedfields"
	"k8s.io/klog/v2"
)

// Config describes one endpoint that writes objects of one kind.
type Config struct {
	GVK         schema.GroupVersionKind
	Subresource string
	// New returns an empty object of the kind.
	New func() runtime.Object
	// Default fills in the defaults of an applied object. It may be nil.
	Default func(runtime.Object)
	// Ignored lists the paths that this endpoint cannot change.
	Ignored [][]string
	// Only, if set, lists the only paths that it can change. The element "*"
	// stands for any item of a list.
	Only [][]string
	// Types is nil for built-in kinds.
	Types managedfields.TypeConverter
	// Convert gives an object in another version, or an error that satisfies
	// runtime.IsNotRegisteredError when there is no such version. It is nil for
	// a kind with one version. Its input carries its apiVersion and kind, and
	// is typed only when it is in this endpoint's version.
	Convert func(runtime.Object, schema.GroupVersion) (runtime.Object, error)
}

// Tracker records who owns which field. It is safe for concurrent use.
type Tracker struct {
	config     Config
	apiVersion string
	empty      func() runtime.Object // shared, never changed
	stock      func() (*managedfields.FieldManager, error)
}

// New returns a Tracker. Schemas are built on first use.
func New(config Config) *Tracker {
	t := &Tracker{config: config, apiVersion: config.GVK.GroupVersion().String()}
	t.empty = sync.OnceValue(config.New)
	t.stock = sync.OnceValues(t.newStock)
	return t
}

// Update gives manager the fields in which updated differs from live, which is
// nil on a create. It never changes live, and may change and return updated.
func (t *Tracker) Update(live, updated runtime.Object, manager string) runtime.Object {
	if live == nil {
		live = t.empty()
	}
	if t.config.Types == nil && t.updateTyped(live, updated, manager) {
		return updated
	}
	return t.updateStock(live, updated, manager)
}

func (t *Tracker) updateStock(live, updated runtime.Object, manager string) runtime.Object {
	stock, err := t.stock()
	if err != nil {
		klog.ErrorS(err, "Cannot track field ownership", "kind", t.config.GVK)
		return updated
	}
	return withoutKind(stock.UpdateNoErrors(t.withKind(live), t.withKind(updated), manager))
}

// Apply merges patch into live, which is nil when the object does not exist
// yet, and returns the result, defaulted. It never changes live.
func (t *Tracker) Apply(live runtime.Object, patch *unstructured.Unstructured, manager string, force bool) (runtime.Object, error) {
	stock, err := t.stock()
	if err != nil {
		return nil, err
	}
	if live == nil {
		live = t.empty()
	}
	applied, err := stock.Apply(t.withKind(live), patch, manager, force)
	if err != nil {
		return nil, err
	}
	return withoutKind(applied), nil
}

// withKind returns obj, or a shallow copy of it, with its apiVersion and kind set.
func (t *Tracker) withKind(obj runtime.Object) runtime.Object {
	if !obj.GetObjectKind().GroupVersionKind().Empty() {
		return obj
	}
	if _, ok := obj.(runtime.Unstructured); ok {
		obj = obj.DeepCopyObject()
	} else {
		copied := reflect.New(reflect.TypeOf(obj).Elem())
		copied.Elem().Set(reflect.ValueOf(obj).Elem())
		obj = copied.Interface().(runtime.Object)
	}
	obj.GetObjectKind().SetGroupVersionKind(t.config.GVK)
	return obj
}

// withoutKind empties the TypeMeta of a typed object, as the request path keeps it.
func withoutKind(obj runtime.Object) runtime.Object {
	if _, ok := obj.(runtime.Unstructured); !ok {
		obj.GetObjectKind().SetGroupVersionKind(schema.GroupVersionKind{})
	}
	return obj
}
