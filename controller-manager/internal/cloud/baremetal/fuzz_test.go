package baremetal

import "testing"

func FuzzPoolRange(f *testing.F) {
	for _, seed := range []string{"192.0.2.0/24", "192.0.2.7 - 192.0.2.9", "2001:db8::/120"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if s, err := parseSpan(text); err == nil && (s.first.BitLen() != s.last.BitLen() || s.last.Less(s.first) || s.first.Zone()+s.last.Zone() != "") {
			t.Errorf("it is taken for %v to %v", s.first, s.last)
		}
	})
}
