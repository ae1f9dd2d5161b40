package logs

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func appendTo(t *testing.T, path, text string) {
	f, err := os.OpenFile(path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	if _, err := f.WriteString(text); err != nil {
		t.Fatal(err)
	}
}

func TestOptionsSelectFromALog(t *testing.T) {
	path := filepath.Join(t.TempDir(), "0.log")
	appendTo(t, path, "2026-01-01T00:00:01Z stdout F one\n2026-01-01T00:00:02.5Z stderr P tw\n2026-01-01T00:00:02.6Z stderr F o\n"+
		"2026-01-01T00:00:03Z stdout F \n2026-01-01T00:00:04Z stdout F four\n2026-01-01T00:00:05Z std")
	for want, opts := range map[string]Options{
		"one\ntwo\n\nfour\n":                   {Tail: 100},
		"\nfour\n":                             {Tail: 2},
		"":                                     {Tail: 0},
		"one\nt":                               {Tail: -1, LimitBytes: 5},
		"two\n\nfour\n":                        {Tail: -1, Since: time.Date(2026, 1, 1, 0, 0, 2, 0, time.UTC)},
		"2026-01-01T00:00:02.500000000Z two\n": {Tail: 4, Timestamps: true, LimitBytes: 35},
	} {
		var got strings.Builder
		if err := Copy(t.Context(), &got, path, opts); err != nil || got.String() != want {
			t.Errorf("%+v: got %q, %v, want %q", opts, got.String(), err, want)
		}
	}
}

func TestFollowingLosesNothingToRotation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "0.log")
		line := func(text string) string { return "2026-01-01T00:00:01Z stdout F " + text + "\n" }
		appendTo(t, path, line("start"))
		want, polls := "start\n", 0
		var got strings.Builder
		err := Copy(t.Context(), &got, path, Options{Tail: -1, Follow: func() bool {
			time.Sleep(time.Second)
			appendTo(t, path, line("before"))
			if err := Rotate(path, 1, 3, func() error { appendTo(t, path, line("after")); return nil }); err != nil {
				t.Fatal(err)
			}
			want, polls = want+"before\nafter\n", polls+1
			return polls < 5
		}})
		if err != nil || got.String() != want {
			t.Errorf("got %q, %v, want %q", got.String(), err, want)
		}
		if old := rotated(path); len(old) != 2 || !strings.HasSuffix(old[0], ".gz") || strings.HasSuffix(old[1], ".gz") {
			t.Errorf("beside the log there is %v, want one compressed file and one plain", old)
		}
	})
}
