package parity

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
)

// path leads into a JSON object by names and indexes.
type path []any

func (p path) to(step any) path { return append(p[:len(p):len(p)], step) }

func (p path) String() string {
	var b strings.Builder
	for _, step := range p {
		if index, ok := step.(int); ok {
			fmt.Fprintf(&b, "[%d]", index)
		} else {
			fmt.Fprintf(&b, ".%s", step)
		}
	}
	return strings.TrimPrefix(b.String(), ".")
}

func at(value any, p path) any {
	for _, step := range p {
		fields, _ := value.(object)
		items, _ := value.([]any)
		if index, ok := step.(int); !ok {
			value = fields[step.(string)]
		} else if value = nil; index < len(items) {
			value = items[index]
		}
	}
	return value
}

// with returns obj with a value at p, or without one if it is nil. It makes the parents, and leaves obj as it is.
func with(obj object, p path, value any) object { return replace(obj, p, value).(object) }

func replace(in any, p path, value any) any {
	if len(p) == 0 {
		return value
	}
	inner := replace(at(in, p[:1]), p[1:], value)
	if index, ok := p[0].(int); ok {
		items, _ := in.([]any)
		return slices.Concat(items[:index], []any{inner}, items[min(index+1, len(items)):])
	}
	fields := object{}
	if present, ok := in.(object); ok {
		fields = maps.Clone(present)
	}
	if fields[p[0].(string)] = inner; inner == nil {
		delete(fields, p[0].(string))
	}
	return fields
}

// site is one place in a seed where a value can be changed.
type site struct {
	path path
	// field is the path without indexes and keys, as in spec.containers[].name.
	field  string
	values []any // nil stands for absent; the first is plausible, and none repeats the seed
	leaf   bool
	// present says whether the seed has the field, and parent is what it has around it, if anything.
	present bool
	parent  any
}

var long = strings.Repeat("a", 300)

// leafValues returns what to try in a field that has no fields of its own, or nil for any other.
func leafValues(t reflect.Type) []any {
	switch t.Name() {
	case "Quantity":
		return []any{"7", nil, "-1", "0", "0.0001", "1024Mi"}
	case "IntOrString":
		return []any{7.0, nil, -1.0, 0.0, 70000.0, "other", "50%", "150%", ""}
	case "Time":
		return []any{"2021-01-01T00:00:00Z", nil}
	case "MicroTime":
		return []any{"2021-01-01T00:00:00.000001Z", nil}
	case "RawExtension", "FieldsV1":
		return []any{object{"f:other": object{}}, nil, 7.0}
	}
	switch t.Kind() {
	case reflect.String:
		return []any{"other", nil, "Not Valid!", "", long, "a.b", "../up"}
	case reflect.Int32, reflect.Int64:
		return []any{7.0, nil, -1.0, 0.0, 70000.0}
	case reflect.Bool:
		return []any{true, false, nil}
	case reflect.Slice:
		if t.Elem().Kind() == reflect.Uint8 {
			return []any{"b3RoZXI=", nil, ""}
		}
	}
	return nil
}

// sites lists the places in a seed. The Go type says what fits where, and filled says which fields 1.34 has.
func sites(t reflect.Type, filled, seed object) (all []site) {
	var walk func(t reflect.Type, p path, field string, filled, value, parent any)
	add := func(p path, field string, leaf bool, value, parent any, values ...any) {
		values = slices.DeleteFunc(values, func(v any) bool { return reflect.DeepEqual(v, value) })
		all = append(all, site{p, field, values, leaf, value != nil, parent})
	}
	walk = func(t reflect.Type, p path, field string, filled, value, parent any) {
		if t.Kind() == reflect.Pointer {
			t = t.Elem()
		}
		if values := leafValues(t); values != nil {
			add(p, field, true, value, parent, values...)
			return
		}
		switch t.Kind() {
		case reflect.Slice:
			items, _ := value.([]any)
			if len(items) > 0 {
				add(p, field, false, value, parent, nil, append(items[:len(items):len(items)], items[0]), []any{})
				parent = value
			}
			for i := range max(len(items), 1) {
				walk(t.Elem(), p.to(i), field+"[]", at(filled, path{0}), at(value, path{i}), parent)
			}
		case reflect.Map:
			entries, _ := value.(object)
			keys := slices.Sorted(maps.Keys(entries))
			if len(keys) > 0 {
				add(p, field, false, value, parent, nil,
					with(entries, path{"Not Valid!"}, entries[keys[0]]), with(entries, path{"other"}, entries[keys[0]]),
					with(entries, path{"example.com/other"}, entries[keys[0]]))
				parent = value
			} else {
				keys = []string{"cpu"}
			}
			for _, example := range filled.(object) {
				for _, key := range keys {
					walk(t.Elem(), p.to(key), field+"{}", example, entries[key], parent)
				}
			}
		case reflect.Struct:
			if len(p) > 0 {
				add(p, field, false, value, parent, object{}, nil)
			}
			for name, member := range members(t) {
				if example := at(filled, path{name}); example != nil {
					walk(member, p.to(name), strings.TrimPrefix(field+"."+name, "."), example, at(value, path{name}), value)
				}
			}
		}
	}
	walk(t, nil, "", filled, seed, nil)
	return slices.DeleteFunc(all, func(s site) bool { return s.field == "apiVersion" || s.field == "kind" })
}

