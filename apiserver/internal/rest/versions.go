package rest

import (
	"bytes"
	"context"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/apiserver/internal/watchcache"
)

// versions returns the kinds that serve the same objects as k, k among them.
func (k *Kind) versions() []*Kind {
	var same []*Kind
	for _, other := range k.registry.current.Load().all {
		if other.collection == k.collection {
			same = append(same, other)
		}
	}
	return same
}

// Equivalents returns the other versions and groups under which the same objects are served.
func (k *Kind) Equivalents() []*Kind {
	var others []*Kind
	for _, version := range k.versions() {
		if k.Stored() && version.GVR() != k.GVR() {
			others = append(others, version)
		}
	}
	return others
}

// Convert returns an object of this kind in one of its Equivalents. The two may share memory.
func (k *Kind) Convert(ctx context.Context, obj Object, to *Kind) (Object, error) {
	stored, err := k.toStored(ctx, obj)
	if err != nil {
		return nil, err
	}
	return to.fromStored(ctx, stored)
}

// convert serves the field manager, which compares an object with what each manager wrote in its own version.
func (k *Kind) convert(obj runtime.Object, target schema.GroupVersion) (runtime.Object, error) {
	var from, to *Kind
	source := obj.GetObjectKind().GroupVersionKind().GroupVersion()
	for _, version := range k.versions() {
		if version.GroupVersion == source {
			from = version
		}
		if version.GroupVersion == target {
			to = version
		}
	}
	if from == nil || to == nil {
		return nil, runtime.NewNotRegisteredErrForKind("kermo", target.WithKind(k.Kind))
	}
	if from == to {
		return obj, nil
	}
	in := obj.DeepCopyObject().(Object)
	if loose, ok := in.(*unstructured.Unstructured); ok && from.form.protobuf {
		in = from.New()
		if err := runtime.DefaultUnstructuredConverter.FromUnstructured(loose.Object, in); err != nil {
			return nil, err
		}
	}
	out, err := from.Convert(context.Background(), in, to)
	if err != nil {
		return nil, err
	}
	out.GetObjectKind().SetGroupVersionKind(to.GVK())
	return out, nil
}

// object decodes an entry in this kind's version.
func (k *Kind) object(ctx context.Context, entry *watchcache.Entry) (Object, error) {
	stored, err := k.collection.Decode(entry)
	if err != nil {
		return nil, err
	}
	return k.fromStored(ctx, stored)
}

// isCached reports whether an entry's bytes are in this kind's version.
func (k *Kind) isCached(entry *watchcache.Entry) bool {
	return k.StoredAs == nil || k.form.jsonHead != nil && bytes.HasPrefix(entry.Wire, k.form.jsonHead)
}

// message returns an entry's bytes in this kind's version.
func (k *Kind) message(ctx context.Context, entry *watchcache.Entry) ([]byte, error) {
	if k.isCached(entry) {
		return entry.Wire, nil
	}
	obj, err := k.object(ctx, entry)
	if err != nil {
		return nil, err
	}
	return k.form.marshal(obj)
}

func (k *Kind) messages(ctx context.Context, entries []*watchcache.Entry) ([][]byte, error) {
	if k.StoredAs != nil && k.StoredAs.FromAll != nil {
		return k.messagesInBatches(ctx, entries)
	}
	messages := make([][]byte, len(entries))
	for i, entry := range entries {
		var err error
		if messages[i], err = k.message(ctx, entry); err != nil {
			return nil, err
		}
	}
	return messages, nil
}

// batchBytes of stored objects are converted in one call, and are all that is held decoded.
const batchBytes = 1 << 20

func (k *Kind) messagesInBatches(ctx context.Context, entries []*watchcache.Entry) ([][]byte, error) {
	messages := make([][]byte, len(entries))
	for next := 0; next < len(entries); {
		var places []int
		var batch []Object
		for size := 0; next < len(entries) && size < batchBytes; next++ {
			entry := entries[next]
			if k.isCached(entry) {
				messages[next] = entry.Wire
				continue
			}
			stored, err := k.collection.Decode(entry)
			if err != nil {
				return nil, err
			}
			places, batch, size = append(places, next), append(batch, stored), size+len(entry.Wire)
		}
		converted, err := k.StoredAs.FromAll(ctx, batch)
		for i := 0; err == nil && i < len(places); i++ {
			messages[places[i]], err = k.form.marshal(converted[i])
		}
		if err != nil {
			return nil, err
		}
	}
	return messages, nil
}
