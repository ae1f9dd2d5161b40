package encryption

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/singleflight"
	"google.golang.org/protobuf/proto"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apiserver/pkg/storage/value"
	aestransformer "k8s.io/apiserver/pkg/storage/value/encrypt/aes"
	envelope "k8s.io/apiserver/pkg/storage/value/encrypt/envelope/kmsv2/v2"
	kmsapi "k8s.io/kms/apis/v2"
)

const (
	statusPeriod = 10 * time.Second
	retryPeriod  = time.Second
	// Writes go on for this long after the plugin last confirmed its key.
	seedLifetime = 3 * time.Minute
	seedCacheTTL = 24 * time.Hour
	seedSize     = 32
)

// kms is one KMS v2 plugin. It is asked once for each seed, from which every value derives its own key.
type kms struct {
	kmsAddress
	client kmsapi.KeyManagementServiceClient
	stop   context.CancelFunc

	refreshing sync.Mutex
	current    atomic.Pointer[seed]
	failure    atomic.Pointer[error] // of the latest refresh
	known      *cache.Expiring       // transformers by the hash of their sealed seed
	opening    singleflight.Group
}

// A seed is what new values are sealed with.
type seed struct {
	value.Transformer
	keyID       string
	sealed      []byte
	annotations map[string][]byte
	confirmed   time.Time
}

func (k *kms) run(ctx context.Context, log *zap.Logger) {
	for failing := false; ctx.Err() == nil; {
		err := k.refresh(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			log.Error("the KMS plugin is not healthy", zap.Error(err))
		}
		pause := statusPeriod
		if failing = err != nil; failing {
			pause = retryPeriod
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
}

// refresh confirms the plugin's key, and makes a new seed if that has been rotated.
func (k *kms) refresh(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, k.timeout)
	defer cancel()
	k.refreshing.Lock()
	defer k.refreshing.Unlock()
	defer func() {
		if err != nil {
			err = fmt.Errorf("KMS plugin %q: %w", k.name, err)
		}
		k.failure.Store(new(err))
	}()
	status, err := k.client.Status(ctx, &kmsapi.StatusRequest{})
	if err != nil {
		return err
	}
	if status.Healthz != "ok" || status.KeyId == "" || status.Version != "v2" && status.Version != "v2beta1" {
		return fmt.Errorf("it reports the health %q, the version %q and the key %q", status.Healthz, status.Version, status.KeyId)
	}
	next := k.current.Load()
	if next == nil || next.keyID != status.KeyId {
		if next, err = k.newSeed(ctx, status.KeyId); err != nil {
			return err
		}
	}
	confirmed := *next
	confirmed.confirmed = time.Now()
	k.current.Store(&confirmed)
	return nil
}

func (k *kms) newSeed(ctx context.Context, keyID string) (*seed, error) {
	secret, err := aestransformer.GenerateKey(seedSize)
	if err != nil {
		return nil, err
	}
	reply, err := k.client.Encrypt(ctx, &kmsapi.EncryptRequest{Plaintext: secret, Uid: string(uuid.NewUUID())})
	if err != nil {
		return nil, err
	}
	if reply.KeyId != keyID || len(reply.Ciphertext) == 0 {
		return nil, fmt.Errorf("it reports the key %q, but encrypted with %q", keyID, reply.KeyId)
	}
	transformer, err := aestransformer.NewHKDFExtendedNonceGCMTransformer(secret)
	if err != nil {
		return nil, err
	}
	s := &seed{Transformer: transformer, keyID: keyID, sealed: reply.Ciphertext, annotations: reply.Annotations}
	name, err := seedName(s.wrap(nil))
	k.known.Set(name, transformer, seedCacheTTL)
	return s, err
}

func (s *seed) wrap(data []byte) *envelope.EncryptedObject {
	return &envelope.EncryptedObject{
		EncryptedData: data, KeyID: s.keyID, EncryptedDEKSource: s.sealed, Annotations: s.annotations,
		EncryptedDEKSourceType: envelope.EncryptedDEKSourceType_HKDF_SHA256_XNONCE_AES_GCM_SEED,
	}
}

// seedName identifies all that the plugin would be told to open the value's seed.
func seedName(obj *envelope.EncryptedObject) (string, error) {
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(&envelope.EncryptedObject{
		KeyID: obj.KeyID, EncryptedDEKSource: obj.EncryptedDEKSource, Annotations: obj.Annotations, EncryptedDEKSourceType: obj.EncryptedDEKSourceType,
	})
	sum := sha256.Sum256(encoded)
	return string(sum[:]), err
}

func (k *kms) TransformToStorage(ctx context.Context, plain []byte, key value.Context) ([]byte, error) {
	s := k.current.Load()
	if s == nil || time.Since(s.confirmed) > seedLifetime {
		if err := k.refresh(ctx); err != nil {
			return nil, err
		}
		s = k.current.Load()
	}
	data, err := s.TransformToStorage(ctx, plain, key)
	if err != nil {
		return nil, err
	}
	return proto.Marshal(s.wrap(data))
}

func (k *kms) TransformFromStorage(ctx context.Context, stored []byte, key value.Context) ([]byte, bool, error) {
	var obj envelope.EncryptedObject
	if err := proto.Unmarshal(stored, &obj); err != nil {
		return nil, false, err
	}
	transformer, err := k.openSeed(ctx, &obj)
	if err != nil {
		return nil, false, fmt.Errorf("asking for the key %q: %w", obj.KeyID, err)
	}
	plain, _, err := transformer.TransformFromStorage(ctx, obj.EncryptedData, key)
	current := k.current.Load()
	return plain, current == nil || current.keyID != obj.KeyID, err
}

func (k *kms) openSeed(ctx context.Context, obj *envelope.EncryptedObject) (value.Transformer, error) {
	name, err := seedName(obj)
	if err != nil {
		return nil, err
	}
	if transformer, ok := k.known.Get(name); ok {
		return transformer.(value.Transformer), nil
	}
	opened, err, _ := k.opening.Do(name, func() (any, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), k.timeout)
		defer cancel()
		reply, err := k.client.Decrypt(ctx, &kmsapi.DecryptRequest{
			Ciphertext: obj.EncryptedDEKSource, KeyId: obj.KeyID, Annotations: obj.Annotations, Uid: string(uuid.NewUUID()),
		})
		if err != nil {
			return nil, err
		}
		if obj.EncryptedDEKSourceType == envelope.EncryptedDEKSourceType_AES_GCM_KEY { // written before 1.29
			return newGCM(reply.Plaintext)
		}
		return aestransformer.NewHKDFExtendedNonceGCMTransformer(reply.Plaintext)
	})
	if err != nil {
		return nil, err
	}
	k.known.Set(name, opened, seedCacheTTL)
	return opened.(value.Transformer), nil
}

// Healthy returns an error while a KMS plugin of the configuration does not work.
func (k *Keys) Healthy() error { return healthOf(*k.rules.Get()) }

func healthOf(rules []rule) (err error) {
	for plugin := range pluginsOf(rules) {
		if failure := plugin.failure.Load(); failure != nil {
			err = errors.Join(err, *failure)
		} else {
			err = errors.Join(err, plugin.refresh(context.Background()))
		}
	}
	return err
}
