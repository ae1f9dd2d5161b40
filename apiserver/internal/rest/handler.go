package rest

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/budget"
	"kermo.dev/apiserver/internal/request"
)

// Handler serves the resources of a registry to requests that have been authorized.
type Handler struct {
	Registry  *Registry
	Admission admission.Chain
	// Authorize decides whether a PUT or an apply that finds no object may create it.
	Authorize func(context.Context, *request.Info) error
	// WatchTimeout is the least time that a watch with no timeout of its own stays open.
	WatchTimeout time.Duration
}

// exchange is one request with its answer. A method that returns an error has written nothing.
type exchange struct {
	*Handler
	w        http.ResponseWriter
	r        *http.Request
	ctx      context.Context
	info     *request.Info
	kind     *Kind
	endpoint *Endpoint
	// namespace is empty for a resource that is in none.
	namespace string
	answer    answer
	claim     budget.Claim
}

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	x := &exchange{Handler: h, w: w, r: r, ctx: r.Context(), info: request.From(r.Context())}
	x.claim = h.Registry.Claim(x.info.User)
	defer x.claim.Release()
	err := x.route()
	if err == nil {
		request.Warn(x.ctx, x.kind.Deprecation)
		err = x.endpoint.serve(x)
	}
	if err != nil {
		x.claim.Decoded()
		request.Fail(w, r, err)
	}
}

func (x *exchange) route() error {
	info := x.info
	if x.kind = x.Registry.Lookup(info.GroupVersionResource()); x.kind == nil {
		return request.NoSuchPath()
	}
	x.endpoint = x.kind.endpoint(info.Subresource)
	onCollection := info.Verb == "list" || info.Verb == "watch" || info.Name == ""
	switch {
	case x.endpoint == nil, info.Tail != "" && !x.endpoint.anyPath, info.Subresource != "" && info.Name == "",
		info.InNamespace && (!x.kind.Namespaced || info.Namespace == ""),
		!info.InNamespace && x.kind.Namespaced && !onCollection:
		return request.NoSuchPath()
	}
	if info.InNamespace {
		x.namespace = info.Namespace
	}
	for _, segment := range []string{x.namespace, info.Name} {
		if faults := content.IsPathSegmentName(segment); len(faults) > 0 {
			return apierrors.NewBadRequest(fmt.Sprintf("%q is not a valid name: it %s", segment, strings.Join(faults, ", ")))
		}
	}

	allowed := x.endpoint.allows(info.Verb, x.r.Method)
	switch info.Verb {
	case "create":
		allowed = allowed && (info.Name == "") == (info.Subresource == "") && info.InNamespace == x.kind.Namespaced
	case "deletecollection":
		allowed = allowed && info.InNamespace == x.kind.Namespaced
	case "update", "patch":
		allowed = allowed && info.Name != ""
	case "watch":
		allowed = allowed && x.r.Method == http.MethodGet
	}
	if !allowed {
		return request.Error(http.StatusMethodNotAllowed, metav1.StatusReasonMethodNotAllowed, "%s is not allowed on %s", x.r.Method, info.Path)
	}
	return nil
}

// serveStored serves a stored resource, its Parts and its scale.
func (x *exchange) serveStored() error {
	if err := x.negotiate(); err != nil {
		return err
	}
	switch x.info.Verb {
	case "get":
		return x.get()
	case "list":
		return x.list()
	case "watch":
		return x.watch()
	case "create":
		return x.post()
	case "update":
		return x.put()
	case "patch":
		return x.patch()
	case "delete":
		return x.deleteOne()
	default:
		return x.deleteCollection()
	}
}

// newWrite returns a write on behalf of the client.
func (x *exchange) newWrite(dryRun []string) *write {
	return &write{
		Call: Call{
			Context: x.ctx, Registry: x.Registry, User: x.info.User,
			Namespace: x.namespace, Name: x.info.Name, Subresource: x.info.Subresource, DryRun: len(dryRun) > 0,
		},
		kind: x.kind, endpoint: x.endpoint, admission: x.Admission,
		manager: x.info.Query.Get("fieldManager"), fieldValidation: x.info.Query.Get("fieldValidation"),
	}
}
