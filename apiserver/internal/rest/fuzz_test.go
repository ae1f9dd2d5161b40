package rest

import (
	"encoding/base64"
	"encoding/json"
	"strconv"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"kermo.dev/apiserver/internal/budget"
)

func FuzzYAMLBody(f *testing.F) {
	f.Add([]byte("a: &a [x, {1: 2}]\nb: [*a, *a]\nb: {<<: {c: .5}}\n"))
	f.Fuzz(func(t *testing.T, body []byte) {
		// Escaping can make six bytes of one.
		if converted, _, err := YAMLToJSON(t.Context(), new(budget.Claim), body); err == nil && (!json.Valid(converted) || len(converted) > 6*MaxBodyBytes) {
			t.Errorf("it became %d bytes: %.200s", len(converted), converted)
		}
	})
}

// A token that is taken means the same when it is given out again, and a resourceVersion is never negative.
func FuzzListPositions(f *testing.F) {
	f.Add([]byte(`{"v":"meta.k8s.io/v1","rv":7,"start":"/a/b\u0000"}`), "4611686018427387903")
	f.Add([]byte(`{"v":"meta.k8s.io/v1","rv":-1,"start":"a"}`), "-1")
	f.Fuzz(func(t *testing.T, decoded []byte, version string) {
		if token, err := parseContinue(base64.RawURLEncoding.EncodeToString(decoded)); err == nil {
			again, err := parseContinue(continueToken{Revision: token.Revision, Start: "/" + token.Start}.String())
			if err != nil || again != token {
				t.Errorf("%+v comes back as %+v, %v", token, again, err)
			}
		} else if !apierrors.IsBadRequest(err) {
			t.Errorf("the token is refused with %v", err)
		}
		if revision, err := parseRevision(version); err == nil && strings.TrimLeft(version, "0") != strings.TrimLeft(strconv.FormatInt(revision, 10), "0") || revision < 0 {
			t.Errorf("%q is taken for %d", version, revision)
		}
	})
}
