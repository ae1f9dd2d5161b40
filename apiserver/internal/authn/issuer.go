package authn

import (
	"encoding/json"
	"net/http"
	"net/url"
	"slices"

	"github.com/go-jose/go-jose/v4"

	"kermo.dev/apiserver/internal/request"
)

const keySetPath = "/openid/v1/jwks"

// ServeIssuer answers the two paths from which others learn to verify our tokens, and hands every
// other request to next. The key set is announced at --service-account-jwks-uri, or else at address.
func (a *Accounts) ServeIssuer(address string, next http.Handler) http.Handler {
	issuer, keySetURL := a.options.issuers[0], a.options.keySetURL
	if parsed, err := url.Parse(issuer); err != nil || parsed.Scheme != "https" {
		return next // OpenID Connect cannot describe such an issuer
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/.well-known/openid-configuration", "/.well-known/openid-configuration/":
			location := keySetURL
			if location == "" {
				location = "https://" + address + keySetPath
			}
			serveDocument(w, r, "application/json", a.describeIssuer(location))
		case keySetPath, keySetPath + "/":
			serveDocument(w, r, "application/jwk-set+json", jose.JSONWebKeySet{Keys: a.keys.Get().public})
		default:
			next.ServeHTTP(w, r)
		}
	})
}

type issuerDocument struct {
	Issuer        string   `json:"issuer"`
	KeySet        string   `json:"jwks_uri"`
	ResponseTypes []string `json:"response_types_supported"`
	SubjectTypes  []string `json:"subject_types_supported"`
	Algorithms    []string `json:"id_token_signing_alg_values_supported"`
}

func (a *Accounts) describeIssuer(keySetURL string) issuerDocument {
	var algorithms []string
	for _, key := range a.keys.Get().public {
		algorithms = append(algorithms, key.Algorithm)
	}
	slices.Sort(algorithms)
	return issuerDocument{a.options.issuers[0], keySetURL, []string{"id_token"}, []string{"public"}, slices.Compact(algorithms)}
}

func serveDocument[T any](w http.ResponseWriter, r *http.Request, contentType string, document T) {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		request.Fail(w, r, request.Error(http.StatusMethodNotAllowed, "MethodNotAllowed", "this document can only be read"))
		return
	}
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("Cache-Control", "public, max-age=3600")
	_ = json.NewEncoder(w).Encode(document) // fails only when the client is gone
}
