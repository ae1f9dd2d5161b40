// Package encryption protects values in etcd as an EncryptionConfiguration says, in upstream's formats.
//
// A value begins with a prefix that names its provider and key. The first provider of a resource seals,
// and any of them opens. A value that none can open is an error, never an absent object.
package encryption

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage/value"

	"kermo.dev/apiserver/internal/reload"
	"kermo.dev/apiserver/internal/store"
)

const sealedPrefix = "k8s:enc:"

// A provider is one key of one method. That of identity has no prefix and no transformer.
type provider struct {
	prefix string
	value.Transformer
}

// A rule gives the providers of some resources, which may be wildcards.
type rule struct {
	resource  schema.GroupResource
	providers []provider
}

func (r rule) covers(resource schema.GroupResource) bool {
	return r.resource == resource || r.resource.Resource == "*" && (r.resource.Group == "*" || r.resource.Group == resource.Group)
}

var plaintextOnly = []provider{{}}

// Keys is a loaded configuration.
type Keys struct {
	rules *reload.Value[[]rule]
	kms   *kmsPool
}

// For returns the transformer of a resource. It follows reloads of the configuration.
func (k *Keys) For(resource schema.GroupResource) store.Transformer { return transformer{k, resource} }

type transformer struct {
	keys     *Keys
	resource schema.GroupResource
}

func (t transformer) providers() []provider {
	for _, r := range *t.keys.rules.Get() {
		if r.covers(t.resource) {
			return r.providers
		}
	}
	return plaintextOnly
}

func (t transformer) Seal(ctx context.Context, key string, plain []byte) ([]byte, error) {
	first := t.providers()[0]
	if first.Transformer == nil {
		return plain, nil
	}
	sealed, err := first.TransformToStorage(ctx, plain, value.DefaultContext(key))
	if err != nil {
		return nil, fmt.Errorf("cannot encrypt %s with %s: %w", key, first.prefix, err)
	}
	return append([]byte(first.prefix), sealed...), nil
}

func (t transformer) Open(ctx context.Context, key string, stored []byte) (plain []byte, stale bool, _ error) {
	var failures error
	for i, p := range t.providers() {
		if p.Transformer == nil {
			if !bytes.HasPrefix(stored, []byte(sealedPrefix)) {
				return stored, i > 0, nil
			}
		} else if sealed, ok := bytes.CutPrefix(stored, []byte(p.prefix)); ok {
			plain, stale, err := p.TransformFromStorage(ctx, sealed, value.DefaultContext(key))
			if err == nil {
				return plain, stale || i > 0, nil
			}
			failures = errors.Join(failures, err) // another key may have the same name
		}
	}
	if failures == nil {
		failures = fmt.Errorf("the encryption configuration has no such provider for %s", t.resource)
	}
	return nil, false, fmt.Errorf("cannot decrypt %s, which was written with %s: %w", key, describe(stored), failures)
}

// describe names the provider and the key of a stored value.
func describe(stored []byte) string {
	parts := bytes.SplitN(stored, []byte(":"), 6)
	if !bytes.HasPrefix(stored, []byte(sealedPrefix)) || len(parts) < 6 {
		return "the identity provider"
	}
	return fmt.Sprintf("the %s key %q", parts[2], parts[4])
}
