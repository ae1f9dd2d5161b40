package stats

import (
	"fmt"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A pod may name its own links. Whatever the other lines say, eth0's gives the pod's counters.
func FuzzInterfaces(f *testing.F) {
	f.Add("Inter-|   Receive |  Transmit\n face |bytes packets\n    lo: 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16\nnet1: 1 2", uint64(1<<40))
	f.Fuzz(func(t *testing.T, others string, n uint64) {
		s := parseInterfaces(fmt.Sprintf("%s\n  eth0:%d 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15\n", others, n), metav1.Time{})
		if s.Name != "eth0" || *s.RxBytes != n || *s.RxErrors != 2 || *s.TxBytes != 8 || *s.TxErrors != 10 {
			t.Errorf("got %+v", s.InterfaceStats)
		}
	})
}
