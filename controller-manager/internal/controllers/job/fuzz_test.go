package job

import (
	"maps"
	"testing"
)

func FuzzIndexes(f *testing.F) {
	f.Add("1,3-5,7,8,90-2000000000")
	f.Fuzz(func(t *testing.T, text string) {
		set := parseIndexes(text, 100)
		if again := parseIndexes(set.String(), 100); len(set) > 100 || !maps.Equal(set, again) {
			t.Errorf("%v comes back as %v", set, again)
		}
	})
}
