package authn

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-jose/go-jose/v4"
	"go.uber.org/zap"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// localIssuer answers in the caller's goroutine, so that a fake clock can skip the keys' lifetime.
// While it has no key, it serves its description and hangs on the keys.
type localIssuer struct {
	key     atomic.Pointer[jose.JSONWebKey]
	fetches atomic.Int32
}

func (i *localIssuer) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	if r.URL.Path != "/keys" {
		fmt.Fprint(w, `{"issuer": "https://issuer.test", "jwks_uri": "https://issuer.test/keys"}`)
		return w.Result(), nil
	}
	i.fetches.Add(1)
	key := i.key.Load()
	if key == nil {
		<-r.Context().Done()
		return nil, r.Context().Err()
	}
	fmt.Fprintf(w, `{"keys": [{"kty": "of the future"}, %s]}`, must(key.Public().MarshalJSON()))
	return w.Result(), nil
}

func signedBy(id string) (*jose.JSONWebKey, *jose.JSONWebSignature) {
	key := &jose.JSONWebKey{Key: must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)), KeyID: id}
	signer := must(jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: key}, nil))
	return key, must(jose.ParseSignedCompact(must(must(signer.Sign([]byte("{}"))).CompactSerialize()), []jose.SignatureAlgorithm{jose.ES256}))
}

func TestKnownKeysServeWithoutWaitingUntilAFetchReplacesThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		issuer := new(localIssuer)
		keys := must(newKeySet(keySource{issuer: "https://issuer.test"}, zap.NewNop()))
		keys.client.Transport = issuer
		expect := func(when string, token *jose.JSONWebSignature, want error, longest time.Duration) {
			start := time.Now()
			if _, err := keys.verify(t.Context(), token); !errors.Is(err, want) || time.Since(start) > longest {
				t.Errorf("%s: got %v after %v, want %v within %v", when, err, time.Since(start), want, longest)
			}
		}
		first, old := signedBy("first")
		second, fresh := signedBy("second")
		_, forged := signedBy("first")
		issuer.key.Store(first)
		expect("at first", old, nil, 0)

		var forgers sync.WaitGroup
		for range 50 {
			forgers.Go(func() { expect("a forgery", forged, errSignature, fetchPause) })
		}
		if forgers.Wait(); issuer.fetches.Load() != 2 {
			t.Errorf("the keys were fetched %d times", issuer.fetches.Load())
		}

		issuer.key.Store(nil)
		time.Sleep(2 * keySetLifetime)
		expect("while the keys hang", old, nil, 0)
		expect("an unknown key meanwhile", fresh, ErrUndecided, providerTimeout)
		expect("after the fetch has failed", old, nil, 0)

		issuer.key.Store(second)
		time.Sleep(2 * outageRetry)
		expect("the token that starts the next fetch", old, nil, 0)
		synctest.Wait()
		expect("the new key", fresh, nil, 0)
		expect("the withdrawn key", old, errSignature, fetchPause)
	})
}
