// Package request says what an HTTP request asks of the API and who asks, and writes the
// answers that every layer has in common: a Status, and warnings.
package request

import (
	"context"
	"net/http"
	"net/url"
	"strings"

	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/authentication/user"
)

// Info is a request as authorization sees it. The verbs act on this and never parse the URL
// again, so what was authorized is what is done.
type Info struct {
	Path  string
	Query url.Values
	// Verb is get, list, watch, create, update, patch, delete or deletecollection for a resource,
	// and the HTTP method in lower case for any other path.
	Verb string

	IsResource     bool
	Group, Version string
	Resource       string
	Subresource    string
	// Namespace is also set for a Namespace object, to its own name.
	Namespace string
	// Name is also set for a list or watch whose field selector pins metadata.name.
	Name string
	// Tail is what follows the subresource, with its leading slash: a proxy's path.
	Tail string
	// InNamespace tells /namespaces/NS/RESOURCE from every other form.
	InNamespace bool

	// User is nil until authentication has run.
	User user.Info
	// Following, if it is set, is called, perhaps twice, by a watch that has no initial events left to send.
	Following func()

	notes
}

// Parse reads the method, path and query of r.
func Parse(r *http.Request) *Info {
	info := &Info{Path: r.URL.Path, Verb: strings.ToLower(r.Method)}
	if r.URL.RawQuery != "" {
		info.Query = r.URL.Query()
	}
	parts := strings.Split(strings.Trim(r.URL.Path, "/"), "/")
	switch {
	case parts[0] == "api" && len(parts) > 2:
		info.Version, parts = parts[1], parts[2:]
	case parts[0] == "apis" && len(parts) > 3:
		info.Group, info.Version, parts = parts[1], parts[2], parts[3:]
	default:
		return info
	}
	info.IsResource = true
	info.Verb = verbOfMethod[r.Method]
	if parts[0] == "watch" && len(parts) > 1 { // the form from before ?watch=true
		info.Verb, parts = "watch", parts[1:]
	}
	info.parseTarget(parts)
	if info.Tail != "" || info.Subresource == "proxy" {
		if strings.HasSuffix(r.URL.Path, "/") {
			info.Tail += "/"
		}
	}
	if info.Name == "" {
		info.parseCollectionVerb()
	}
	return info
}

var verbOfMethod = map[string]string{
	http.MethodGet: "get", http.MethodHead: "get", http.MethodPost: "create",
	http.MethodPut: "update", http.MethodPatch: "patch", http.MethodDelete: "delete",
}

func (i *Info) parseTarget(parts []string) {
	if parts[0] == "namespaces" && len(parts) > 1 {
		i.Namespace = parts[1]
		if len(parts) > 2 && parts[2] != "status" && parts[2] != "finalize" {
			i.InNamespace, parts = true, parts[2:]
		}
	}
	i.Resource = parts[0]
	if len(parts) > 1 {
		i.Name = parts[1]
	}
	if len(parts) > 2 {
		i.Subresource = parts[2]
	}
	if len(parts) > 3 {
		i.Tail = "/" + strings.Join(parts[3:], "/")
	}
}

func (i *Info) parseCollectionVerb() {
	switch i.Verb {
	case "delete":
		i.Verb = "deletecollection"
	case "get":
		i.Verb = "list"
		if i.Flag("watch") {
			i.Verb = "watch"
		}
		selector, err := fields.ParseSelector(i.Query.Get("fieldSelector"))
		if err != nil {
			return // the verb reports it
		}
		if name, ok := selector.RequiresExactMatch("metadata.name"); ok && len(content.IsPathSegmentName(name)) == 0 {
			i.Name = name
		}
	}
}

// Flag reads a boolean query parameter. As upstream, any value but "0" and "false" is true.
func (i *Info) Flag(name string) bool {
	values := i.Query[name]
	return len(values) > 0 && values[0] != "0" && !strings.EqualFold(values[0], "false")
}

// GroupVersionResource names the resource that is asked for.
func (i *Info) GroupVersionResource() schema.GroupVersionResource {
	return schema.GroupVersionResource{Group: i.Group, Version: i.Version, Resource: i.Resource}
}

// LongRunning reports whether the request stays open for as long as its client likes.
// Such a request has no deadline, and gives its seats in flow control back early.
func (i *Info) LongRunning() bool {
	if !i.IsResource {
		return strings.HasPrefix(i.Path, "/debug/pprof/")
	}
	switch i.Subresource {
	case "attach", "exec", "log", "portforward", "proxy":
		return true
	}
	return i.Verb == "watch"
}

type infoKey struct{}

// With returns a context that carries info.
func With(ctx context.Context, info *Info) context.Context {
	return context.WithValue(ctx, infoKey{}, info)
}

// From returns the request that ctx belongs to, or nil if the server acts on its own account.
func From(ctx context.Context) *Info {
	info, _ := ctx.Value(infoKey{}).(*Info)
	return info
}
