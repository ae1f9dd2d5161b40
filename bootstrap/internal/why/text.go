package why

import (
	"fmt"
	"strings"
	"unicode"
)

// Text is the answer for people.
func (a Answer) Text() string {
	var out strings.Builder
	fmt.Fprintf(&out, "%s %s %s.", a.Kind, strings.TrimPrefix(a.Namespace+"/"+a.Name, "/"), Printable(a.State))
	if len(a.Causes) == 0 {
		out.WriteString(" Nothing was found wrong.")
	}
	out.WriteString("\n")
	for _, c := range a.Causes {
		out.WriteString("\n" + c.Text("Cause"))
	}
	for _, note := range a.Notes {
		fmt.Fprintf(&out, "\nNote: %s.\n", Printable(note))
	}
	return out.String()
}

// Text words a cause under a label.
func (c Cause) Text(label string) string {
	var out strings.Builder
	section := func(name string, lines ...string) {
		for _, line := range lines {
			fmt.Fprintf(&out, "  %-9s %s\n", name, Printable(line))
			name = ""
		}
	}
	fmt.Fprintf(&out, "%s: %s", label, Printable(c.Summary))
	if c.Others > 0 {
		fmt.Fprintf(&out, " (%d more like it)", c.Others)
	}
	out.WriteString("\n")
	section("Trail:", c.Trail...)
	section("Evidence:", c.Evidence...)
	section("Next:", c.Next)
	return out.String()
}

// Printable makes one bounded line of a text. Logs and events are written by any tenant, and must not
// steer an administrator's terminal.
func Printable(text string) string {
	const longest = 600
	if len(text) > longest {
		text = strings.ToValidUTF8(text[:longest], "") + "..."
	}
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
}
