package machine

import (
	"fmt"
	"net"
	"slices"
	"testing"
)

// No text upsets a reader of /proc, and each finds its number beside lines that it does not know.
func FuzzProc(f *testing.F) {
	f.Add("MemTotal:\nMemFree: x kB\nHugePages_Total: 0", uint32(16384))
	f.Add("cpu0 1 2 3\n0.1 0.2 0.3 4", uint32(0))
	f.Add("fd000000000000000000000000000001 02 80 00 a2 eth0\nfd000000000000000000000000000002 02 40 00 80 eth0\n", uint32(1))
	f.Fuzz(func(t *testing.T, text string, small uint32) {
		n := uint64(small)
		parseCPUNanos(text)
		parseTasks(text)
		if got := parseMemory(fmt.Sprintf("%s\nMemTotal:   %d kB\n", text, n)).Total; got != n*1024 {
			t.Errorf("%d kB are %d bytes", n, got)
		}
		if got := parseCPUNanos(fmt.Sprintf("cpu  %d 1 2 400 500 3 4 600 700 800\n%s", n, text)); got != (n+10)*1e7 {
			t.Errorf("%d ticks are %d ns", n+10, got)
		}
		if got := parseTasks(fmt.Sprintf("0.10 0.20 0.30 2/%d %s", n, text)); got != n {
			t.Errorf("%d tasks are %d", n, got)
		}
		all := []net.IP{net.ParseIP("fd00::1"), net.ParseIP("fd00::2")}
		if got := avoidDeprecated(all[0], all, text); !slices.ContainsFunc(all, got.Equal) {
			t.Errorf("it chooses %v", got)
		}
	})
}
