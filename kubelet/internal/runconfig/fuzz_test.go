package runconfig

import (
	"strings"
	"testing"
)

func FuzzExpand(f *testing.F) {
	f.Add("$(A) $$(A) $(B) $( $")
	f.Fuzz(func(t *testing.T, text string) {
		env := map[string]string{"A": "$(A)"}
		if got := expand(strings.ReplaceAll(text, "$", "$$"), env); got != text {
			t.Errorf("escaped, it comes back as %q", got)
		}
		if got := expand(text, env); len(got) > len(text) {
			t.Errorf("a value was expanded again: %q", got)
		}
	})
}

func FuzzResolvConf(f *testing.F) {
	f.Add("nameserver 192.0.2.1 # a\r\nsearch a. .\noptions ndots:2 ndots:3\n")
	f.Fuzz(func(t *testing.T, text string) {
		config := parseResolvConf(text)
		if words := strings.Join(append(append(config.Servers, config.Searches...), config.Options...), ""); strings.ContainsAny(words, " \r\n#;") {
			t.Errorf("the pod's file would get more than words: %v", config)
		}
	})
}
