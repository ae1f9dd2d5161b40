package encryption

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

const everyMethod = `apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- resources: [secrets]
  providers:
  - aesgcm: {keys: [{name: a, secret: YSBrZXkgZm9yIGEgdGVzdA==}]}
  - aescbc: {keys: [{name: a, secret: YSBrZXkgZm9yIGEgdGVzdA==}]}
  - secretbox: {keys: [{name: a, secret: YSBrZXkgZm9yIGEgdGVzdGEga2V5IGZvciBhIHRlc3Q=}]}
  - identity: {}
`

// A damaged value never passes for plain text, and whatever is sealed opens again.
func FuzzStoredValues(f *testing.F) {
	path := filepath.Join(f.TempDir(), "encryption.yaml")
	if err := os.WriteFile(path, []byte(everyMethod), 0o600); err != nil {
		f.Fatal(err)
	}
	keys, err := Load(f.Context(), &Options{file: path}, zap.NewNop())
	if err != nil {
		f.Fatal(err)
	}
	secrets := keys.For(schema.GroupResource{Resource: "secrets"})
	for _, method := range []string{"aesgcm", "aescbc", "secretbox", "kms"} {
		for _, size := range []int{0, 16, 48} {
			f.Add(append([]byte(sealedPrefix+method+":v1:a:"), make([]byte, size)...))
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		plain, stale, err := secrets.Open(t.Context(), "key", data)
		if err == nil && (!stale || bytes.Equal(plain, data) == bytes.HasPrefix(data, []byte(sealedPrefix))) {
			t.Errorf("it opens as %q, stale: %t", plain, stale)
		}
		sealed, err := secrets.Seal(t.Context(), "key", data)
		if err != nil {
			t.Fatal(err)
		}
		if plain, stale, err = secrets.Open(t.Context(), "key", sealed); err != nil || stale || !bytes.Equal(plain, data) {
			t.Errorf("it comes back as %q, %t, %v", plain, stale, err)
		}
	})
}
