package rest

import (
	"context"
	"reflect"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// Declarations are typed so that hooks need no assertions. The verbs are compiled once, for
// Object, and this file carries a declaration from the one form to the other.

// typed returns obj as a P, and the nil P for nil.
func typed[P any](obj Object) (p P) {
	if obj == nil {
		return p
	}
	return obj.(P)
}

func untyped[P any](p P) Object { return any(p).(Object) }

func eraseVisit[P any](f func(P)) func(Object) {
	if f == nil {
		return nil
	}
	return func(obj Object) { f(typed[P](obj)) }
}

func eraseQuery[P, R any](f func(P) R) func(Object) R {
	if f == nil {
		return nil
	}
	return func(obj Object) R { return f(typed[P](obj)) }
}

func eraseCompare[P any](f func(obj, old P) bool) func(obj, old Object) bool {
	if f == nil {
		return nil
	}
	return func(obj, old Object) bool { return f(typed[P](obj), typed[P](old)) }
}

func erasePrepare[P any](f func(*Call, P, P)) func(*Call, Object, Object) {
	if f == nil {
		return nil
	}
	return func(c *Call, obj, old Object) { f(c, typed[P](obj), typed[P](old)) }
}

func eraseCheck[P, R any](f func(*Call, P, P) R) func(*Call, Object, Object) R {
	if f == nil {
		return nil
	}
	return func(c *Call, obj, old Object) R { return f(c, typed[P](obj), typed[P](old)) }
}

func eraseColumns[P any](columns []Column[P]) []Column[Object] {
	var erased []Column[Object]
	for _, c := range columns {
		erased = append(erased, Column[Object]{
			Name: c.Name, Type: c.Type, Format: c.Format, Description: c.Description, Wide: c.Wide,
			Value: func(obj Object, now time.Time) any { return c.Value(typed[P](obj), now) },
		})
	}
	return erased
}

func (p Part[P]) erase() Part[Object] {
	return Part[Object]{
		Prepare: erasePrepare(p.Prepare), Validate: eraseCheck[P, field.ErrorList](p.Validate), SpecChanged: eraseCompare(p.SpecChanged),
		Verbs: p.Verbs, Ignored: p.Ignored, Only: p.Only,
	}
}

func (d Declaration[P]) kind() *Kind {
	e := Declaration[Object]{
		Names: d.Names, Policy: d.Policy, Subresources: d.Subresources,
		Default:       eraseVisit(d.Default),
		Reserve:       eraseCheck(d.Reserve),
		Prepare:       erasePrepare(d.Prepare),
		SpecChanged:   eraseCompare(d.SpecChanged),
		Validate:      eraseCheck(d.Validate),
		OnDelete:      eraseVisit(d.OnDelete),
		Held:          eraseQuery(d.Held),
		Columns:       eraseColumns(d.Columns),
		RowConditions: eraseQuery[P, []metav1.TableRowCondition](d.RowConditions),
		Fields:        map[string]func(Object) string{},
		Parts:         map[string]Part[Object]{},
	}
	for name, get := range d.Fields {
		e.Fields[name] = eraseQuery(get)
	}
	for name, part := range d.Parts {
		e.Parts[name] = part.erase()
	}
	if d.Status != nil {
		e.Status = new(d.Status.erase())
	}
	if d.Prune != nil {
		e.Prune = func(obj Object) ([]string, error) { return d.Prune(typed[P](obj)) }
	}
	if d.ComputedFields != nil {
		e.ComputedFields = func(obj Object) (map[string]string, error) { return d.ComputedFields(typed[P](obj)) }
	}
	if d.GracePeriod != nil {
		e.GracePeriod = func(obj Object, requested *int64) int64 { return d.GracePeriod(typed[P](obj), requested) }
	}
	if d.AfterDelete != nil {
		e.AfterDelete = func(c *Call, obj Object) { d.AfterDelete(c, typed[P](obj)) }
	}
	if s := d.Scale; s != nil {
		e.Scale = &Scale[Object]{
			Get:  func(obj Object) (int32, int32, string, error) { return s.Get(typed[P](obj)) },
			Set:  func(obj Object, desired int32) error { return s.Set(typed[P](obj), desired) },
			Path: s.Path,
		}
	}
	if c := d.StoredAs; c != nil {
		e.StoredAs = &Conversion[Object]{
			Resource: c.Resource, Fields: c.Fields, Restore: c.Restore, FromAll: c.FromAll,
			To: func(ctx context.Context, obj Object) (Object, error) { return c.To(ctx, typed[P](obj)) },
			From: func(ctx context.Context, stored Object) (Object, error) {
				obj, err := c.From(ctx, stored)
				return untyped(obj), err
			},
		}
	}
	if f := d.Format; f != nil {
		e.Format = &Format[Object]{
			Version: f.Version,
			Encode:  func(obj Object) ([]byte, error) { return f.Encode(typed[P](obj)) },
			Decode: func(data []byte) (Object, error) {
				obj, err := f.Decode(data)
				return untyped(obj), err
			},
		}
	}
	return newStoredKind(e, reflect.TypeFor[P]().Elem())
}
