package why

import (
	"strings"
	"testing"
)

// A target that is taken has one name, a namespace only if its kind has, and reads the same when written out.
func FuzzTarget(f *testing.F) {
	for _, seed := range []string{"pod/a", "Deployments.apps/a.b", "no/a", "pod/a/b", "/a", "pod/", "."} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		target, err := ParseTarget(text, "ns")
		if err != nil {
			return
		}
		again, err := ParseTarget(target.Kind.Resource+"/"+target.Name, "ns")
		if err != nil || again.Kind.Name != target.Kind.Name || target.Name == "" || !strings.HasSuffix(text, "/"+target.Name) ||
			strings.Count(text, "/") != 1 || target.Kind.Namespaced != (target.Namespace == "ns") {
			t.Errorf("it is the %s %q in %q (error %v)", target.Kind.Name, target.Name, target.Namespace, err)
		}
	})
}
