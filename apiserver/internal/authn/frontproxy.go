package authn

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"k8s.io/apiserver/pkg/authentication/user"
)

// frontProxy believes the identity headers of a proxy that has a certificate from its own CA.
type frontProxy struct {
	ca                                                   *authority // nil if not configured
	allowedNames                                         []string
	nameHeaders, uidHeaders, groupHeaders, extraPrefixes []string
}

func (p *frontProxy) authenticate(r *http.Request) (Identity, error) {
	if p.ca == nil {
		return Identity{}, nil
	}
	name := firstHeader(r.Header, p.nameHeaders)
	if name == "" {
		return Identity{}, nil
	}
	proxy := p.ca.verify(r)
	if proxy.err != nil {
		return Identity{}, proxy.err
	}
	if proxyName := proxy.identity.User.GetName(); len(p.allowedNames) > 0 && !slices.Contains(p.allowedNames, proxyName) {
		return Identity{}, fmt.Errorf("the front proxy %q is not in --requestheader-allowed-names", proxyName)
	}
	u := &user.DefaultInfo{Name: name, UID: firstHeader(r.Header, p.uidHeaders), Extra: ExtraFromHeaders(r.Header, p.extraPrefixes...)}
	for _, header := range p.groupHeaders {
		for _, group := range r.Header.Values(header) {
			if group != "" {
				u.Groups = append(u.Groups, group)
			}
		}
	}
	return Identity{User: authenticated(u), certificates: proxy.identity.certificates}, nil
}

func firstHeader(header http.Header, names []string) string {
	for _, name := range names {
		if value := header.Get(name); value != "" {
			return value
		}
	}
	return ""
}

func hasPrefixFold(s, prefix string) bool {
	return len(s) >= len(prefix) && strings.EqualFold(s[:len(prefix)], prefix)
}

// ExtraFromHeaders collects a user's extra values from the headers with one of the prefixes.
func ExtraFromHeaders(header http.Header, prefixes ...string) map[string][]string {
	extra := map[string][]string{}
	for _, prefix := range prefixes {
		for name, values := range header {
			if !hasPrefixFold(name, prefix) {
				continue
			}
			key := strings.ToLower(name[len(prefix):])
			if unescaped, err := url.PathUnescape(key); err == nil {
				key = unescaped
			}
			extra[key] = append(extra[key], values...)
		}
	}
	return extra
}

// removeHeaders also removes the customary headers, which an aggregated server may believe though we do not.
func (p *frontProxy) removeHeaders(header http.Header) {
	for name := range header {
		is := func(configured string) bool { return strings.EqualFold(name, configured) }
		if name == "X-Remote-User" || name == "X-Remote-Group" || name == "X-Remote-Uid" || strings.HasPrefix(name, "X-Remote-Extra-") ||
			slices.ContainsFunc(p.nameHeaders, is) || slices.ContainsFunc(p.uidHeaders, is) || slices.ContainsFunc(p.groupHeaders, is) ||
			slices.ContainsFunc(p.extraPrefixes, func(prefix string) bool { return hasPrefixFold(name, prefix) }) {
			delete(header, name)
		}
	}
}

// Trust says whom this server believes, in the keys of the ConfigMap from which the other daemons and
// aggregated servers learn to believe the same. Each value is PEM or a JSON list.
func (a *Authenticator) Trust() map[string]string {
	data := map[string]string{}
	if a.clientCA != nil {
		data["client-ca-file"] = string(a.clientCA.bundle.Get().pem)
	}
	if p := a.frontProxy; p.ca != nil {
		list := func(values []string) string {
			encoded, _ := json.Marshal(append([]string{}, values...)) // strings always encode
			return string(encoded)
		}
		data["requestheader-client-ca-file"] = string(p.ca.bundle.Get().pem)
		data["requestheader-allowed-names"] = list(p.allowedNames)
		data["requestheader-username-headers"] = list(p.nameHeaders)
		data["requestheader-group-headers"] = list(p.groupHeaders)
		data["requestheader-extra-headers-prefix"] = list(p.extraPrefixes)
		if len(p.uidHeaders) > 0 {
			data["requestheader-uid-headers"] = list(p.uidHeaders)
		}
	}
	return data
}
