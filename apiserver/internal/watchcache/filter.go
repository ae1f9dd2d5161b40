package watchcache

import (
	"strings"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
)

// The fields that every resource can be selected by.
const (
	NameField      = "metadata.name"
	NamespaceField = "metadata.namespace"
)

// Filter selects objects. Its zero value selects all.
type Filter struct {
	Namespace string
	Labels    labels.Requirements
	Fields    fields.Requirements
}

func (f *Filter) matches(entry *Entry) bool {
	if n := len(f.Namespace); n > 0 && (len(entry.Key) <= n || entry.Key[n] != '/' || !strings.HasPrefix(entry.Key, f.Namespace)) {
		return false
	}
	for _, want := range f.Fields {
		if (entry.field(want.Field) == want.Value) == (want.Operator == selection.NotEquals) {
			return false
		}
	}
	for i := range f.Labels {
		if !f.Labels[i].Matches(&entry.Labels) {
			return false
		}
	}
	return true
}

func (e *Entry) field(name string) string {
	namespace, objectName := SplitKey(e.Key)
	switch name {
	case NameField:
		return objectName
	case NamespaceField:
		return namespace
	}
	return e.Fields.Get(name)
}

// selective reports whether the filter can leave out an object of its namespace.
func (f *Filter) selective() bool { return len(f.Labels) > 0 || len(f.Fields) > 0 }

// scope is the prefix of all keys in the filter's namespace.
func (f *Filter) scope() string {
	if f.Namespace == "" {
		return ""
	}
	return f.Namespace + "/"
}

// pinned returns the one value that the filter allows for a field.
func (f *Filter) pinned(field string) (string, bool) {
	for _, want := range f.Fields {
		if want.Field == field && want.Operator != selection.NotEquals {
			return want.Value, true
		}
	}
	return "", false
}

// term is a fact about an object by which it, or those who watch it, can be found.
type term struct {
	isLabel    bool
	key, value string
}

// labelTerms returns the labels that every selected object carries.
func (f *Filter) labelTerms() []term {
	var terms []term
	for i := range f.Labels {
		want := &f.Labels[i]
		switch values := want.ValuesUnsorted(); want.Operator() {
		case selection.Equals, selection.DoubleEquals, selection.In:
			if len(values) == 1 {
				terms = append(terms, term{isLabel: true, key: want.Key(), value: values[0]})
			}
		}
	}
	return terms
}
