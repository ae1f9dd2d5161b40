package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// markers holds the "+name=value" lines of a comment.
type markers map[string][]string

type sourceField struct {
	tag     reflect.StructTag
	markers markers
}

type sourceType struct {
	markers markers
	fields  map[string]sourceField // by JSON name
}

type sourcePackage struct {
	types     map[string]*sourceType
	constants map[string]string   // string constants by name
	imported  map[string]string   // those of core/v1, the only ones that others refer to
	values    map[string][]string // string constants by type
}

func readPackage(dir string, imported map[string]string) (*sourcePackage, error) {
	p := &sourcePackage{imported: imported, types: map[string]*sourceType{}, constants: map[string]string{}, values: map[string][]string{}}
	files, err := filepath.Glob(filepath.Join(dir, "*.go"))
	if err != nil {
		return nil, err
	}
	for _, name := range files {
		if base := filepath.Base(name); strings.HasSuffix(base, "_test.go") || strings.Contains(base, "generated") {
			continue
		}
		positions := token.NewFileSet()
		file, err := parser.ParseFile(positions, name, nil, parser.ParseComments)
		if err != nil {
			return nil, err
		}
		for _, decl := range file.Decls {
			if decl, ok := decl.(*ast.GenDecl); ok {
				p.readDeclaration(decl)
			}
		}
	}
	return p, nil
}

func (p *sourcePackage) readDeclaration(decl *ast.GenDecl) {
	for _, spec := range decl.Specs {
		switch spec := spec.(type) {
		case *ast.TypeSpec:
			p.types[spec.Name.Name] = &sourceType{markers: readMarkers(decl.Doc), fields: readFields(spec.Type)}
		case *ast.ValueSpec:
			if decl.Tok == token.CONST && len(spec.Values) == 1 {
				p.readConstant(spec)
			}
		}
	}
}

// readConstant understands `A T = "a"`, `A = T("a")` and `A = T(v1.B)`.
func (p *sourcePackage) readConstant(spec *ast.ValueSpec) {
	typ, value := spec.Type, spec.Values[0]
	if call, ok := value.(*ast.CallExpr); ok && len(call.Args) == 1 {
		typ, value = call.Fun, call.Args[0]
	}
	var text string
	switch value := value.(type) {
	case *ast.BasicLit:
		text, _ = strconv.Unquote(value.Value) // no number is part of an enum
	case *ast.SelectorExpr:
		text = p.imported[value.Sel.Name]
	default:
		return
	}
	p.constants[spec.Names[0].Name] = text
	if name, ok := typ.(*ast.Ident); ok {
		p.values[name.Name] = append(p.values[name.Name], text)
	}
}

func readFields(typ ast.Expr) map[string]sourceField {
	structure, ok := typ.(*ast.StructType)
	if !ok {
		return nil
	}
	fields := map[string]sourceField{}
	for _, field := range structure.Fields.List {
		if field.Tag == nil {
			continue
		}
		tag := reflect.StructTag(strings.Trim(field.Tag.Value, "`"))
		if name, _, _ := strings.Cut(tag.Get("json"), ","); name != "" && name != "-" {
			fields[name] = sourceField{tag: tag, markers: readMarkers(field.Doc)}
		}
	}
	return fields
}

func readMarkers(doc *ast.CommentGroup) markers {
	found := markers{}
	for line := range strings.Lines(doc.Text()) {
		if marker, ok := strings.CutPrefix(strings.TrimSpace(line), "+"); ok {
			name, value, _ := strings.Cut(marker, "=")
			found[name] = append(found[name], value)
		}
	}
	return found
}

func (m markers) facts() (facts []string) {
	for _, pair := range [][2]string{{"listType", "list"}, {"listMapKey", "keys"}, {"mapType", "map"}, {"structType", "map"}} {
		if values := m[pair[0]]; values != nil {
			facts = append(facts, pair[1]+"="+strings.Join(values, ","))
		}
	}
	return facts
}

func (p *sourcePackage) typeFacts(name string) []string {
	m := p.types[name].markers
	facts := m.facts()
	if m["enum"] != nil {
		values := slices.Compact(slices.Sorted(slices.Values(p.values[name])))
		facts = append(facts, "enum="+strings.Join(values, ","))
	}
	return facts
}

func (p *sourcePackage) fieldFacts(field sourceField) []string {
	m := field.markers
	facts := m.facts()
	if m["required"] != nil || m["optional"] == nil && !strings.Contains(field.tag.Get("json"), "omitempty") {
		facts = append(facts, "required")
	}
	if values := m["default"]; values != nil {
		value := values[0]
		if name, ok := strings.CutPrefix(value, "ref("); ok {
			value = strconv.Quote(p.constants[strings.TrimSuffix(name, ")")])
		}
		facts = append(facts, "default="+value)
	}
	for _, name := range []string{"patchStrategy", "patchMergeKey"} {
		if value := field.tag.Get(name); value != "" {
			facts = append(facts, name+"="+value)
		}
	}
	return facts
}
