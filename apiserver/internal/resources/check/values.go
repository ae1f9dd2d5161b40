package check

import (
	"bytes"
	"reflect"
	"slices"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/validation"
)

type integer interface{ ~int | ~int32 | ~int64 }

// Need requires a string, and reports whether it is there.
func (f Field) Need(value string) bool { return f.NeedIf(value == "") }

// NeedIf requires f if it is missing, and reports whether it is there.
func (f Field) NeedIf(missing bool) bool {
	if missing {
		f.Required("")
	}
	return !missing
}

// ForbidIf forbids f if it is set.
func (f Field) ForbidIf(set bool, why string) {
	if set {
		f.Forbidden(why)
	}
}

// MaxBytes limits a length, and reports whether it is within the limit.
func (f Field) MaxBytes(length, limit int) bool {
	if length > limit {
		f.TooLong(limit)
	}
	return length <= limit
}

// OneOf requires a value from an enumeration, and reports whether it is one.
func OneOf[T ~string](f Field, value T, allowed ...T) bool {
	ok := slices.Contains(allowed, value)
	if !ok {
		Unsupported(f, string(value), allowed...)
	}
	return ok
}

// NeedOneOf is OneOf, but an empty value counts as missing.
func NeedOneOf[T ~string](f Field, value T, allowed ...T) bool {
	return f.Need(string(value)) && OneOf(f, value, allowed...)
}

// MaybeOneOf is OneOf for an optional field.
func MaybeOneOf[T ~string](f Field, value *T, allowed ...T) {
	if value != nil {
		OneOf(f, *value, allowed...)
	}
}

// NonNegative requires a number of at least zero.
func NonNegative[T integer](f Field, n T) { AtLeast(f, n, 0) }

// MaybeNonNegative is NonNegative for an optional field.
func MaybeNonNegative[T integer](f Field, n *T) { MaybeAtLeast(f, n, 0) }

// AtLeast sets a lower bound.
func AtLeast[T integer](f Field, n, least T) {
	if n < least {
		f.Invalidf(int64(n), "must be at least %d", least)
	}
}

// MaybeAtLeast is AtLeast for an optional field.
func MaybeAtLeast[T integer](f Field, n *T, least T) {
	if n != nil {
		AtLeast(f, *n, least)
	}
}

// AtMost bounds a number by another one, which is named in the message.
func AtMost[T integer](f Field, n, most T, name string) {
	if n > most {
		f.Invalidf(int64(n), "must not exceed %s (%d)", name, most)
	}
}

// Between sets both bounds, which are allowed themselves.
func Between[T integer](f Field, n, least, most T) {
	if n < least || n > most {
		f.Invalidf(int64(n), "must be from %d to %d", least, most)
	}
}

// MaybeBetween is Between for an optional field.
func MaybeBetween[T integer](f Field, n *T, least, most T) {
	if n != nil {
		Between(f, *n, least, most)
	}
}

// Port requires a port number.
func (f Field) Port(n int32) { Between(f, n, 1, 65535) }

// PortOrName requires a port's number or name.
func (f Field) PortOrName(port intstr.IntOrString) {
	if port.Type == intstr.String {
		f.Is(port.StrVal, validation.IsValidPortName)
	} else {
		f.Port(port.IntVal)
	}
}

// NonNegativeQuantity requires a quantity of at least zero.
func (f Field) NonNegativeQuantity(q resource.Quantity) {
	if q.Sign() < 0 {
		f.Invalid(q.String(), "must not be negative")
	}
}

// PositiveQuantity requires a quantity above zero.
func (f Field) PositiveQuantity(q resource.Quantity) {
	if q.Sign() <= 0 {
		f.Invalid(q.String(), "must be more than zero")
	}
}

// CountOrPercent requires a count or a percentage that is not negative, and returns its number.
func (f Field) CountOrPercent(value intstr.IntOrString) int {
	if value.Type != intstr.String {
		NonNegative(f, value.IntVal)
		return int(value.IntVal)
	}
	if !f.Is(value.StrVal, validation.IsValidPercent) {
		return 0
	}
	percent, _ := intstr.GetScaledValueFromIntOrPercent(&value, 100, false)
	return percent
}

// CountOrShare is CountOrPercent with a limit of 100%.
func (f Field) CountOrShare(value intstr.IntOrString) int {
	n := f.CountOrPercent(value)
	if value.Type == intstr.String && n > 100 {
		f.Invalid(value.StrVal, "must not exceed 100%")
	}
	return n
}

// Equal compares as the API does: empty equals absent, and quantities and times go by their values.
func Equal[T any](a, b T) bool { return equality.Semantic.DeepEqual(a, b) }

// Immutable refuses a change. kubectl apply --force and Helm recognise the wording.
func Immutable[T any](f Field, value, old T) {
	if !Equal(value, old) {
		f.Invalid(value, "field is immutable")
	}
}

// Seen finds repeats among the keys of a list. Its zero value is ready, and allocates only for long lists.
type Seen[K comparable] struct {
	n    int
	few  [8]K
	rest map[K]struct{}
}

// Has reports whether key was added.
func (s *Seen[K]) Has(key K) bool {
	_, ok := s.rest[key]
	return ok || slices.Contains(s.few[:s.n], key)
}

// Again adds key, and reports whether it was there before.
func (s *Seen[K]) Again(key K) bool {
	switch {
	case s.Has(key):
		return true
	case s.n < len(s.few):
		s.few[s.n] = key
		s.n++
	case s.rest == nil:
		s.rest = map[K]struct{}{key: {}}
	default:
		s.rest[key] = struct{}{}
	}
	return false
}

// Unique adds key, reports it at f if it was there before, and says whether it is new.
func (s *Seen[K]) Unique(f Field, key K) bool {
	again := s.Again(key)
	if again {
		f.Duplicate(key)
	}
	return !again
}

// Count returns how many of the alternatives of a union are set.
func Count(set ...bool) (n int) {
	for _, is := range set {
		if is {
			n++
		}
	}
	return n
}

// Union checks a set of fields of which only the first that is set counts.
type Union struct {
	Of     Field
	chosen string
}

// Choose notes the member called name if it is set, and reports whether it is the one to look into.
func (u *Union) Choose(name string, set bool) (Field, bool) {
	switch {
	case !set:
	case u.chosen != "":
		u.Of.At(name).Forbidden("cannot be set together with " + u.chosen)
	default:
		u.chosen = name
		return u.Of.At(name), true
	}
	return Field{}, false
}

// Member applies rules to a member of a union, if it is the first that is set.
func Member[T any](u *Union, name string, value *T, rules func(Field, *T)) {
	if f, ok := u.Choose(name, value != nil); ok {
		rules(f, value)
	}
}

// NeedOne requires that a member was set.
func (u *Union) NeedOne(what string) {
	if u.chosen == "" {
		u.Of.Required("needs " + what)
	}
}

// SameJSON compares embedded documents by their content, because a patch may reorder their keys.
func SameJSON(a, b []byte) bool {
	var x, y any
	return bytes.Equal(a, b) || json.Unmarshal(a, &x) == nil && json.Unmarshal(b, &y) == nil && reflect.DeepEqual(x, y)
}
