package cache

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"kermo.dev/controller-manager/internal/api"
)

// Of is the typed view of a store. T is a pointer type, such as *corev1.Pod.
type Of[T api.Object] struct{ Store *Store }

// Get returns an object, or nil.
func (o Of[T]) Get(namespace, name string) T {
	obj, _ := o.Store.Get(namespace, name).(T)
	return obj
}

// Filter returns the objects of a namespace, or of all if it is empty, for which keep is true.
// Keep runs under the store's lock, so it must not read the store.
func (o Of[T]) Filter(namespace string, keep func(T) bool) (found []T) {
	collect := func(names map[string]api.Object) {
		for _, obj := range names {
			if keep(obj.(T)) {
				found = append(found, obj.(T))
			}
		}
	}
	o.Store.mu.RLock()
	if namespace != "" {
		collect(o.Store.objects[namespace])
	} else {
		for _, names := range o.Store.objects {
			collect(names)
		}
	}
	o.Store.mu.RUnlock()
	return sorted(found)
}

// In returns the objects of a namespace.
func (o Of[T]) In(namespace string) []T { return o.Filter(namespace, func(T) bool { return true }) }

// All returns every object.
func (o Of[T]) All() []T { return o.In("") }

// ControlledBy returns the objects whose controller is owner.
func (o Of[T]) ControlledBy(owner metav1.Object) []T {
	return slices.DeleteFunc(lookup[T](o.Store, ownerIndex, string(owner.GetUID())), func(obj T) bool {
		return !metav1.IsControlledBy(obj, owner) || obj.GetNamespace() != owner.GetNamespace()
	})
}

// OnChange adds a handler. Before is nil for a new object, and after for one that is gone.
func (o Of[T]) OnChange(handle func(before, after T)) {
	o.Store.OnChange(func(before, after api.Object) {
		typedBefore, _ := before.(T)
		typedAfter, _ := after.(T)
		handle(typedBefore, typedAfter)
	})
}

// OnEither calls handle with the old and with the new version of each object that changes.
func (o Of[T]) OnEither(handle func(T)) {
	o.Store.OnChange(func(before, after api.Object) {
		for _, obj := range []api.Object{before, after} {
			if obj != nil {
				handle(obj.(T))
			}
		}
	})
}

// Index adds an index, before the store is fed. Controllers that ask for the same name share one.
func (o Of[T]) Index(name string, terms func(T) []string) Index[T] {
	o.Store.addIndex(name, func(obj api.Object) []string { return terms(obj.(T)) })
	return Index[T]{o.Store, name}
}

// Labelled finds objects by label selector.
type Labelled[T api.Object] struct {
	all     Of[T]
	byLabel Index[T]
}

// ByLabel indexes the store by its objects' labels.
func (o Of[T]) ByLabel() Labelled[T] {
	return Labelled[T]{o, o.Index("label", func(obj T) []string {
		terms := make([]string, 0, len(obj.GetLabels()))
		for key, value := range obj.GetLabels() {
			terms = append(terms, labelTerm(obj.GetNamespace(), key, value))
		}
		return terms
	})}
}

func labelTerm(namespace, key, value string) string { return namespace + " " + key + "=" + value }

// With returns the objects of a namespace that carry a label.
func (l Labelled[T]) With(namespace, key, value string) []T {
	return l.byLabel.Get(labelTerm(namespace, key, value))
}

// Select returns the objects of a namespace that match, starting from the selector's rarest label.
func (l Labelled[T]) Select(namespace string, selector labels.Selector) []T {
	matches := func(obj T) bool { return selector.Matches(labels.Set(obj.GetLabels())) }
	requirements, _ := selector.Requirements()
	rarest := ""
	for _, r := range requirements {
		if r.Operator() != selection.Equals {
			continue
		}
		term := labelTerm(namespace, r.Key(), r.ValuesUnsorted()[0])
		if rarest == "" || l.byLabel.Count(term) < l.byLabel.Count(rarest) {
			rarest = term
		}
	}
	if rarest == "" {
		return l.all.Filter(namespace, matches)
	}
	return slices.DeleteFunc(l.byLabel.Get(rarest), func(obj T) bool { return !matches(obj) })
}
