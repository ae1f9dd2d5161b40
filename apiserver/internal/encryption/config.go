package encryption

import (
	"context"
	"crypto/aes"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/apis/apiserver"
	"k8s.io/apiserver/pkg/apis/apiserver/validation"
	"k8s.io/apiserver/pkg/storage/value"
	aestransformer "k8s.io/apiserver/pkg/storage/value/encrypt/aes"
	"k8s.io/apiserver/pkg/storage/value/encrypt/secretbox"

	"kermo.dev/apiserver/internal/reload"
	"kermo.dev/apiserver/internal/serverconfig"
)

// Options are the --encryption-provider-* flags.
type Options struct {
	file   string
	reload bool
}

// AddFlags registers the flags.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	flags.StringVar(&o.file, "encryption-provider-config", "", "EncryptionConfiguration file: which resources are encrypted in etcd, and how")
	flags.BoolVar(&o.reload, "encryption-provider-config-automatic-reload", false, "take up changes to that file without a restart")
}

// Load reads the configuration. It returns nil if there is none. KMS plugins are polled until ctx ends.
func Load(ctx context.Context, o *Options, log *zap.Logger) (*Keys, error) {
	if o.file == "" {
		return nil, nil
	}
	k := &Keys{kms: &kmsPool{ctx: ctx, log: log, plugins: map[kmsAddress]*kms{}}}
	load := func() (*[]rule, error) { return k.loadRules(o) }
	var err error
	if o.reload {
		k.rules, err = reload.Watch(ctx, log, load, o.file)
		return k, err
	}
	rules, err := load()
	k.rules = reload.Fixed(rules)
	return k, err
}

func (k *Keys) loadRules(o *Options) (*[]rule, error) {
	config, err := serverconfig.Load[apiserver.EncryptionConfiguration](o.file)
	if err != nil {
		return nil, err
	}
	// Only the field and the rule are shown: the library's message may quote a key.
	if errs := validation.ValidateEncryptionConfiguration(config, o.reload); len(errs) > 0 {
		return nil, fmt.Errorf("%s: %s: %s: %s", o.file, errs[0].Field, errs[0].Type, errs[0].Detail)
	}
	var rules []rule
	for _, entry := range config.Resources {
		var providers []provider
		for _, p := range entry.Providers {
			more, err := k.providersOf(p)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", o.file, err)
			}
			providers = append(providers, more...)
		}
		for _, name := range entry.Resources {
			resource := schema.ParseGroupResource(name)
			if i := slices.IndexFunc(rules, func(r rule) bool { return r.resource == resource }); i >= 0 {
				rules[i].providers = slices.Concat(rules[i].providers, providers)
			} else if i := slices.IndexFunc(rules, func(r rule) bool { return r.covers(resource) }); i >= 0 {
				return nil, fmt.Errorf("%s: %q has no effect after %q: put it first", o.file, name, rules[i].resource)
			} else {
				rules = append(rules, rule{resource, providers})
			}
		}
	}
	// Switching to a plugin that is down would fail every write, so such a reload is put off.
	if k.rules != nil {
		if err := healthOf(rules); err != nil {
			return nil, fmt.Errorf("%s: %w", o.file, err)
		}
	}
	k.kms.keepOnly(rules)
	return &rules, nil
}

func (k *Keys) providersOf(p apiserver.ProviderConfiguration) ([]provider, error) {
	switch {
	case p.AESGCM != nil:
		return keyed("aesgcm", p.AESGCM.Keys, newGCM)
	case p.AESCBC != nil:
		return keyed("aescbc", p.AESCBC.Keys, func(key []byte) (value.Transformer, error) {
			block, err := aes.NewCipher(key)
			return cbc{aestransformer.NewCBCTransformer(block)}, err
		})
	case p.Secretbox != nil: // validation has seen to the key's length
		return keyed("secretbox", p.Secretbox.Keys, func(key []byte) (value.Transformer, error) {
			return secretbox.NewSecretboxTransformer([32]byte(key)), nil
		})
	case p.KMS != nil && p.KMS.APIVersion != "v2":
		return nil, errors.New("only KMS plugins with apiVersion v2 are supported")
	case p.KMS != nil:
		plugin, err := k.kms.connect(kmsAddress{p.KMS.Name, p.KMS.Endpoint, p.KMS.Timeout.Duration})
		return []provider{{sealedPrefix + "kms:v2:" + p.KMS.Name + ":", plugin}}, err
	}
	return plaintextOnly, nil
}

func keyed(method string, keys []apiserver.Key, build func([]byte) (value.Transformer, error)) (providers []provider, _ error) {
	for _, key := range keys {
		var transformer value.Transformer
		secret, err := base64.StdEncoding.DecodeString(key.Secret)
		if err == nil {
			transformer, err = build(secret)
		}
		if err != nil {
			return nil, fmt.Errorf("the %s key %q: %w", method, key.Name, err)
		}
		providers = append(providers, provider{strings.Join([]string{sealedPrefix + method, "v1", key.Name, ""}, ":"), transformer})
	}
	return providers, nil
}

func newGCM(key []byte) (value.Transformer, error) {
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return aestransformer.NewGCMTransformer(block)
}

// cbc refuses a value that ends after its initialization vector, on which the library panics.
type cbc struct{ value.Transformer }

func (c cbc) TransformFromStorage(ctx context.Context, data []byte, about value.Context) ([]byte, bool, error) {
	if len(data) < 2*aes.BlockSize {
		return nil, false, errors.New("the value is cut short")
	}
	return c.Transformer.TransformFromStorage(ctx, data, about)
}
