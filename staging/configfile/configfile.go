// Package configfile is the one loader for files that people write: manifests, configuration and
// kubeconfigs. It takes JSON or YAML, in UTF-8 or UTF-16, with any line ends, comments and empty
// documents. It drops nothing silently, and every complaint names the file and the line.
package configfile

import (
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"

	kjson "sigs.k8s.io/json"
)

// A Problem is a complaint about one place in a file. It serves as an error and as a warning.
type Problem struct {
	File  string
	Line  int
	Field string // such as spec.containers[0].image; may be empty
	Cause string
}

func (p *Problem) Error() string {
	if p.Field == "" {
		return fmt.Sprintf("%s:%d: %s", p.File, p.Line, p.Cause)
	}
	return fmt.Sprintf("%s:%d: %s: %s", p.File, p.Line, p.Field, p.Cause)
}

// A Document is one object of a file.
type Document struct {
	File             string
	Line             int
	APIVersion, Kind string // empty if the document has none
	JSON             []byte

	values     []value
	duplicates []error
	merges     int
}

// Load decodes a file of exactly one document into the pointer into. Fields that the file does not
// mention keep their values. The warnings name unknown and repeated fields: log them, or refuse the
// file with errors.Join(warnings...).
func Load(path string, into any) (warnings []error, err error) {
	doc, err := ReadOne(path)
	if err != nil {
		return nil, err
	}
	return doc.Decode(into)
}

// ReadOne returns the only document of a file.
func ReadOne(path string) (*Document, error) {
	docs, err := Read(path)
	switch {
	case err != nil:
		return nil, err
	case len(docs) == 0:
		return nil, fmt.Errorf("%s: the file is empty or holds only comments", path)
	case len(docs) > 1:
		return nil, docs[1].Problem("", "a second document starts here, but the file must hold only one")
	}
	return docs[0], nil
}

// Read returns the documents of a file, without the empty ones.
func Read(path string) ([]*Document, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return Parse(path, data)
}

// Parse is Read for bytes from elsewhere. Messages call them name.
func Parse(name string, data []byte) ([]*Document, error) {
	text, err := Text(name, data)
	if err != nil {
		return nil, err
	}
	roots, err := parseTrees(name, text)
	if err != nil {
		return nil, err
	}
	var docs []*Document
	for _, root := range roots {
		doc, err := convert(name, root)
		if err != nil {
			return nil, err
		}
		docs = append(docs, doc)
	}
	return docs, nil
}

// Decode fills the pointer into by its json tags, which are case-sensitive. The warnings name unknown
// and repeated fields; of a repeated field the last value counts.
func (d *Document) Decode(into any) (warnings []error, err error) {
	unknown, err := kjson.UnmarshalStrict(d.JSON, into, kjson.DisallowUnknownFields)
	if err != nil {
		return nil, d.locate(err, reflect.TypeOf(into).Elem())
	}
	warnings = slices.Clone(d.duplicates)
	for _, complaint := range unknown {
		var field kjson.FieldError
		if errors.As(complaint, &field) {
			complaint = d.Problem(field.FieldPath(), "unknown field")
		}
		warnings = append(warnings, complaint)
	}
	return warnings, nil
}

// Has reports whether the document sets a field, such as "authentication.webhook.enabled".
func (d *Document) Has(field string) bool {
	return slices.ContainsFunc(d.values, func(v value) bool { return v.path == field })
}

// Problem returns a complaint about a field, placed at its line or else at that of its nearest parent.
func (d *Document) Problem(field, format string, args ...any) error {
	p := &Problem{File: d.File, Line: d.Line, Field: field, Cause: fmt.Sprintf(format, args...)}
	for _, v := range d.values { // parents come before their children
		if rest, ok := strings.CutPrefix(field, v.path); ok && (rest == "" || rest[0] == '.' || rest[0] == '[') {
			p.Line = v.line
		}
	}
	return p
}

// locate finds the value that a decoding error is about by decoding each alone: errors of types
// that decode themselves, such as durations and quantities, carry no position.
func (d *Document) locate(cause error, target reflect.Type) error {
	text := strings.TrimPrefix(cause.Error(), "json: ")
	for _, v := range d.values {
		err := kjson.UnmarshalCaseSensitivePreserveInts([]byte(v.alone), reflect.New(target).Interface())
		if err != nil && err.Error() == cause.Error() {
			return &Problem{File: d.File, Line: v.line, Field: v.path, Cause: plainWords(text)}
		}
	}
	return d.Problem("", "%s", plainWords(text))
}

// plainWords takes Go's names out of the decoder's complaint about a value of the wrong type.
func plainWords(text string) string {
	rest, isMismatch := strings.CutPrefix(text, "cannot unmarshal ")
	found, rest, _ := strings.Cut(rest, " into Go ")
	_, wanted, named := strings.Cut(rest, " of type ")
	if !isMismatch || !named {
		return text
	}
	if wanted == "string" && (found == "bool" || found == "number") {
		return fmt.Sprintf("found a %s where a string belongs; put the value in quotes", found)
	}
	return fmt.Sprintf("found %s where %s belongs", found, wanted)
}
