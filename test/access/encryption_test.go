package access

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	kmsapi "k8s.io/kms/apis/v2"

	"kermo.dev/test/internal/harness"
)

// keyService is a KMS v2 plugin whose keys derive from their IDs.
type keyService struct {
	kmsapi.UnimplementedKeyManagementServiceServer
	current  atomic.Pointer[string]
	encrypts atomic.Int32
	provider string // its entry in an EncryptionConfiguration
}

func startKeyService(t *testing.T) *keyService {
	socket := filepath.Join(t.TempDir(), "kms")
	k := &keyService{provider: fmt.Sprintf("{kms: {apiVersion: v2, name: vault, endpoint: 'unix://%s'}}", socket)}
	k.current.Store(new("key-1"))
	server, listener := grpc.NewServer(), do(net.Listen("unix", socket)).must(t)
	kmsapi.RegisterKeyManagementServiceServer(server, k)
	go server.Serve(listener) //nolint:errcheck // it ends with Stop
	t.Cleanup(server.Stop)
	return k
}

func cipherOf(id string) (cipher.AEAD, error) {
	key := sha256.Sum256([]byte(id))
	block, err := aes.NewCipher(key[:])
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

func (k *keyService) Status(context.Context, *kmsapi.StatusRequest) (*kmsapi.StatusResponse, error) {
	return &kmsapi.StatusResponse{Version: "v2", Healthz: "ok", KeyId: *k.current.Load()}, nil
}

func (k *keyService) Encrypt(_ context.Context, r *kmsapi.EncryptRequest) (*kmsapi.EncryptResponse, error) {
	k.encrypts.Add(1)
	id := *k.current.Load()
	aead, err := cipherOf(id)
	if err != nil {
		return nil, err
	}
	note := []byte("bound to the ciphertext")
	return &kmsapi.EncryptResponse{KeyId: id, Ciphertext: aead.Seal(nil, nil, r.Plaintext, note), Annotations: map[string][]byte{"note.example.com": note}}, nil
}

func (k *keyService) Decrypt(_ context.Context, r *kmsapi.DecryptRequest) (*kmsapi.DecryptResponse, error) {
	aead, err := cipherOf(r.KeyId)
	if err != nil {
		return nil, err
	}
	plain, err := aead.Open(nil, nil, r.Ciphertext, r.Annotations["note.example.com"])
	return &kmsapi.DecryptResponse{Plaintext: plain}, err
}

func keyProvider(method, name string) string {
	key := sha256.Sum256([]byte(name))
	return fmt.Sprintf("{%s: {keys: [{name: %s, secret: %s}]}}", method, name, base64.StdEncoding.EncodeToString(key[:]))
}

func encryptionConfig(providers ...string) string {
	return "{apiVersion: apiserver.config.k8s.io/v1, kind: EncryptionConfiguration, resources: [{resources: [secrets], providers: [" + strings.Join(providers, ", ") + "]}]}"
}

func storedSecret(t *testing.T, c *harness.Cluster, name string) string {
	etcd := do(clientv3.New(clientv3.Config{Endpoints: []string{c.Etcd.URL}, TLS: c.EtcdTLS(t)})).must(t)
	defer etcd.Close()
	return string(do(etcd.Get(ctx, "/registry/secrets/default/"+name)).must(t).Kvs[0].Value)
}

func newSecret(name string) *corev1.Secret {
	return &corev1.Secret{ObjectMeta: named(name), Data: map[string][]byte{"password": []byte("hunter2")}}
}

func TestKeysRotateThroughEveryProvider(t *testing.T) {
	t.Parallel()
	providers := []string{"{identity: {}}"}
	file := tempFile(t, "encryption.yaml", "%s", encryptionConfig(providers...))
	c := start(t, harness.Kermo, "--encryption-provider-config="+file, "--encryption-provider-config-automatic-reload")
	secrets := c.Client(t).CoreV1().Secrets("default")
	do(secrets.Create(ctx, newSecret("s"), create)).must(t)

	kms := startKeyService(t)
	for _, step := range []struct{ provider, prefix string }{
		{keyProvider("aescbc", "a"), "k8s:enc:aescbc:v1:a:"},
		{keyProvider("aesgcm", "b"), "k8s:enc:aesgcm:v1:b:"},
		{keyProvider("secretbox", "c"), "k8s:enc:secretbox:v1:c:"},
		{kms.provider, "k8s:enc:kms:v2:vault:"},
	} {
		providers = []string{step.provider, providers[0]}
		harness.WriteFile(t, file, encryptionConfig(providers...))
		// The documented way to rotate: write every object back unchanged.
		harness.Eventually(t, "the Secret is rewritten with "+step.prefix, func() error {
			do(secrets.Update(ctx, do(secrets.Get(ctx, "s", get)).must(t), update)).must(t)
			stored := storedSecret(t, c, "s")
			return holds(strings.HasPrefix(stored, step.prefix) && !strings.Contains(stored, "hunter2"), "it is %.30q", stored)
		})
	}
	for i := range 5 {
		do(secrets.Create(ctx, newSecret(fmt.Sprint("more", i)), create)).must(t)
	}
	equal(t, "calls to the plugin", kms.encrypts.Load(), 1)

	kms.current.Store(new("key-2"))
	harness.WriteFile(t, file, encryptionConfig(kms.provider))
	c.Restart(t)
	secret := do(secrets.Get(ctx, "s", get)).must(t)
	equal(t, "data", string(secret.Data["password"]), "hunter2")
	do(secrets.Update(ctx, secret, update)).must(t)
	if !strings.Contains(storedSecret(t, c, "s"), "key-2") {
		t.Error("the Secret was not rewritten under the plugin's new key")
	}
}

func TestWhatCannotBeDecryptedIsAnErrorThatNamesItsKey(t *testing.T) {
	t.Parallel()
	file := tempFile(t, "encryption.yaml", "%s", encryptionConfig(keyProvider("aesgcm", "lost")))
	c := start(t, harness.Kermo, "--encryption-provider-config="+file)
	core := c.Client(t).CoreV1()
	do(core.Secrets("default").Create(ctx, newSecret("s"), create)).must(t)

	harness.WriteFile(t, file, encryptionConfig(keyProvider("aesgcm", "other"), "{identity: {}}"))
	c.Restart(t)
	do(core.Secrets("default").Get(ctx, "s", get)).fails(t, 500, "/registry/secrets/default/s", `aesgcm key "lost"`)
	do(core.Secrets("").List(ctx, list)).fails(t, 500, "/registry/secrets/default/s")
	do(core.ConfigMaps("").List(ctx, list)).must(t)
}
