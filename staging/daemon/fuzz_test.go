package daemon

import (
	"fmt"
	"strings"
	"testing"
)

// The last word on a gate counts, whatever came before it.
func FuzzGates(f *testing.F) {
	f.Add("kube:A=true, B = 0,,A=false", true)
	f.Fuzz(func(t *testing.T, text string, on bool) {
		pairs := strings.Split(text, ",")
		before, err := parseGates(pairs)
		if err != nil {
			return
		}
		for name := range before {
			if after, err := parseGates(append(pairs, fmt.Sprint("kube:", name, "=", on))); err != nil || after[name] != on || len(after) != len(before) {
				t.Errorf("setting %q to %t gives %v, %v", name, on, after, err)
			}
		}
	})
}
