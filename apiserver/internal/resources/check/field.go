// Package check is the vocabulary in which the built-in kinds state their rules.
//
// A rule is a function of a Field, which is a place in the object, and the value there. It reports to the Field
// and returns nothing. A path is only spelled out when a rule fails, so checking a valid object costs next to no
// memory.
//
// Clients match on the path and the type of an error, so those are upstream's, its oddities included.
package check

import (
	"fmt"
	"iter"
	"reflect"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/util/validation/field"
)

// Field is a place in the object under check. It is valid until Run returns.
type Field struct {
	report *report
	step   int // the last step of the path in report.steps, or top
}

const top = -1

type report struct {
	steps []step
	Findings
}

// Findings are what the rules found.
type Findings struct {
	Errors   field.ErrorList
	Warnings []string
}

// step leads from a parent to a field, a key or, when index is not negative, an item.
type step struct {
	parent int
	name   string
	index  int
}

const (
	byName = -1 - iota
	byKey
)

var reports = sync.Pool{New: func() any { return new(report) }}

// Run applies rules to the top of an object and returns what they found.
func Run(rules func(Field)) Findings {
	r := reports.Get().(*report)
	rules(Field{r, top})
	found := r.Findings
	const keptSteps = 4096
	if len(r.steps) <= keptSteps {
		clear(r.steps)
		r.steps, r.Findings = r.steps[:0], Findings{}
		reports.Put(r)
	}
	return found
}

// Ratchet applies rules to an updated object, and forgives each fault that the stored one has too. An object
// that an older release accepted can so still be edited, and above all lose its finalizers.
func Ratchet[T any](f Field, updated, stored *T, rules func(Field, *T)) {
	r := f.report
	start := len(r.Errors)
	rules(f, updated)
	end := len(r.Errors)
	if end == start {
		return
	}
	rules(f, stored)
	known := map[string][]*field.Error{}
	for _, err := range r.Errors[end:] {
		known[err.Field] = append(known[err.Field], err)
	}
	fresh := slices.DeleteFunc(r.Errors[start:end], func(err *field.Error) bool {
		return slices.ContainsFunc(known[err.Field], func(old *field.Error) bool { return reflect.DeepEqual(old, err) })
	})
	r.Errors = r.Errors[:start+len(fresh)]
}

func (f Field) next(name string, index int) Field {
	f.report.steps = append(f.report.steps, step{f.step, name, index})
	return Field{f.report, len(f.report.steps) - 1}
}

// At returns a field of f. The name may have several parts, as in "metadata.name".
func (f Field) At(name string) Field { return f.next(name, byName) }

// Index returns an item of the list at f.
func (f Field) Index(i int) Field { return f.next("", i) }

// Key returns an entry of the map at f.
func (f Field) Key(key string) Field { return f.next(key, byKey) }

// Top returns the object's top.
func (f Field) Top() Field { return Field{f.report, top} }

// Each yields the items of the list at f with their places.
func Each[T any](f Field, list []T) iter.Seq2[Field, *T] {
	return func(yield func(Field, *T) bool) {
		for i := range list {
			if !yield(f.Index(i), &list[i]) {
				return
			}
		}
	}
}

// Path spells the place out, for a rule of apimachinery.
func (f Field) Path() *field.Path {
	if f.step == top {
		return nil
	}
	s := f.report.steps[f.step]
	parent := Field{f.report, s.parent}.Path()
	switch s.index {
	case byName:
		return parent.Child(s.name)
	case byKey:
		return parent.Key(s.name)
	default:
		return parent.Index(s.index)
	}
}

// Add reports what a rule of apimachinery found.
func (f Field) Add(errs ...*field.Error) { f.report.Errors = append(f.report.Errors, errs...) }

// Passes reports whether rules found nothing, for rules that make sense only after others.
func (f Field) Passes(rules func()) bool {
	before := len(f.report.Errors)
	rules()
	return len(f.report.Errors) == before
}

// Warn tells the client of something at f that is allowed, but probably not what it wants.
func (f Field) Warn(format string, args ...any) {
	f.report.Warnings = append(f.report.Warnings, f.Path().String()+": "+fmt.Sprintf(format, args...))
}

// AddWarnings passes on warnings that name their fields themselves.
func (f Field) AddWarnings(warnings ...string) {
	f.report.Warnings = append(f.report.Warnings, warnings...)
}

// Required reports that f is missing. The reason may be empty.
func (f Field) Required(why string) { f.Add(field.Required(f.Path(), why)) }

// Invalid reports a wrong value.
func (f Field) Invalid(value any, why string) { f.Add(field.Invalid(f.Path(), value, why)) }

// Invalidf is Invalid with a formatted reason.
func (f Field) Invalidf(value any, format string, args ...any) {
	f.Invalid(value, fmt.Sprintf(format, args...))
}

// Forbidden reports a field that may not be set, or changed, here.
func (f Field) Forbidden(why string) { f.Add(field.Forbidden(f.Path(), why)) }

// Duplicate reports a value that must be unique.
func (f Field) Duplicate(value any) { f.Add(field.Duplicate(f.Path(), value)) }

// NotFound reports a reference to something that the object lacks.
func (f Field) NotFound(value any) { f.Add(field.NotFound(f.Path(), value)) }

// TooLong reports a value of more than limit bytes.
func (f Field) TooLong(limit int) { f.Add(field.TooLong(f.Path(), "", limit)) }

// Unsupported reports a value outside an enumeration.
func Unsupported[T ~string](f Field, value any, allowed ...T) {
	f.Add(field.NotSupported(f.Path(), value, allowed))
}
