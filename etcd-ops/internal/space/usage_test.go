package space

import "testing"

func TestKeysAreCountedUnderKubectlsNames(t *testing.T) {
	for key, want := range map[string]string{
		"/registry/pods/default/web.1":                   "pods",
		"/registry/minions/w1":                           "nodes",
		"/registry/services/specs/default/web":           "services",
		"/registry/services/endpoints/default/web":       "endpoints",
		"/registry/cert-manager.io/certificates/ns/name": "certificates.cert-manager.io",
		"/calico/ipam/x":                                 "(other) calico",
		"compact_rev_key":                                "(other)",
	} {
		if got := typeOf(key); got != want {
			t.Errorf("%s: got %q, want %q", key, got, want)
		}
	}
}
