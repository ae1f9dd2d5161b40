// Package nft keeps one nftables table equal to the sum of the parts that it was given.
//
// Invariants:
//  1. Each Commit is one transaction: packets meet the old rules or the new ones, never a mix or neither.
//  2. The first Commit, and any after a failure, replaces the whole table. The others send only what changed.
//  3. Nothing is removed when the process ends.
//
// The kernel makes one exception to the first. A table that was just replaced runs its rules for a moment longer, beside
// the new one, with its maps empty and its sets full. So a rule that stops what a map did not let through must take its
// verdict from a map too.
package nft

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"kermo.dev/proxy/internal/command"
	"kermo.dev/proxy/internal/ledger"
)

// A Set is a named set or map. A name always goes with the same Spec.
type Set struct {
	Name, Spec string
	Map        bool
	// Learned marks a set that packets fill. Its elements are carried over when the table is replaced.
	Learned bool
}

// A Chain is a base chain if it has a Hook, such as "type nat hook output priority -100".
type Chain struct {
	Name, Hook string
	Rules      []string
}

// An Element belongs to a set, or with a Value to a map.
type Element struct{ Set, Key, Value string }

// A Part is what one owner needs in the table. Parts may share objects, if they agree on their content.
type Part struct {
	Sets     []Set
	Chains   []Chain
	Elements []Element
}

type (
	chainBody  struct{ hook, rules string }
	elementKey struct{ set, key string }
)

// A Table is not safe for concurrent use.
type Table struct {
	family, name string
	sets         ledger.Ledger[string, Set]
	chains       ledger.Ledger[string, chainBody]
	elements     ledger.Ledger[elementKey, string]

	loaded bool // the kernel has what the ledgers last settled on
	// The ruleset generations at which the rules and the elements were last known to be ours.
	rulesGood, elementsGood uint32
}

// NewTable returns an empty table of the family "ip", "ip6" or "inet". It does not touch the kernel.
func NewTable(family, name string) *Table { return &Table{family: family, name: name} }

func (t *Table) String() string { return t.family + " " + t.name }

// Add wants p in the table.
func (t *Table) Add(p Part) {
	for _, s := range p.Sets {
		t.sets.Hold(s.Name, s)
	}
	for _, c := range p.Chains {
		t.chains.Hold(c.Name, chainBody{c.Hook, strings.Join(c.Rules, "\n")})
	}
	for _, e := range p.Elements {
		t.elements.Hold(elementKey{e.Set, e.Key}, e.Value)
	}
}

// Remove undoes an Add of an equal part.
func (t *Table) Remove(p Part) {
	for _, s := range p.Sets {
		t.sets.Release(s.Name)
	}
	for _, c := range p.Chains {
		t.chains.Release(c.Name)
	}
	for _, e := range p.Elements {
		t.elements.Release(elementKey{e.Set, e.Key})
	}
}

// Commit brings the kernel up to date. After an error, the next Commit replaces the table.
func (t *Table) Commit(ctx context.Context) error {
	var err error
	if t.loaded {
		err = t.update(ctx)
	} else {
		err = t.replace(ctx)
	}
	t.loaded = err == nil
	if err != nil {
		return fmt.Errorf("writing nftables table %s: %w", t, err)
	}
	t.sets.Settle()
	t.chains.Settle()
	t.elements.Settle()
	return nil
}

func (t *Table) update(ctx context.Context) error {
	script := t.script(false)
	if len(script) == 0 {
		return nil
	}
	if err := run(ctx, script); err != nil {
		return err
	}
	// If ours was the only transaction since the last check, there is nothing new to check.
	if now, err := generation(); err == nil {
		for _, good := range []*uint32{&t.rulesGood, &t.elementsGood} {
			if *good+1 == now {
				*good = now
			}
		}
	}
	return nil
}

func (t *Table) replace(ctx context.Context) error {
	script := t.script(true)
	if learned := t.learned(ctx); learned != "" {
		// What was learned may not fit any more, as after another version's run. The rules matter more.
		if run(ctx, append(script, learned...)) == nil {
			return nil
		}
	}
	return run(ctx, script)
}

// learned returns commands that put back the present elements of the learned sets.
func (t *Table) learned(ctx context.Context) (script string) {
	for name, set := range t.sets.All() {
		if !set.Learned {
			continue
		}
		if n, err := t.countElements(name); err != nil || n == 0 {
			continue
		}
		listing, err := command.Run(ctx, nil, "nft", "list", "set", t.family, t.name, name)
		_, rest, found := strings.Cut(listing, "elements = {")
		if err == nil && found {
			elements, _, _ := strings.Cut(rest, "}")
			script += fmt.Sprintf("add element %s %s {%s}\n", t, name, elements)
		}
	}
	return script
}

func run(ctx context.Context, script []byte) error {
	_, err := command.Run(ctx, script, "nft", "-f", "-")
	return err
}

// Delete removes a table from the kernel, if it is there. It needs no nft program if it is not.
func Delete(ctx context.Context, family, name string) error {
	t := NewTable(family, name)
	if !t.exists() {
		return nil
	}
	return run(ctx, fmt.Appendf(nil, "add table %s\ndelete table %[1]s\n", t))
}

// Available returns an error that names what is missing if nftables cannot be used on this host.
func Available() error {
	if !command.Exists("nft") {
		return errors.New("the nft program is not on the PATH: install nftables 1.0.6 or later")
	}
	if _, err := generation(); err != nil {
		return fmt.Errorf("the kernel does not answer for nftables, which takes the nf_tables module and CAP_NET_ADMIN: %w", err)
	}
	return nil
}