// members yields a struct's fields by their JSON names, those of inlined structs too.
func members(t reflect.Type) func(yield func(string, reflect.Type) bool) {
	return func(yield func(string, reflect.Type) bool) {
		for f := range t.Fields() {
			if name, _, _ := strings.Cut(f.Tag.Get("json"), ","); name != "" {
				yield(name, f.Type)
			} else if f.Anonymous {
				members(f.Type)(yield)
			}
		}
	}
}

// fieldsOf lists the leaves of a filled object as sites name them. It knows no Go types, so that it can check
// the walk over them.
func fieldsOf(value any, field string) (leaves []string) {
	switch value := value.(type) {
	case []any:
		return fieldsOf(value[0], field+"[]")
	case object:
		if _, embedded := value["apiVersion"]; len(value) == 0 || embedded && value["kind"] == "CustomType" {
			break
		}
		for name, inner := range value {
			if strings.HasSuffix(name, "Key") && len(value) == 1 && strings.HasSuffix(field, strings.TrimSuffix(name, "Key")) {
				return fieldsOf(inner, field+"{}")
			}
			leaves = append(leaves, fieldsOf(inner, strings.TrimPrefix(field+"."+name, "."))...)
		}
		return leaves
	}
	return []string{field}
}

// context names the surroundings of a site, so that it is tried again only where they differ.
func (s site) context() string {
	fields, ok := s.parent.(object)
	if !ok {
		return s.field + string(encode(s.parent))
	}
	shallow := object{}
	for name, value := range fields {
		switch value.(type) {
		case object, []any:
			shallow[name] = nil
		default:
			shallow[name] = value
		}
	}
	if strings.HasPrefix(s.field, "metadata.") {
		delete(shallow, "name")
	}
	return s.field + string(encode(shallow))
}

// effort returns how many of a site's values to try in a request to a part ("" is the resource itself).
// It is low where another kind or another part has the same rules, to keep the suite quick.
func (k *kind) effort(s site, creating bool, part string) int {
	const all, some, one, none = 99, 3, 1, 0
	within := func(prefix string) bool { return strings.HasPrefix(s.field, prefix) }
	pick := func(condition bool, yes, no int) int {
		if condition {
			return yes
		}
		return no
	}
	touch := pick(s.leaf, one, none)
	switch {
	case s.field == "metadata.name":
		return pick(creating, all, none)
	case within("metadata.labels"), within("metadata.annotations"), within("metadata.finalizers"):
		return touch
	case within("metadata") && k.Kind != "ConfigMap", !creating && within("metadata.managedFields"):
		return pick(creating, touch, none)
	case part != "" && within(k.Parts[part]):
		return all
	case part != "", within("status"):
		return pick(s.present && len(s.path) <= 2, one, none)
	case strings.Contains("."+s.field, ".template.spec.") && !s.present, strings.Contains(s.field, ".metadata.") && !s.present:
		return pick(creating, touch, none)
	case creating:
		return all
	case k.Kind == "Pod" || k.Kind == "PersistentVolume":
		return pick(s.present, some, pick(s.parent != nil && len(s.path) <= 4, touch, none))
	}
	return some
}
