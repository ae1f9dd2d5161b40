package configfile

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Bounds on what aliases may expand to.
const (
	maxDepth  = 200
	maxValues = 200_000
)

// A value records where one field or list item was written.
type value struct {
	path  string
	line  int
	alone string // a JSON document that holds this value, without its children, and nothing else
}

// A position is the way from a document's root to a value.
type position struct {
	path          string
	before, after string // the JSON around the value in value.alone
	line, depth   int
}

type member struct{ key, value *yaml.Node }

func convert(name string, root *yaml.Node) (*Document, error) {
	d := &Document{File: name, Line: root.Line}
	if root.Kind != yaml.MappingNode {
		return nil, d.Problem("", "a document must be an object of \"key: value\" fields")
	}
	if err := d.write(root, position{line: root.Line}); err != nil {
		return nil, err
	}
	for i := 0; i < len(root.Content); i += 2 {
		switch root.Content[i].Value {
		case "apiVersion":
			d.APIVersion = root.Content[i+1].Value
		case "kind":
			d.Kind = root.Content[i+1].Value
		}
	}
	return d, nil
}

func (d *Document) problemAt(at position, cause string) error {
	return &Problem{File: d.File, Line: at.line, Field: at.path, Cause: cause}
}

// write appends node to d.JSON.
func (d *Document) write(node *yaml.Node, at position) error {
	if at.depth > maxDepth || len(d.values) > maxValues {
		return d.problemAt(position{line: at.line}, "the document is too large or too deep; does an alias refer to itself?")
	}
	record := func(text string) { d.values = append(d.values, value{at.path, at.line, at.before + text + at.after}) }
	switch node.Kind {
	case yaml.AliasNode:
		return d.write(node.Alias, at)
	case yaml.MappingNode:
		record("{}")
		return d.writeObject(node, at)
	case yaml.SequenceNode:
		record("[]")
		return d.writeList(node, at)
	}
	text, err := scalarJSON(node)
	if err != nil {
		return d.problemAt(at, fmt.Sprintf("%q is not a value that JSON can hold; put it in quotes", node.Value))
	}
	record(string(text))
	d.JSON = append(d.JSON, text...)
	return nil
}

func (d *Document) writeList(node *yaml.Node, at position) error {
	d.JSON = append(d.JSON, '[')
	for i, item := range node.Content {
		if i > 0 {
			d.JSON = append(d.JSON, ',')
		}
		inner := position{fmt.Sprintf("%s[%d]", at.path, i), at.before + "[", "]" + at.after, item.Line, at.depth + 1}
		if err := d.write(item, inner); err != nil {
			return err
		}
	}
	d.JSON = append(d.JSON, ']')
	return nil
}

func (d *Document) writeObject(node *yaml.Node, at position) error {
	members, err := d.members(node, at)
	if err != nil {
		return err
	}
	d.JSON = append(d.JSON, '{')
	for i, m := range members {
		if i > 0 {
			d.JSON = append(d.JSON, ',')
		}
		key, err := json.Marshal(m.key.Value)
		if err != nil {
			return err
		}
		d.JSON = append(append(d.JSON, key...), ':')
		inner := position{fieldPath(at.path, m.key.Value), at.before + "{" + string(key) + ":", "}" + at.after, m.key.Line, at.depth + 1}
		if err := d.write(m.value, inner); err != nil {
			return err
		}
	}
	d.JSON = append(d.JSON, '}')
	return nil
}

// members lists an object's fields once each: its own, then those that "<<" merges in.
func (d *Document) members(node *yaml.Node, at position) ([]member, error) {
	var members []member
	var sources []*yaml.Node
	index := map[string]int{}
	for pair := range slices.Chunk(node.Content, 2) {
		key, val := pair[0], pair[1]
		first, repeated := index[key.Value]
		switch {
		case key.Kind != yaml.ScalarNode:
			return nil, d.problemAt(position{path: at.path, line: key.Line}, "a key must be plain text; is a {{ template }} left unfilled?")
		case key.ShortTag() == "!!merge" && val.Kind == yaml.SequenceNode:
			sources = append(sources, val.Content...)
		case key.ShortTag() == "!!merge":
			sources = append(sources, val)
		case repeated:
			cause := fmt.Sprintf("duplicate field, also set on line %d", members[first].key.Line)
			d.duplicates = append(d.duplicates, d.problemAt(position{path: fieldPath(at.path, key.Value), line: key.Line}, cause))
			members[first] = member{key, val}
		default:
			index[key.Value] = len(members)
			members = append(members, member{key, val})
		}
	}
	at.depth++
	for _, source := range sources {
		if source.Kind == yaml.AliasNode {
			source = source.Alias
		}
		d.merges++
		if source.Kind != yaml.MappingNode || at.depth > maxDepth || d.merges > maxValues {
			return nil, d.problemAt(at, "\"<<\" must merge another object")
		}
		merged, err := d.members(source, at)
		if err != nil {
			return nil, err
		}
		for _, m := range merged {
			if _, set := index[m.key.Value]; !set {
				index[m.key.Value] = len(members)
				members = append(members, m)
			}
		}
	}
	return members, nil
}

func fieldPath(parent, key string) string { return strings.TrimPrefix(parent+"."+key, ".") }

// scalarJSON reads a scalar as kubectl does, by the rules of YAML 1.1.
func scalarJSON(node *yaml.Node) ([]byte, error) {
	if node.Style == 0 {
		switch node.Value {
		case "y", "Y", "yes", "Yes", "YES", "on", "On", "ON":
			return []byte("true"), nil
		case "n", "N", "no", "No", "NO", "off", "Off", "OFF":
			return []byte("false"), nil
		}
	}
	if tag := node.ShortTag(); tag == "!!str" || tag == "!!timestamp" {
		return json.Marshal(node.Value)
	}
	var v any
	if err := node.Decode(&v); err != nil {
		return nil, err
	}
	return json.Marshal(v)
}
