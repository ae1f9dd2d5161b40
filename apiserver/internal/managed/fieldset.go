package managed

import (
	"slices"
	"strings"
)

// In an encoded set, a field that is owned and has nothing owned below it is {}.
// One that is owned and has something below it lists "." among its members.
const (
	emptySet   = "{}"
	selfMember = `".":{}`
)

// editSet returns the encoded set without the changed fields or, when it is
// gaining, with those that were set. It reads only the levels that a change
// touches, and copies the rest. It returns false if the set is not compact JSON.
func editSet(encoded string, changes []change, gaining bool) (string, bool) {
	if len(changes) == 0 {
		return encoded, true
	}
	e := setEditor{out: make([]byte, 0, len(encoded)+512), gaining: gaining}
	members, _ := e.split(encoded)
	e.out = append(e.out, '{')
	e.merge(members, changes)
	return string(append(e.out, '}')), !e.malformed
}

type setEditor struct {
	out       []byte
	gaining   bool
	malformed bool
}

// setMember is one member of an encoded set, with its value still encoded.
type setMember struct{ key, value string }

// merge writes the members of one level, and reports whether there were any.
func (e *setEditor) merge(members []setMember, changes []change) bool {
	start := len(e.out)
	for len(members) > 0 || len(changes) > 0 {
		order := -1
		if len(members) == 0 {
			order = 1
		} else if len(changes) > 0 {
			order = compareKeys(members[0].key, changes[0].key)
		}
		switch {
		case order < 0:
			e.writeKey(members[0].key)
			e.out = append(e.out, members[0].value...)
			members = members[1:]
		case order == 0:
			e.edit(members[0].value, &changes[0])
			members, changes = members[1:], changes[1:]
		default:
			if e.gaining {
				e.edit("", &changes[0])
			}
			changes = changes[1:]
		}
	}
	return len(e.out) > start
}

// edit writes one changed member, whose old value is "" if it was not in the set.
func (e *setEditor) edit(value string, c *change) {
	var members []setMember
	owned := false
	if value != "" {
		members, owned = e.split(value)
	}
	if c.mark != untouched {
		owned = e.gaining && c.mark == set
	}
	start := len(e.out)
	e.writeKey(c.key)
	e.out = append(e.out, '{')
	inside := len(e.out)
	if owned {
		e.out = append(e.out, selfMember...)
	}
	switch {
	case e.merge(members, c.below):
		e.out = append(e.out, '}')
	case owned:
		e.out = append(e.out[:inside], '}')
	default:
		e.out = e.out[:start]
	}
}

func (e *setEditor) writeKey(key string) {
	if e.out[len(e.out)-1] != '{' {
		e.out = append(e.out, ',')
	}
	e.out = append(append(append(e.out, '"'), key...), `":`...)
}

// split returns the members of an encoded object in order, and whether the
// field that it belongs to is itself owned.
func (e *setEditor) split(object string) (members []setMember, owned bool) {
	if object == emptySet {
		return nil, true
	}
	rest, ok := strings.CutPrefix(object, "{")
	for ok && rest != "" {
		colon := stringEnd(rest)
		if ok = colon > len(`""`) && strings.HasPrefix(rest[colon:], ":{"); !ok {
			break
		}
		end := colon + 1 + objectEnd(rest[colon+1:])
		if ok = end < len(rest) && (rest[end] == ',' || rest[end:] == "}"); !ok {
			break
		}
		if key := rest[1 : colon-1]; key == "." {
			owned = true
		} else {
			members = append(members, setMember{key, rest[colon+1 : end]})
		}
		rest = rest[end+1:]
	}
	e.malformed = e.malformed || !ok
	slices.SortFunc(members, func(a, b setMember) int { return compareKeys(a.key, b.key) })
	return members, owned
}

// stringEnd returns the length of the JSON string at the start of s, or 0.
func stringEnd(s string) int {
	if s[0] != '"' {
		return 0
	}
	for i := 1; i < len(s); i++ {
		switch s[i] {
		case '\\':
			i++
		case '"':
			return i + 1
		}
	}
	return 0
}

// objectEnd returns the length of the JSON object at the start of s, or len(s).
func objectEnd(s string) int {
	depth := 0
	for i := 0; i < len(s); i++ {
		switch s[i] {
		case '"':
			i += max(stringEnd(s[i:])-1, 0)
		case '{':
			depth++
		case '}':
			if depth--; depth == 0 {
				return i + 1
			}
		}
	}
	return len(s)
}
