package service

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"
)

// No file gives a variable that exec would refuse, and a value that kermoadm has quoted comes back whole.
func FuzzEnvironmentFile(f *testing.F) {
	f.Add("# A=1\r\n; B=2\r\nC = '--v=2'\r\n=3\nD=\x00\nE=\"", `--a="b" --c='d'`)
	f.Add("LAST=first", `http://domain\user:pa$$@proxy:3128`)
	f.Fuzz(func(t *testing.T, text, value string) {
		variables := parseEnvironment(fmt.Sprintf("%s\nLAST=%q\n", text, value))
		for name, value := range variables {
			if name == "" || strings.ContainsAny(name, "=#; ") || strings.ContainsRune(name+value, 0) {
				t.Errorf("it sets %q to %q", name, value)
			}
		}
		printable := utf8.ValidString(value) && !strings.ContainsFunc(value, func(r rune) bool { return !strconv.IsPrint(r) })
		if printable && variables["LAST"] != value {
			t.Errorf("%q became %q", value, variables["LAST"])
		}
	})
}
