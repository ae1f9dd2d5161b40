package drain

import (
	"fmt"
	"strings"
	"testing"
)

// A counter is found by its name, whatever other protocols' lines say.
func FuzzCounter(f *testing.F) {
	f.Add("Ip: Forwarding PassiveOpens\nIp: 1 2\n", int64(7))
	f.Add("Tcp: A B PassiveOpens\nTcp: 1\nTcp:", int64(-1))
	f.Fuzz(func(t *testing.T, others string, n int64) {
		got := counter(fmt.Sprintf("%s\nTcp: ActiveOpens PassiveOpens InSegs\nTcp: 1 %d 3\n", others, n), "Tcp:", "PassiveOpens")
		if got != n && !strings.Contains(others, "Tcp:") {
			t.Errorf("got %d, want %d", got, n)
		}
	})
}
