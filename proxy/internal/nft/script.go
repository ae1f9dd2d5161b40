package nft

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"

	"kermo.dev/proxy/internal/ledger"
)

// script returns the transaction for nft -f: empty if nothing changed. Whatever is referred to is created
// before, and deleted after, what refers to it.
func (t *Table) script(whole bool) []byte {
	var out bytes.Buffer
	line := func(verb, object, name, rest string) {
		fmt.Fprintf(&out, "%s %s %s %s %s\n", verb, object, t, name, rest)
	}
	if whole {
		fmt.Fprintf(&out, "add table %s\ndelete table %[1]s\nadd table %[1]s\n", t)
	}
	sets := slices.SortedFunc(t.sets.Changes(whole), byName)
	chains := slices.SortedFunc(t.chains.Changes(whole), byName)

	for _, s := range sets {
		switch {
		case s.Is && s.Value.Map:
			line("add", "map", s.Key, "{ "+s.Value.Spec+"; }")
		case s.Is:
			line("add", "set", s.Key, "{ "+s.Value.Spec+"; }")
		}
	}
	for _, c := range chains {
		switch {
		case c.Was:
			line("flush", "chain", c.Key, "")
		case c.Value.hook != "":
			line("add", "chain", c.Key, "{ "+c.Value.hook+"; }")
		default:
			line("add", "chain", c.Key, "")
		}
	}
	for _, c := range chains {
		for rule := range strings.Lines(c.Value.rules) {
			line("add", "rule", c.Key, strings.TrimSuffix(rule, "\n"))
		}
	}

	gone, added := elementLists{}, elementLists{}
	for e := range t.elements.Changes(whole) {
		if e.Was && t.sets.Has(e.Key.set) {
			gone.add(e.Key, "")
		}
		if e.Is {
			added.add(e.Key, e.Value)
		}
	}
	for set, list := range gone {
		line("delete", "element", set, "{ "+list.String()+" }")
	}
	for set, list := range added {
		line("add", "element", set, "{ "+list.String()+" }")
	}

	for _, s := range sets {
		if !s.Is {
			line("delete", "set", s.Key, "")
		}
	}
	for _, c := range chains {
		if !c.Is {
			line("delete", "chain", c.Key, "")
		}
	}
	return out.Bytes()
}

func byName[V comparable](a, b ledger.Change[string, V]) int { return cmp.Compare(a.Key, b.Key) }

// elementLists gathers elements by set: nft reads one long list far faster than many commands.
type elementLists map[string]*strings.Builder

func (l elementLists) add(e elementKey, value string) {
	list := l[e.set]
	if list == nil {
		list = &strings.Builder{}
		l[e.set] = list
	} else {
		list.WriteString(",\n")
	}
	list.WriteString(e.key)
	if value != "" {
		list.WriteString(" : ")
		list.WriteString(value)
	}
}
