package iptables

import (
	"strings"
	"testing"
)

// What is found gets deleted, and other programs write to the same tables: it must be in the listing, and a proxy's.
func FuzzSaved(f *testing.F) {
	f.Add("*nat\n:KUBE-SERVICES - [0:0]\n:KUBE-KUBELET-CANARY - [0:0]\n-A OUTPUT -m comment --comment \"a b\" -j KUBE-SERVICES\n-A KUBE-SERVICES -j RETURN\nCOMMIT\n")
	f.Add("-A INPUT -m comment --comment KUBE-SVC-mine\n-A INPUT -j LOG --log-prefix KUBE-SERVICES\n")
	f.Fuzz(func(t *testing.T, listing string) {
		found := parseSaved(listing)
		for _, chain := range found.chains {
			if !strings.HasPrefix(chain, "KUBE-") || !strings.Contains(listing, ":"+chain) {
				t.Errorf("it would delete the chain %q", chain)
			}
		}
		for _, jump := range found.jumps {
			leads := strings.Contains(" "+jump.text, " -j KUBE-") || strings.Contains(" "+jump.text, " -g KUBE-")
			if !leads || !strings.Contains(listing, "-A "+jump.chain+" "+jump.text) {
				t.Errorf("it would delete the rule %q", jump)
			}
		}
	})
}
