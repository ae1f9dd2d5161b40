package openapi

import (
	"fmt"
	"hash/crc32"
	"reflect"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/apiserver/internal/apischema"
)

// operation is one method on a route, in terms common to both dialects.
type operation struct {
	method, action  string
	verb, qualifier string // the start of its ID, around the group and version
	body, answer    string // names of definitions; without an answer it is a stream
	query           []parameter
	codes           []string // of success, besides 200
}

type parameter struct{ name, in, typ, description string }

// queryOf lists the parameters of an options type.
func queryOf[T interface{ SwaggerDoc() map[string]string }](options T) (query []parameter) {
	for _, f := range apischema.ShapeOf(reflect.TypeFor[T]()).Fields {
		shape := f.Shape
		if shape.Class == apischema.List {
			shape = shape.Elem
		}
		if shape.Class != apischema.Scalar || f.Name == "apiVersion" || f.Name == "kind" {
			continue
		}
		typ, _ := apischema.ScalarType(shape.Go.Kind())
		query = append(query, parameter{f.Name, "query", typ, options.SwaggerDoc()[f.Name]})
	}
	return query
}

var codeNames = map[string]string{"200": "OK", "201": "Created", "202": "Accepted"}

func (b *builder) add(r route, op operation) {
	gv, kind := r.kind.GroupVersion, r.endpoint.Kind
	if r.kind.Schema != nil {
		kind = r.kind.GVK() // as upstream, also for the scale of a custom kind
	}
	described := object{
		"operationId":                     op.verb + capital(groupName(gv.Group)) + capital(gv.Version) + op.qualifier + r.subject,
		"description":                     strings.TrimSuffix(op.verb+" "+r.kind.Plural+"/"+r.endpoint.Subresource, "/"),
		"tags":                            []string{groupName(gv.Group) + "_" + gv.Version},
		"x-kubernetes-action":             op.action,
		"x-kubernetes-group-version-kind": object{"group": kind.Group, "version": kind.Version, "kind": kind.Kind},
	}
	consumes, produces := mediaTypes(r, op)
	answer, body := object{"type": "string"}, object{"$ref": b.Ref(op.body)}
	if op.answer != "" {
		answer = object{"$ref": b.Ref(op.answer)}
	}
	responses := object{"401": object{"description": "Unauthorized"}}
	for _, code := range append([]string{"200"}, op.codes...) {
		responses[code] = b.withContent(object{"description": codeNames[code]}, produces, answer)
	}
	described["responses"] = responses
	parameters := b.parameters(op.query)
	if op.body != "" {
		given := b.withContent(object{"required": op.method != "delete"}, consumes, body)
		if b.Dialect == apischema.V2 {
			given["name"], given["in"] = "body", "body"
			parameters = slices.Insert(parameters, 0, given)
		} else {
			described["requestBody"] = given
		}
	}
	if parameters != nil {
		described["parameters"] = parameters
	}
	if b.Dialect == apischema.V2 {
		described["consumes"], described["produces"], described["schemes"] = consumes, produces, []string{"https"}
	}
	b.pathItem(r.path, op)[op.method] = described
}

// mediaTypes tell kubectl, among other things, whether it may send a strategic merge patch.
func mediaTypes(r route, op operation) (consumes, produces []string) {
	consumes, produces = []string{"*/*"}, []string{jsonType, "application/yaml"}
	if op.answer == "" {
		return consumes, consumes
	}
	builtin := r.kind.Schema == nil
	if builtin {
		produces = append(produces, "application/vnd.kubernetes.protobuf")
	}
	switch op.action {
	case "list":
		produces = append(produces, jsonType+";stream=watch")
	case "patch":
		consumes = []string{string(types.JSONPatchType), string(types.MergePatchType), string(types.ApplyYAMLPatchType)}
		if builtin {
			consumes = append(consumes, string(types.StrategicMergePatchType))
		}
	}
	return consumes, produces
}

func (b *builder) withContent(holder object, mediaTypes []string, schema object) object {
	if b.Dialect == apischema.V2 {
		holder["schema"] = schema
		return holder
	}
	content := object{}
	for _, mediaType := range mediaTypes {
		content[mediaType] = object{"schema": schema}
	}
	holder["content"] = content
	return holder
}

func (b *builder) pathItem(path string, op operation) object {
	if item, ok := b.paths[path].(object); ok {
		return item
	}
	var common []parameter
	for _, name := range []string{"name", "namespace", "path"} {
		if strings.Contains(path, "{"+name+"}") {
			common = append(common, parameter{name, "path", "string", "The " + name + " of what is asked for."})
		}
	}
	if op.action != "connect" {
		common = append(common, parameter{"pretty", "query", "string", "If true, the answer is indented."})
	}
	item := object{"parameters": b.parameters(common)}
	b.paths[path] = item
	return item
}

func (b *builder) parameters(all []parameter) (described []object) {
	for _, p := range all {
		o := object{"name": p.name, "in": p.in, "description": p.description}
		if p.in == "path" {
			o["required"] = true
		}
		if b.Dialect != apischema.V2 {
			o["schema"] = object{"type": p.typ}
		} else if o["type"] = p.typ; p.name != "dryRun" && p.name != "fieldValidation" {
			// Older kubectl looks for those two in place, and follows no reference.
			shared := fmt.Sprintf("%s-%08x", p.name, crc32.ChecksumIEEE([]byte(p.description)))
			b.sharedParameters[shared], o = o, object{"$ref": "#/parameters/" + shared}
		}
		described = append(described, o)
	}
	return described
}
