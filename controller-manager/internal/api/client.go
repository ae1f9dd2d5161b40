package api

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"kermo.dev/staging/kube"
)

// Client is a typed client for a resource that is only known at run time.
type Client interface {
	Each(ctx context.Context, visit func(Object)) (resourceVersion string, err error)
	Follow(ctx context.Context, list func(context.Context) (string, error), handle func(watch.EventType, Object))
	// Send makes a Create or Update.
	Send(ctx context.Context, write Write) (resourceVersion string, err error)
}

// Client returns a client for whole objects if the resource is built in, and otherwise for their metadata.
func (r *Resource) Client(conn *kube.Conn) Client {
	if r.client != nil {
		return r.client(conn)
	}
	return client[metav1.PartialObjectMetadata]{r.Metadata(conn)}
}

// Metadata returns a client for the metadata of the resource's objects.
func (r *Resource) Metadata(conn *kube.Conn) kube.Client[metav1.PartialObjectMetadata] {
	return kube.At[metav1.PartialObjectMetadata](conn, r.GroupVersion().WithResource(r.Plural))
}

type client[T any] struct{ typed kube.Client[T] }

func (c client[T]) Each(ctx context.Context, visit func(Object)) (string, error) {
	list, err := c.typed.Each(ctx, metav1.ListOptions{}, func(obj *T) { visit(any(obj).(Object)) })
	return list.ResourceVersion, err
}

func (c client[T]) Follow(ctx context.Context, list func(context.Context) (string, error), handle func(watch.EventType, Object)) {
	c.typed.Follow(ctx, metav1.ListOptions{}, list, func(kind watch.EventType, obj *T) { handle(kind, any(obj).(Object)) })
}

func (c client[T]) Send(ctx context.Context, write Write) (_ string, err error) {
	obj := any(write.Object).(*T)
	switch {
	case write.Verb == Create:
		obj, err = c.typed.Create(ctx, obj)
	case write.Subresource == "":
		obj, err = c.typed.Update(ctx, obj)
	default:
		obj, err = c.typed.Update(ctx, obj, write.Subresource)
	}
	if err != nil {
		return "", err
	}
	return any(obj).(Object).GetResourceVersion(), nil
}
