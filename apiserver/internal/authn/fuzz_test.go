package authn

import (
	"crypto/sha256"
	"encoding/base64"
	"strings"
	"testing"
)

// No file lets in the empty token or a user without a name.
func FuzzTokenFile(f *testing.F) {
	f.Add("\ufeff# people\r\nsecret,ann,1,\"dev, ops\"\r\nother,bob,,\n,,,\n")
	f.Add(" ,ann,1")
	f.Fuzz(func(t *testing.T, content string) {
		tokens, err := readTokens(t, content)
		if err != nil {
			if !strings.Contains(err.Error(), "tokens.csv") {
				t.Errorf("the error does not name the file: %v", err)
			}
			return
		}
		for hash, u := range *tokens {
			if hash == sha256.Sum256(nil) || strings.TrimSpace(u.Name) == "" {
				t.Errorf("it lets in %+v", u)
			}
		}
	})
}

// Anyone can send these. The issuer comes from the claims alone, and only from a token of three parts.
func FuzzIssuer(f *testing.F) {
	f.Add("header", []byte(`{"iss":"https://a"}`), "signature")
	f.Add("a.b", []byte(`{"iss":"a"}`), "")
	f.Fuzz(func(t *testing.T, header string, claims []byte, signature string) {
		payload := "." + base64.RawURLEncoding.EncodeToString(claims) + "."
		want := unverifiedIssuer(payload)
		if strings.Contains(header+signature, ".") {
			want = ""
		}
		if got := unverifiedIssuer(header + payload + signature); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}
