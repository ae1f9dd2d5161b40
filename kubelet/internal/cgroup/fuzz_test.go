package cgroup

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// A statistic is found by its whole key, and one that is missing is zero.
func FuzzStatistics(f *testing.F) {
	f.Add("anon 1\ninactive_file 2\nfile_mapped 3", uint64(4096))
	f.Add("max\nfile", uint64(0))
	f.Fuzz(func(t *testing.T, others string, n uint64) {
		fields := strings.Fields(others)
		if got := after(fields, "file"); slices.Contains(fields, "file") {
			return
		} else if got != 0 {
			t.Errorf("a missing key gives %d", got)
		}
		keyed, alone := after(strings.Fields(fmt.Sprintf("%s\nfile %d\n", others, n)), "file"), after(strings.Fields(fmt.Sprintln(n, others)), "")
		if keyed != n || alone != n {
			t.Errorf("got %d and %d, want %d", keyed, alone, n)
		}
	})
}
