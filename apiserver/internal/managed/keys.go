package managed

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strconv"
	"strings"

	"sigs.k8s.io/structured-merge-diff/v6/fieldpath"
	"sigs.k8s.io/structured-merge-diff/v6/value"

	"kermo.dev/apiserver/internal/apischema"
)

// A key is a path element as it stands between the quotes in an encoded set:
// f:name for a field, k:{\"name\":\"web\"} for an item, v:\"x\" for a scalar item.

func fieldKey(name string) string {
	if !isPlain(name) {
		name = escape(name)
	}
	return "f:" + name
}

// itemKey identifies an item by its key fields, or by its value if there are none.
func itemKey(shape *apischema.Shape, keys []string, item reflect.Value) (string, bool) {
	key := make([]byte, 0, 64)
	if len(keys) == 0 {
		key, ok := appendScalar(append(key, "v:"...), item)
		return string(key), ok
	}
	key = append(key, "k:{"...)
	for _, name := range keys {
		f := shape.Field(name)
		if f == nil {
			return "", false
		}
		v := member(f, item)
		if !v.IsValid() {
			if v = reflect.ValueOf(f.Default()); !v.IsValid() {
				continue
			}
		}
		key = append(append(append(key, `\"`...), name...), `\":`...)
		var ok bool
		if key, ok = appendScalar(key, reflect.Indirect(v)); !ok {
			return "", false
		}
		key = append(key, ',')
	}
	last := len(key) - 1
	return string(key[:last]) + "}", key[last] == ','
}

func appendScalar(key []byte, v reflect.Value) ([]byte, bool) {
	switch {
	case v.CanInt():
		return strconv.AppendInt(key, v.Int(), 10), true
	case v.Kind() != reflect.String:
		return key, false
	case isPlain(v.String()):
		return append(append(append(key, `\"`...), v.String()...), `\"`...), true
	}
	element, err := fieldpath.SerializePathElement(fieldpath.MakePathOrDie(value.NewValueInterface(v.String()))[0])
	return append(key, escape(strings.TrimPrefix(element, "v:"))...), err == nil
}

// isPlain reports whether JSON writes s as it is.
func isPlain(s string) bool {
	for i := range len(s) {
		if c := s[i]; c < ' ' || c > '~' || c == '"' || c == '\\' || c == '<' || c == '>' || c == '&' {
			return false
		}
	}
	return true
}

var shortEscapes = map[byte]string{'"': `\"`, '\\': `\\`, '\n': `\n`, '\r': `\r`, '\t': `\t`}

func escape(s string) string {
	var b strings.Builder
	for i := range len(s) {
		if short, ok := shortEscapes[s[i]]; ok {
			b.WriteString(short)
		} else if s[i] < ' ' {
			fmt.Fprintf(&b, `\u%04x`, s[i])
		} else {
			b.WriteByte(s[i])
		}
	}
	return b.String()
}

// compareKeys orders keys as fieldpath orders path elements. It decodes them
// only when they first differ in a number or hold escapes of their own.
func compareKeys(a, b string) int {
	if a == b {
		return 0
	}
	if a[0] == 'f' && b[0] == 'f' && !strings.Contains(a, `\`) && !strings.Contains(b, `\`) {
		return strings.Compare(a, b)
	}
	if a[0] != 'f' && a[0] == b[0] && escapesOnlyQuotes(a) && escapesOnlyQuotes(b) {
		i := 0
		for i < len(a) && i < len(b) && a[i] == b[i] {
			i++
		}
		if inString := strings.Count(a[:i], `"`)%2 == 1; inString && i < len(a) && i < len(b) {
			// A backslash here starts the closing quote, and the shorter string is less.
			if a[i] == '\\' || b[i] != '\\' && a[i] < b[i] {
				return -1
			}
			return 1
		}
	}
	x, xOK := decodeKey(a)
	y, yOK := decodeKey(b)
	if !xOK || !yOK {
		return strings.Compare(a, b)
	}
	return x.Compare(y)
}

func escapesOnlyQuotes(key string) bool {
	return strings.Count(key, `\`) == strings.Count(key, `"`)
}

func decodeKey(key string) (fieldpath.PathElement, bool) {
	var text string
	if json.Unmarshal([]byte(`"`+key+`"`), &text) != nil {
		return fieldpath.PathElement{}, false
	}
	element, err := fieldpath.DeserializePathElement(text)
	return element, err == nil
}
