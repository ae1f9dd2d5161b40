// Package openapi serves /openapi/v2 and /openapi/v3. A document is built from
// the registry when it is first asked for and kept compressed. Its hash comes
// from what it is built of, so the index costs nothing.
package openapi

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/version"
)

const jsonType = "application/json"

// Remote is a group version that an aggregated apiserver serves.
type Remote struct {
	GroupVersion schema.GroupVersion
	// Revision changes when its documents may have.
	Revision string
	// Get fetches one of its paths as JSON.
	Get func(ctx context.Context, path string) ([]byte, error)
}

// Documents is the handler of /openapi/*.
type Documents struct {
	// Remotes, if set, lists the aggregated APIs that answer at present.
	Remotes func() []Remote

	registry *rest.Registry
	mu       sync.Mutex
	built    map[documentKey]*document
}

type documentKey struct {
	path     string
	protobuf bool
}

type document struct {
	hash    string
	gzipped func() ([]byte, error)
}

// Handler returns the handler of /openapi/*.
func Handler(registry *rest.Registry) *Documents {
	return &Documents{registry: registry, built: map[documentKey]*document{}}
}

// source is what one document describes.
type source struct {
	kinds   []*rest.Kind
	remotes []Remote
}

func (s source) hash() string {
	h := sha256.New()
	_, _ = fmt.Fprintln(h, version.Full)
	for _, kind := range s.kinds {
		_, _ = fmt.Fprintln(h, kind.GVK(), kind.Plural, kind.SchemaRevision)
		for _, e := range kind.Endpoints() {
			_, _ = fmt.Fprintln(h, e.Subresource, e.Verbs)
		}
	}
	for _, remote := range s.remotes {
		_, _ = fmt.Fprintln(h, remote.GroupVersion, remote.Revision)
	}
	return fmt.Sprintf("%X", h.Sum(nil))
}

const (
	v2Path = "/openapi/v2"
	v3Path = "/openapi/v3"
)

func prefixOf(gv schema.GroupVersion) string {
	if gv.Group == "" {
		return "/api/" + gv.Version
	}
	return "/apis/" + gv.String()
}

// sources returns what is served now, by the path of its document.
func (d *Documents) sources() map[string]source {
	all := source{kinds: slices.Clone(d.registry.Kinds())}
	if d.Remotes != nil {
		all.remotes = d.Remotes()
	}
	slices.SortFunc(all.kinds, func(a, b *rest.Kind) int { return strings.Compare(a.GVR().String(), b.GVR().String()) })
	sources := map[string]source{v2Path: all}
	for _, kind := range all.kinds {
		at := v3Path + prefixOf(kind.GroupVersion)
		sources[at] = source{kinds: append(sources[at].kinds, kind)}
	}
	for _, remote := range all.remotes {
		sources[v3Path+prefixOf(remote.GroupVersion)] = source{remotes: []Remote{remote}}
	}
	return sources
}

func (d *Documents) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := d.serve(w, r); err != nil {
		w.Header().Del("ETag")
		w.Header().Del("Cache-Control")
		request.Fail(w, r, err)
	}
}

func (d *Documents) serve(w http.ResponseWriter, r *http.Request) error {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		return request.Error(http.StatusMethodNotAllowed, metav1.StatusReasonMethodNotAllowed, "OpenAPI documents can only be read")
	}
	at, sources := path.Clean(r.URL.Path), d.sources()
	if at == v3Path {
		serveIndex(w, sources)
		return nil
	}
	from, ok := sources[at]
	if !ok {
		return request.NoSuchPath()
	}
	contentType, err := negotiate(r.Header.Get("Accept"), at)
	if err != nil {
		return err
	}
	hash := from.hash()
	w.Header().Set("Vary", "Accept, Accept-Encoding")
	switch asked := r.URL.Query().Get("hash"); asked {
	case "":
	case hash:
		w.Header().Set("Cache-Control", "public, immutable, max-age=31536000")
	default:
		http.Redirect(w, r, at+"?hash="+hash, http.StatusMovedPermanently)
		return nil
	}
	etag := `"` + hash + `"`
	w.Header().Set("ETag", etag)
	if r.Header.Get("If-None-Match") == etag {
		w.WriteHeader(http.StatusNotModified)
		return nil
	}
	gzipped, err := d.document(documentKey{at, contentType != jsonType}, hash, sources)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", contentType)
	var body io.Reader = bytes.NewReader(gzipped)
	if strings.Contains(r.Header.Get("Accept-Encoding"), "gzip") {
		w.Header().Set("Content-Encoding", "gzip")
	} else if body, err = gzip.NewReader(body); err != nil {
		return err
	}
	_, _ = io.Copy(w, body) // fails only when the client is gone
	return nil
}

func negotiate(accept, at string) (string, error) {
	protobuf := "application/com.github.proto-openapi.spec.v3.v1.0+protobuf"
	if at == v2Path {
		protobuf = "application/com.github.proto-openapi.spec.v2.v1.0+protobuf"
	}
	for clause := range strings.SplitSeq(accept, ",") {
		// Clients still send the older spelling, with an @, which is no valid media type.
		switch mediaType, _, _ := strings.Cut(clause, ";"); strings.Replace(strings.TrimSpace(mediaType), "@", ".", 1) {
		case protobuf:
			return protobuf, nil
		case "", jsonType, "application/*", "*/*":
			return jsonType, nil
		}
	}
	return "", request.Error(http.StatusNotAcceptable, metav1.StatusReasonNotAcceptable, "this document is served as %s or %s", jsonType, protobuf)
}

func serveIndex(w http.ResponseWriter, sources map[string]source) {
	paths := map[string]map[string]string{}
	for at, from := range sources {
		if name, ok := strings.CutPrefix(at, v3Path+"/"); ok {
			paths[name] = map[string]string{"serverRelativeURL": at + "?hash=" + from.hash()}
		}
	}
	w.Header().Set("Content-Type", jsonType)
	_ = json.NewEncoder(w).Encode(object{"paths": paths}) // fails only when the client is gone
}

// document builds once for all who wait, and forgets failures and what is no longer served.
func (d *Documents) document(key documentKey, hash string, sources map[string]source) ([]byte, error) {
	d.mu.Lock()
	doc := d.built[key]
	if doc == nil || doc.hash != hash {
		from := sources[key.path]
		doc = &document{hash, sync.OnceValues(func() ([]byte, error) { return encode(key, from) })}
		d.built[key] = doc
		for known := range d.built {
			if _, served := sources[known.path]; !served {
				delete(d.built, known)
			}
		}
	}
	d.mu.Unlock()
	gzipped, err := doc.gzipped()
	if err != nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.built, key)
	}
	return gzipped, err
}
