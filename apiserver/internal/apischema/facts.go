// Package apischema knows the shape of the built-in types at the API level that
// Kermo serves. The linked Go types are newer than that level, and reflection
// cannot see their markers, so a generated list of facts supplies both. Each
// type is described on first use: start-up pays nothing.
package apischema

import (
	_ "embed"
	"reflect"
	"strings"
	"sync"
)

//go:generate go run ./genfacts -level v0.34.3

//go:embed facts.txt
var factsFile string

// facts is the rest of one line of facts.txt: tab-separated NAME or NAME=VALUE.
type facts string

type subject struct{ importPath, name string }

var allFacts = sync.OnceValue(func() map[subject]facts {
	all := map[subject]facts{}
	importPath := ""
	for line := range strings.SplitSeq(factsFile, "\n") {
		name, rest, ok := strings.Cut(line, "\t")
		if name == "package" {
			importPath = rest
		} else if ok {
			all[subject{importPath, name}] = facts(rest)
		}
	}
	return all
})

func typeFacts(t reflect.Type) facts {
	return allFacts()[subject{t.PkgPath(), t.Name()}]
}

func fieldFacts(t reflect.Type, jsonName string) facts {
	return allFacts()[subject{t.PkgPath(), t.Name() + "." + jsonName}]
}

func (f facts) lookup(name string) (string, bool) {
	for fact := range strings.SplitSeq(string(f), "\t") {
		if key, value, _ := strings.Cut(fact, "="); key == name {
			return value, true
		}
	}
	return "", false
}

func (f facts) has(name string) bool {
	_, ok := f.lookup(name)
	return ok
}

func (f facts) value(name string) string {
	value, _ := f.lookup(name)
	return value
}

func (f facts) list(name string) []string {
	if value, ok := f.lookup(name); ok {
		return strings.Split(value, ",")
	}
	return nil
}
