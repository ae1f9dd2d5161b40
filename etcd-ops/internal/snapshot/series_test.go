package snapshot

import (
	"slices"
	"testing"
	"time"
)

func TestRetentionSparesTheGoodOneAndWhatItDidNotName(t *testing.T) {
	now := time.Date(2026, 5, 1, 12, 0, 0, 0, time.UTC)
	name := func(hours int) string { return NameAt(now.Add(time.Duration(hours) * time.Hour)) }
	var all []Stored
	for _, n := range []string{name(-1), name(-3), "before-upgrade.db", name(900), name(-2)} {
		s, _ := Describe(n, n, now.Add(-100*time.Hour), 1)
		all = append(all, s)
	}
	for _, test := range []struct {
		keep int
		good string
		want []string
	}{
		{1, name(-1), []string{name(-3), name(-2)}},
		{2, name(-1), []string{name(-3)}},
		{3, name(-1), nil},
		{1, name(-3), []string{name(-2), name(-1)}},
	} {
		var got []string
		for _, s := range Expired(all, test.keep, test.good, now) {
			got = append(got, s.Name)
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("keeping %d with %s good: got %v, want %v", test.keep, test.good, got, test.want)
		}
	}
}
