package keeper

import "testing"

// A window's ends are compared as text, so they must come out in one form.
func FuzzWindow(f *testing.F) {
	f.Add("23:00 - 4:00")
	f.Fuzz(func(t *testing.T, text string) {
		var w, again Window
		if w.Set(text) != nil {
			return
		}
		if err := again.Set(w.from + "-" + w.until); err != nil || again != w || len(w.from) != len("15:04") || len(w.until) != len("15:04") {
			t.Errorf("%+v comes back as %+v, %v", w, again, err)
		}
	})
}
