package kube

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"reflect"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
)

// A Client reads and writes one resource as *T. It is a small value: copy it freely.
//
// Calls that take an object use that object's namespace; calls that take a name use the one given
// to In. Objects come back with an empty apiVersion and kind, as with client-go.
type Client[T any] struct {
	conn                  *Conn
	prefix, plural        string
	namespace             string
	acceptOne, acceptList string
	discard               bool
}

// For returns the client of a built-in type, such as For[appsv1.Deployment](conn).
func For[T any](conn *Conn) Client[T] {
	resource, _ := meta.UnsafeGuessKindToResource(kindOf(reflect.TypeFor[T]()))
	return At[T](conn, resource)
}

// At returns a client for any resource. T may be metav1.PartialObjectMetadata, to get only the
// metadata, or unstructured.Unstructured, or another type with json tags and an ObjectMeta.
func At[T any](conn *Conn, resource schema.GroupVersionResource) Client[T] {
	c := Client[T]{conn: conn, prefix: "/apis/" + resource.GroupVersion().String(), plural: resource.Resource}
	if resource.Group == "" {
		c.prefix = "/api/" + resource.Version
	}
	switch any((*T)(nil)).(type) {
	case *metav1.PartialObjectMetadata:
		as := func(kind string) string {
			return fmt.Sprintf("%[1]s;as=%[3]s;g=meta.k8s.io;v=v1,%[2]s;as=%[3]s;g=meta.k8s.io;v=v1,%[2]s", protobufType, jsonType, kind)
		}
		c.acceptOne, c.acceptList = as("PartialObjectMetadata"), as("PartialObjectMetadataList")
	case message:
		c.acceptOne = protobufType + "," + jsonType
		c.acceptList = c.acceptOne
	default:
		c.acceptOne, c.acceptList = jsonType, jsonType
	}
	return c
}

// In returns a client for one namespace. The empty one means all, or a cluster-scoped resource.
func (c Client[T]) In(namespace string) Client[T] {
	c.namespace = namespace
	return c
}

// Discarding returns a client whose writes return a nil object, which saves decoding the reply.
func (c Client[T]) Discarding() Client[T] {
	c.discard = true
	return c
}

// Get reads an object live.
func (c Client[T]) Get(ctx context.Context, name string) (*T, error) {
	c.discard = false
	return c.object(ctx, Request{Method: http.MethodGet}, name, nil)
}

// Create creates obj.
func (c Client[T]) Create(ctx context.Context, obj *T) (*T, error) {
	r, err := withBody(http.MethodPost, obj)
	if err != nil {
		return nil, err
	}
	r.Path = c.of(obj).collection()
	return c.result(ctx, r)
}

// Update replaces obj, or the subresource of it that is named.
func (c Client[T]) Update(ctx context.Context, obj *T, subresource ...string) (*T, error) {
	r, err := withBody(http.MethodPut, obj)
	if err != nil {
		return nil, err
	}
	return c.of(obj).object(ctx, r, metaOf(obj).GetName(), subresource)
}

// UpdateStatus replaces the status of obj.
func (c Client[T]) UpdateStatus(ctx context.Context, obj *T) (*T, error) {
	return c.Update(ctx, obj, "status")
}

// Patch patches an object, or the subresource of it that is named.
func (c Client[T]) Patch(ctx context.Context, name string, kind types.PatchType, patch []byte, subresource ...string) (*T, error) {
	return c.object(ctx, Request{Method: http.MethodPatch, ContentType: string(kind), Body: patch}, name, subresource)
}

// Delete deletes an object. Give the options a UID precondition wherever the UID is known.
func (c Client[T]) Delete(ctx context.Context, name string, options metav1.DeleteOptions) error {
	body, err := json.Marshal(options) // every resource takes JSON
	if err != nil {
		return err
	}
	_, err = c.Discarding().object(ctx, Request{Method: http.MethodDelete, ContentType: jsonType, Body: body}, name, nil)
	return err
}

// Subresource calls a subresource that has a type of its own, such as a pod's binding or eviction
// (POST), a service account's token (POST) or a scale (GET, PUT). in and out are pointers, or nil.
func (c Client[T]) Subresource(ctx context.Context, method, name, subresource string, in, out any) (err error) {
	r := Request{Method: method}
	if in != nil {
		if r, err = withBody(method, in); err != nil {
			return err
		}
	}
	if r.Path, err = c.path(name, []string{subresource}); err != nil {
		return err
	}
	r.Accept = jsonType
	if _, builtIn := out.(message); builtIn || out == nil {
		r.Accept = protobufType + "," + jsonType
	}
	return c.conn.call(ctx, r, out)
}

func (c Client[T]) of(obj *T) Client[T] {
	if namespace := metaOf(obj).GetNamespace(); namespace != "" {
		c.namespace = namespace
	}
	return c
}

func (c Client[T]) collection() string {
	if c.namespace == "" {
		return c.prefix + "/" + c.plural
	}
	return c.prefix + "/namespaces/" + url.PathEscape(c.namespace) + "/" + c.plural
}

func (c Client[T]) path(name string, subresource []string) (string, error) {
	// Such a name would address the whole collection, or something else altogether.
	if name == "" || name == "." || name == ".." || strings.Contains(name+c.namespace, "/") {
		return "", fmt.Errorf("%q in namespace %q is not a possible name for %s", name, c.namespace, c.plural)
	}
	path := c.collection() + "/" + url.PathEscape(name)
	for _, part := range subresource {
		path += "/" + part
	}
	return path, nil
}

func (c Client[T]) object(ctx context.Context, r Request, name string, subresource []string) (_ *T, err error) {
	if r.Path, err = c.path(name, subresource); err != nil {
		return nil, err
	}
	return c.result(ctx, r)
}

func (c Client[T]) result(ctx context.Context, r Request) (*T, error) {
	r.Accept = c.acceptOne
	if c.discard {
		return nil, c.conn.call(ctx, r, nil)
	}
	out := new(T)
	if err := c.conn.call(ctx, r, out); err != nil {
		return nil, err
	}
	return out, nil
}

func withBody(method string, obj any) (Request, error) {
	body, contentType, err := encode(obj)
	return Request{Method: method, ContentType: contentType, Body: body}, err
}

func metaOf[T any](obj *T) metav1.Object { return any(obj).(metav1.Object) }

var buffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// call sends a request, and decodes the answer into out unless that is nil.
func (c *Conn) call(ctx context.Context, r Request, out any) error {
	ctx, cancel := withDeadline(ctx)
	defer cancel()
	resp, err := c.Do(ctx, r)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if out == nil {
		_, _ = io.Copy(io.Discard, resp.Body) // the status code has told the outcome
		return nil
	}
	buf := buffers.Get().(*bytes.Buffer)
	defer buffers.Put(buf)
	buf.Reset()
	if _, err = buf.ReadFrom(resp.Body); err == nil {
		err = decode(buf.Bytes(), out)
	}
	if err != nil {
		return fmt.Errorf("reading the answer to %s %s: %w", r.Method, r.Path, err)
	}
	return nil
}
