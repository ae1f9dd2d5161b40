package authz

import "testing"

func FuzzABAC(f *testing.F) {
	f.Add(`{"apiVersion":"` + abacVersion + `","kind":"Policy","spec":{"user":"*","resource":"pods","readonly":true}}`)
	f.Fuzz(func(t *testing.T, line string) {
		if policy, err := parseABAC(line); err == nil && (policy.User == "*" || policy.Group == "*") {
			t.Errorf("a wildcard would let anonymous callers in: %+v", policy)
		}
	})
}
