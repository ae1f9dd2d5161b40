package faults

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/anishathalye/porcupine"
	corev1 "k8s.io/api/core/v1"
)

// history is what the clients saw, beside what etcd did.
type history struct {
	ops       []op
	stretches []stretch

	truth   []event
	heard   []time.Duration // for each of truth
	written map[string]int  // a value, to its place in truth
	removed map[string]int  // a value, to the place of its register's deletion
}

func newHistory(c *clients, changes []change) *history {
	h := &history{ops: c.ops.all(), stretches: c.stretches.all(), written: map[string]int{}, removed: map[string]int{}}
	values := map[string]string{}
	for _, change := range changes {
		name, ours := strings.CutPrefix(change.key, "configmaps/"+c.namespace+"/")
		if !ours || !slices.Contains(registers, name) {
			continue
		}
		if change.object == nil {
			h.removed[values[name]] = len(h.truth)
		} else {
			values[name] = change.object.(*corev1.ConfigMap).Data["value"]
			h.written[values[name]] = len(h.truth)
		}
		h.truth = append(h.truth, event{change.object == nil, name, version{values[name], change.revision}})
		h.heard = append(h.heard, change.heard)
	}
	return h
}

func (h *history) violations() []string {
	return slices.Concat(h.wrongWrites(), h.wrongLists(), h.wrongWatches(), h.unlinearizable())
}

// tooThin keeps a run in which next to nothing happened from passing.
func (h *history) tooThin() (found []string) {
	const least = 20
	seen := map[string]int{"get": 0, "list": 0, "create": 0, "patch": 0, "update": 0, "delete": 0, "event": 0}
	for _, o := range h.ops {
		if o.decided() {
			seen[o.verb]++
		}
	}
	for _, s := range h.stretches {
		seen["event"] += len(s.events)
	}
	for what, count := range seen {
		if count < least {
			found = append(found, fmt.Sprintf("the history shows too little: %d × %s", count, what))
		}
	}
	return found
}

func (h *history) String() string {
	var answered, events int
	for _, o := range h.ops {
		if o.decided() {
			answered++
		}
	}
	for _, s := range h.stretches {
		events += len(s.events)
	}
	return fmt.Sprintf("%d requests, %d answered, %d changes, %d events in %d watches", len(h.ops), answered, len(h.truth), events, len(h.stretches))
}

// decided reports whether the answer tells what the register held.
func (o op) decided() bool {
	return o.succeeded() || o.code == http.StatusNotFound || o.code == http.StatusConflict
}

// wrongWrites holds each answer to its word: done means stored, once, and refused means not stored.
func (h *history) wrongWrites() (found []string) {
	for _, o := range h.ops {
		at, stored := h.written[o.value]
		refused := o.code/100 == 4 || o.code == http.StatusServiceUnavailable
		switch {
		case o.value == "":
		case o.succeeded() && (!stored || h.truth[at].version != o.got):
			found = append(found, fmt.Sprintf("an acknowledged write is lost: %+v", o))
		case refused && stored:
			found = append(found, fmt.Sprintf("a refused write is stored: %+v", o))
		}
	}
	return found
}

// after returns the place of the first change after a revision.
func (h *history) after(revision int64) int {
	return sort.Search(len(h.truth), func(i int) bool { return h.truth[i].revision > revision })
}

func (h *history) wrongLists() (found []string) {
	for _, o := range h.ops {
		if o.rows == nil {
			continue
		}
		want, settled := map[string]version{}, map[string]bool{}
		for i := h.after(o.revision) - 1; i >= 0 && len(settled) < len(registers); i-- {
			if e := h.truth[i]; !settled[e.name] {
				if settled[e.name] = true; !e.deleted {
					want[e.name] = e.version
				}
			}
		}
		if !maps.Equal(o.rows, want) {
			found = append(found, fmt.Sprintf("a list at revision %d is no snapshot: it has %v, and etcd had %v", o.revision, o.rows, want))
		}
	}
	return found
}

func (h *history) wrongWatches() (found []string) {
	for _, s := range h.stretches {
		if s.to < s.from {
			found = append(found, fmt.Sprintf("a watch went back from revision %d to %d", s.from, s.to))
		} else if want := h.truth[h.after(s.from):h.after(s.to)]; !slices.Equal(s.events, want) {
			same := 0
			for same < min(len(want), len(s.events)) && want[same] == s.events[same] {
				same++
			}
			found = append(found, fmt.Sprintf("a watch from revision %d differs from etcd after %d events: it goes on %.200s, and etcd %.200s",
				s.from, same, fmt.Sprint(s.events[same:]), fmt.Sprint(want[same:])))
		}
	}
	return found
}

// register is the model of one ConfigMap. Its state is the value, "" if absent.
var register = porcupine.Model{
	Init: func() any { return "" },
	Step: func(state, input, _ any) (bool, any) { return step(state.(string), input.(op)) },
}

func step(held string, o op) (legal bool, next string) {
	conditional := o.verb == "update" || o.verb == "delete"
	switch {
	case o.code == http.StatusNotFound:
		return held == "" && o.verb != "create", held
	case o.code == http.StatusConflict:
		return held != "" && (o.verb == "create" || conditional && held != o.expected.value), held
	case o.verb == "get":
		return held == o.got.value, held
	case o.verb == "delete" && !o.succeeded() && held != o.expected.value:
		return true, held // unanswered, and another's delete came first
	case conditional:
		return held == o.expected.value, o.value
	}
	return (held == "") == (o.verb == "create"), o.value
}

// unlinearizable checks each register by itself. A list counts as a read of each.
func (h *history) unlinearizable() (found []string) {
	byRegister := map[string][]porcupine.Operation{}
	add := func(o op) {
		byRegister[o.name] = append(byRegister[o.name], porcupine.Operation{Input: o, Call: int64(o.begin), Return: int64(o.end)})
	}
	for _, o := range h.ops {
		// A write with no telling answer may take effect much later. The ledger says if it did, and by when.
		at, happened := h.written[o.value]
		if o.verb == "delete" {
			at, happened = h.removed[o.expected.value]
		}
		switch {
		case o.rows != nil:
			for _, name := range registers {
				add(op{verb: "get", name: name, begin: o.begin, end: o.end, code: o.code, got: o.rows[name]})
			}
		case o.decided():
			add(o)
		case happened && h.heard[at] > o.begin:
			o.end = h.heard[at]
			add(o)
		}
	}
	for _, name := range registers {
		if verdict := porcupine.CheckOperationsTimeout(register, byRegister[name], time.Minute); verdict != porcupine.Ok {
			found = append(found, fmt.Sprintf("the %d requests on register %s are not linearizable: %s", len(byRegister[name]), name, verdict))
		}
	}
	return found
}
