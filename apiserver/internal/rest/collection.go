package rest

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/store"
	"kermo.dev/apiserver/internal/watchcache"
	"kermo.dev/apiserver/internal/wire"
)

// collection is the objects of one resource, in etcd and in the cache. All its versions share it.
// It is the cache's Codec.
type collection struct {
	*watchcache.Cache
	kind        *Kind // the version that is stored
	transformer store.Transformer
	stop        context.CancelFunc
}

func (r *Registry) startCollection(k *Kind) *collection {
	ctx, stop := context.WithCancel(r.ctx)
	c := &collection{kind: k, stop: stop}
	if r.config.Encryption != nil {
		c.transformer = r.config.Encryption(k.resource())
	}
	store.Label(cmp.Or(k.StoragePrefix, k.Plural)+"/", k.resource().Group, k.Plural)
	c.Cache = watchcache.New(watchcache.Config{
		Store:  cmp.Or(r.config.Overrides[k.resource()], r.config.Store),
		Prefix: cmp.Or(k.StoragePrefix, k.Plural) + "/", Namespaced: k.Namespaced,
		Codec: c, IndexField: k.IndexField, Uncached: k.Uncached, Budget: r.budget, Log: r.config.Log,
	})
	go c.Run(ctx)
	return c
}

// Read implements watchcache.Codec. An object that cannot be read is an error that names its key:
// were it left out, controllers would take it for deleted.
func (c *collection) Read(ctx context.Context, key string, record store.Record) (*watchcache.Entry, Object, error) {
	entry, obj, err := c.read(ctx, key, record)
	if err != nil {
		return nil, nil, apierrors.NewInternalError(fmt.Errorf("cannot read %s from etcd: %w", c.Store.FullKey(record.Key), err))
	}
	return entry, obj, nil
}

func (c *collection) read(ctx context.Context, key string, record store.Record) (_ *watchcache.Entry, obj Object, err error) {
	plain, stale := record.Value, false
	if c.transformer != nil {
		if plain, stale, err = c.transformer.Open(ctx, c.Store.FullKey(record.Key), plain); err != nil {
			return nil, nil, err
		}
	}
	form := c.kind.form
	switch {
	case bytes.HasPrefix(plain, []byte("k8s:enc:")):
		err = fmt.Errorf("it is encrypted, and --encryption-provider-config has no key for it")
	case c.kind.Format != nil:
		obj, err = c.kind.Format.Decode(plain)
	case form.protobuf:
		obj, err = c.unwrap(ctx, plain)
	default:
		obj, _, err = form.fromJSON(plain)
	}
	if err != nil {
		return nil, nil, err
	}
	if _, err := form.normalize(obj); err != nil {
		return nil, nil, err
	}
	if !form.protobuf && !stale { // a write then stores it in today's version, with today's defaults
		today, err := form.marshal(obj)
		stale = err == nil && !bytes.Equal(today, bytes.TrimSpace(plain))
	}
	obj.SetResourceVersion(strconv.FormatInt(record.Revision, 10))
	entry, err := c.entryOf(key, obj)
	if err != nil {
		return nil, nil, err
	}
	entry.Revision, entry.Stale = record.Revision, stale
	return entry, obj, nil
}

// fromStorage decodes a built-in object, which is JSON where --storage-media-type has said so.
func (f *form) fromStorage(data []byte) (Object, error) {
	if wire.IsEnvelope(data) {
		return f.fromEnvelope(data)
	}
	obj, _, err := f.fromJSON(data)
	return obj, err
}

func storedVersion(data []byte) (string, error) {
	if wire.IsEnvelope(data) {
		meta, _, err := wire.Unwrap(data)
		return meta.APIVersion, err
	}
	var meta metav1.TypeMeta
	err := json.Unmarshal(data, &meta)
	return meta.APIVersion, err
}

// unwrap decodes a built-in object from etcd, which an older Kubernetes may have written in an older
// version. Mostly that has the same protobuf. Where it has not, decoding could succeed and be wrong.
func (c *collection) unwrap(ctx context.Context, data []byte) (Object, error) {
	apiVersion, err := storedVersion(data)
	if err != nil {
		return nil, err
	}
	if !slices.Contains(c.kind.Incompatible, apiVersion) {
		return c.kind.form.fromStorage(data)
	}
	for _, version := range c.kind.versions() {
		if version.GroupVersion.String() == apiVersion {
			obj, err := version.form.fromStorage(data)
			if err != nil {
				return nil, err
			}
			version.form.setDefaults(obj)
			return version.toStored(ctx, obj)
		}
	}
	return nil, fmt.Errorf("it is stored as %s, which Kermo cannot read: write it once more through upstream's apiserver", apiVersion)
}

// sealedAsToday reports whether etcd's copy is under the key that a write would use now. The cached
// entry cannot say: keys rotate while it stays the same.
func (c *collection) sealedAsToday(ctx context.Context, key string) (bool, error) {
	if c.transformer == nil {
		return true, nil
	}
	record, _, err := c.Store.Get(ctx, c.Prefix+key)
	if err != nil || record.Revision == 0 {
		return false, err
	}
	_, stale, err := c.transformer.Open(ctx, c.Store.FullKey(record.Key), record.Value)
	return !stale, err
}

func (c *collection) entryOf(key string, obj Object) (*watchcache.Entry, error) {
	message, err := c.kind.form.marshal(obj)
	if err != nil {
		return nil, err
	}
	fields := make(map[string]string, 8)
	if c.kind.ComputedFields != nil {
		if fields, err = c.kind.ComputedFields(obj); err != nil {
			return nil, err
		}
	}
	for name, get := range c.kind.Fields {
		if value := get(obj); value != "" {
			fields[name] = value
		}
	}
	return &watchcache.Entry{Key: key, Wire: message, Labels: watchcache.Pack(obj.GetLabels()), Fields: watchcache.Pack(fields)}, nil
}

// Decode implements watchcache.Codec.
func (c *collection) Decode(entry *watchcache.Entry) (Object, error) {
	return c.kind.form.unmarshal(entry.Wire)
}

// Restamp implements watchcache.Codec.
func (c *collection) Restamp(entry *watchcache.Entry, revision int64) (_ *watchcache.Entry, err error) {
	stamped := *entry
	stamped.Revision = revision
	if c.kind.form.protobuf {
		stamped.Wire, err = wire.WithRevision(entry.Wire, revision)
		return &stamped, err
	}
	obj, err := c.Decode(entry)
	if err != nil {
		return nil, err
	}
	obj.SetResourceVersion(strconv.FormatInt(revision, 10))
	stamped.Wire, err = c.kind.form.marshal(obj)
	return &stamped, err
}

// seal returns what etcd is to hold for a draft and its object.
func (c *collection) seal(ctx context.Context, draft *watchcache.Entry, obj Object) (plain []byte, err error) {
	switch form := c.kind.form; {
	case c.kind.Format != nil:
		if plain, err = c.kind.Format.Encode(obj); err != nil {
			return nil, err
		}
	case form.protobuf:
		plain = form.envelope.Wrap(make([]byte, 0, form.envelope.Size(len(draft.Wire))), draft.Wire)
	default:
		plain = draft.Wire
	}
	if c.transformer == nil {
		return plain, nil
	}
	return c.transformer.Seal(ctx, c.Store.FullKey(c.Prefix+draft.Key), plain)
}
