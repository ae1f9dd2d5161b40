package nodeinfo

import (
	"strings"
	"testing"
)

// A list that is taken has at most one range of each family, each without host bits.
func FuzzRanges(f *testing.F) {
	for _, seed := range []string{"", "10.244.1.1/16, fd00::/48", "10.0.0.0/8,10.1.0.0/16", "::ffff:10.0.0.0/104,", "fe80::%eth0/64"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		ranges, err := ParseClusterCIDR(text)
		if err != nil {
			return
		}
		seen := map[int]bool{}
		for _, r := range ranges {
			if !r.IsValid() || r != r.Masked() || seen[r.Addr().BitLen()] {
				t.Errorf("it takes %v", ranges)
			}
			seen[r.Addr().BitLen()] = true
		}
		if len(ranges) != strings.Count(text, "/") {
			t.Errorf("it keeps only %v", ranges)
		}
	})
}
