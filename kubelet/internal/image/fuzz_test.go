package image

import (
	"slices"
	"strings"
	"testing"
)

// Whoever can write a Secret chooses these. One that is refused adds nothing, and a credential without a pattern stays with its host.
func FuzzKeyring(f *testing.F) {
	f.Add(`{"auths": {"https://registry.example/v2/team": {"auth": "YTpi"}, "*.example": {"username": "a"}, "[::1]:1": {}}}`, "registry.example/team/app")
	f.Add(`{"auths": {"a.example": {"auth": "YTpi"}, "b.example": {"auth": "YTpi"}, "c.example": {"auth": "YQ"}}}`, "a.example/app")
	f.Add(`{"auths": {"registry.example.org": {}, "example": {}, "": null, "\\": {}}}`, "[::1]:1/app")
	f.Fuzz(func(t *testing.T, config, image string) {
		var k keyring
		if err := k.add([]byte(config)); err != nil && len(k) > 0 {
			t.Errorf("it keeps %d credentials despite: %v", len(k), err)
		}
		if found := k.lookUp(image); len(found) > len(k) {
			t.Errorf("it finds %d credentials among %d", len(found), len(k))
		}
		sent := k.lookUp("registry.example/app")
		for _, l := range k {
			if slices.Contains(sent, l.auth) && l.host != "registry.example" && !strings.ContainsAny(l.host, `*?\`) {
				t.Errorf("registry.example gets the credential for %q", l.host)
			}
		}
	})
}
