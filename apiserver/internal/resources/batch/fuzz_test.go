package batch

import (
	"testing"

	"kermo.dev/apiserver/internal/resources/check"
)

// A list is either reported, or gives rising spans below completions.
func FuzzIndexes(f *testing.F) {
	f.Add("1,3-5", int32(6))
	f.Add("0-2147483646,-1", int32(2147483647))
	f.Fuzz(func(t *testing.T, text string, completions int32) {
		var spans []span
		found := check.Run(func(f check.Field) { spans = parseIndexes(f, text, completions) })
		if refused := len(found.Errors) > 0; text != "" && refused != (len(spans) == 0) {
			t.Errorf("got %v and %v", spans, found.Errors)
		}
		previous := int32(-1)
		for _, s := range spans {
			if s.first <= previous || s.last < s.first || s.last >= completions {
				t.Errorf("got %v", spans)
			}
			previous = s.last
		}
	})
}
