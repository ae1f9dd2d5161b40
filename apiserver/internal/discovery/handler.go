package discovery

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"

	discoveryv2 "k8s.io/api/apidiscovery/v2"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/yaml"

	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/apiserver/internal/wire"
	"kermo.dev/staging/version"
)

// Handler serves discovery for a registry.
type Handler struct {
	Registry *rest.Registry
	// Address is the host and port that /api advertises.
	Address string
	// Merge, if set, adds the groups that other servers provide.
	Merge func([]discoveryv2.APIGroupDiscovery) []discoveryv2.APIGroupDiscovery
}

// Install routes the discovery paths, /version and the index of paths.
func (h *Handler) Install(mux *http.ServeMux) {
	for path, serve := range map[string]http.HandlerFunc{
		"/api": h.core, "/api/{version}": h.resources,
		"/apis": h.named, "/apis/{group}": h.group, "/apis/{group}/{version}": h.resources,
		"/version": serveVersion,
	} {
		mux.Handle(path, readOnly(serve))
		mux.Handle(path+"/{$}", readOnly(serve))
	}
	mux.Handle("/{$}", readOnly(h.index))
}

func readOnly(serve http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet && r.Method != http.MethodHead {
			request.Fail(w, r, request.Error(http.StatusMethodNotAllowed, metav1.StatusReasonMethodNotAllowed, "%s can only be read", r.URL.Path))
			return
		}
		serve(w, r)
	}
}

// groups returns the core group, or all the others.
func (h *Handler) groups(core bool) []discoveryv2.APIGroupDiscovery {
	groups := groupsOf(h.Registry.Kinds())
	if h.Merge != nil && !core {
		groups = h.Merge(groups)
	}
	return slices.DeleteFunc(groups, func(g discoveryv2.APIGroupDiscovery) bool { return (g.Name == "") != core })
}

func (h *Handler) core(w http.ResponseWriter, r *http.Request) {
	send(w, r, "APIVersions", h.groups(true), &metav1.APIVersions{
		Versions:                   []string{"v1"},
		ServerAddressByClientCIDRs: []metav1.ServerAddressByClientCIDR{{ClientCIDR: "0.0.0.0/0", ServerAddress: h.Address}},
	})
}

func (h *Handler) named(w http.ResponseWriter, r *http.Request) {
	groups, list := h.groups(false), &metav1.APIGroupList{Groups: []metav1.APIGroup{}}
	for _, group := range groups {
		list.Groups = append(list.Groups, legacyGroup(group))
	}
	send(w, r, "APIGroupList", groups, list)
}

func (h *Handler) group(w http.ResponseWriter, r *http.Request) {
	for _, group := range h.groups(false) {
		if group.Name == r.PathValue("group") {
			send(w, r, "APIGroup", nil, new(legacyGroup(group)))
			return
		}
	}
	request.Fail(w, r, request.NoSuchPath())
}

func (h *Handler) resources(w http.ResponseWriter, r *http.Request) {
	gv := schema.GroupVersion{Group: r.PathValue("group"), Version: r.PathValue("version")}
	resources := legacyResources(h.Registry.Kinds(), gv)
	if resources == nil {
		request.Fail(w, r, request.NoSuchPath())
		return
	}
	send(w, r, "APIResourceList", nil, &metav1.APIResourceList{GroupVersion: gv.String(), APIResources: resources})
}

func (h *Handler) index(w http.ResponseWriter, r *http.Request) {
	paths := []string{"/api", "/api/v1", "/apis", "/healthz", "/livez", "/metrics", "/openapi/v2", "/openapi/v3", "/readyz", "/version"}
	for _, group := range h.groups(false) {
		paths = append(paths, "/apis/"+group.Name)
		for _, v := range group.Versions {
			paths = append(paths, "/apis/"+group.Name+"/"+v.Version)
		}
	}
	slices.Sort(paths)
	sendIndented(w, metav1.RootPaths{Paths: paths})
}

func serveVersion(w http.ResponseWriter, _ *http.Request) { sendIndented(w, version.Info()) }

func sendIndented[T any](w http.ResponseWriter, body T) {
	w.Header().Set("Content-Type", runtime.ContentTypeJSON)
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	_ = encoder.Encode(body) // fails only when the client is gone
}

type document interface {
	runtime.Object
	wire.Message
}

// send answers with the legacy document, or with the aggregated one if there is one and the client prefers it.
func send(w http.ResponseWriter, r *http.Request, legacyKind string, aggregated []discoveryv2.APIGroupDiscovery, legacy document) {
	for _, choice := range request.Accepted(r) {
		doc, kind, parameters := legacy, schema.GroupVersionKind{Version: "v1", Kind: legacyKind}, ""
		if choice.As != "" {
			kind = schema.GroupVersionKind{Group: choice.Group, Version: choice.Version, Kind: choice.As}
			if aggregated == nil || kind != discoveryv2.SchemeGroupVersion.WithKind("APIGroupDiscoveryList") {
				continue
			}
			doc, parameters = &discoveryv2.APIGroupDiscoveryList{Items: aggregated}, fmt.Sprintf(";g=%s;v=%s;as=%s", kind.Group, kind.Version, kind.Kind)
		}
		mediaType, body, err := encode(doc, kind, choice.Type)
		if err != nil {
			request.Fail(w, r, err)
			return
		}
		if body == nil {
			continue
		}
		tag := fmt.Sprintf(`"%X"`, sha256.Sum256(body))
		w.Header().Set("Content-Type", mediaType+parameters)
		w.Header().Set("Vary", "Accept")
		if choice.As != "" {
			w.Header().Set("Cache-Control", "public")
			if w.Header().Set("ETag", tag); r.Header.Get("If-None-Match") == tag {
				w.WriteHeader(http.StatusNotModified)
				return
			}
		}
		_, _ = w.Write(body) // fails only when the client is gone
		return
	}
	request.Fail(w, r, request.Error(http.StatusNotAcceptable, metav1.StatusReasonNotAcceptable, "discovery is served as JSON, YAML or protobuf"))
}

// encode returns no body for a media type that it does not know.
func encode(doc document, kind schema.GroupVersionKind, wanted string) (mediaType string, body []byte, err error) {
	doc.GetObjectKind().SetGroupVersionKind(kind)
	switch {
	case wanted == runtime.ContentTypeJSON || strings.HasSuffix(wanted, "/*"):
		body, err = json.Marshal(doc)
		return runtime.ContentTypeJSON, append(body, '\n'), err
	case wanted == runtime.ContentTypeYAML:
		body, err = yaml.Marshal(doc)
	case wanted == runtime.ContentTypeProtobuf:
		body, err = doc.Marshal()
		body = wire.NewEnvelope(kind.GroupVersion().String(), kind.Kind).Wrap(nil, body)
	}
	return wanted, body, err
}
