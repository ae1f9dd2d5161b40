package openapi

import (
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/rest"
)

// route is one path of an endpoint.
type route struct {
	kind     *rest.Kind
	endpoint *rest.Endpoint
	path     string
	// subject ends the IDs of its operations: NamespacedPodStatus.
	subject string
}

func (b *builder) addEndpoint(kind *rest.Kind, e *rest.Endpoint, definition string) {
	prefix := prefixOf(kind.GroupVersion)
	collection := route{kind, e, prefix + "/" + kind.Plural, kind.Kind}
	everywhere := route{kind, e, collection.path, collection.subject + "ForAllNamespaces"}
	if kind.Namespaced {
		collection.path, collection.subject = prefix+"/namespaces/{namespace}/"+kind.Plural, "Namespaced"+collection.subject
	}
	item := route{kind, e, collection.path + "/{name}", collection.subject}
	if e.Subresource != "" {
		item.path, item.subject = item.path+"/"+e.Subresource, item.subject+capital(e.Subresource)
		collection = item
		if e.New == nil {
			b.addStream(item)
			return
		}
		if e.Kind != kind.GVK() {
			definition = b.Add(reflect.TypeOf(e.New()))
			b.MarkKind(definition, e.Kind)
		}
	}
	status, deleteOptions := define[metav1.Status](b), define[metav1.DeleteOptions](b)
	deleted := status
	if kind.ReturnDeleted {
		deleted = definition
	}
	for _, verb := range e.Verbs {
		switch verb {
		case "get":
			b.add(item, operation{method: "get", action: "get", verb: "read", answer: definition})
		case "list":
			list := operation{method: "get", action: "list", verb: "list", answer: b.defineList(kind, definition), query: queryOf(metav1.ListOptions{})}
			b.add(collection, list)
			if kind.Namespaced {
				b.add(everywhere, list)
			}
		case "create":
			b.add(collection, operation{method: "post", action: "post", verb: "create", body: definition, answer: definition,
				query: queryOf(metav1.CreateOptions{}), codes: []string{"201", "202"}})
		case "update":
			b.add(item, operation{method: "put", action: "put", verb: "replace", body: definition, answer: definition,
				query: queryOf(metav1.UpdateOptions{}), codes: []string{"201"}})
		case "patch":
			b.add(item, operation{method: "patch", action: "patch", verb: "patch", body: define[metav1.Patch](b), answer: definition,
				query: queryOf(metav1.PatchOptions{}), codes: []string{"201"}})
		case "delete":
			b.add(item, operation{method: "delete", action: "delete", verb: "delete", body: deleteOptions, answer: deleted,
				query: queryOf(metav1.DeleteOptions{}), codes: []string{"202"}})
		case "deletecollection":
			selection := slices.DeleteFunc(queryOf(metav1.ListOptions{}), func(p parameter) bool { return p.name == "watch" || p.name == "allowWatchBookmarks" })
			b.add(collection, operation{method: "delete", action: "deletecollection", verb: "delete", qualifier: "Collection", body: deleteOptions, answer: status,
				query: append(selection, queryOf(metav1.DeleteOptions{})...)})
		}
	}
}

func (b *builder) addStream(r route) {
	methods, query := []string{"get", "post"}, []parameter(nil)
	switch r.endpoint.Subresource {
	case "log":
		b.add(r, operation{method: "get", action: "get", verb: "read", query: queryOf(corev1.PodLogOptions{})})
		return
	case "exec":
		query = queryOf(corev1.PodExecOptions{})
	case "attach":
		query = queryOf(corev1.PodAttachOptions{})
	case "portforward":
		query = queryOf(corev1.PodPortForwardOptions{})
	case "proxy":
		methods, query = append(methods, "put", "delete", "options", "head", "patch"), queryOf(corev1.PodProxyOptions{})
	}
	for _, method := range methods {
		connect := operation{method: method, action: "connect", verb: "connect", qualifier: capital(method), query: query}
		b.add(r, connect)
		if r.endpoint.Subresource == "proxy" {
			b.add(route{r.kind, r.endpoint, r.path + "/{path}", r.subject + "WithPath"}, connect)
		}
	}
}

// groupName is a group as it appears in tags and, with a capital, in operation
// IDs, from which client generators take their names: rbacAuthorization.
func groupName(group string) string {
	if group == "" {
		return "core"
	}
	words := strings.FieldsFunc(strings.TrimSuffix(group, ".k8s.io"), func(r rune) bool { return r == '.' || r == '-' })
	for i := 1; i < len(words); i++ {
		words[i] = capital(words[i])
	}
	return strings.Join(words, "")
}

func capital(word string) string { return strings.ToUpper(word[:1]) + word[1:] }
