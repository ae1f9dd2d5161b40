package faults

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"
)

// A probe is one request from a worker, through a Service, to a worker's pod.
type probe struct {
	from, to   string
	begin, end time.Duration
	err        error
}

// A spell is a time in which a host's pods need not serve, nor its requests arrive.
type spell struct {
	host     string
	from, to time.Duration
}

// unexcused judges the probes that no spell touches, and counts them.
func unexcused(probes []probe, harm []spell) (found []string, judged, across int) {
	for _, p := range probes {
		if slices.ContainsFunc(harm, func(s spell) bool { return (s.host == p.from || s.host == p.to) && s.from <= p.end && p.begin <= s.to }) {
			continue
		}
		if judged++; p.from != p.to {
			across++
		}
		if p.err != nil {
			found = append(found, fmt.Sprintf("at %s the healthy %s did not serve %s: %v", epoch.Add(p.begin).Format(time.TimeOnly), p.to, p.from, p.err))
		}
	}
	return found, judged, across
}

func TestOnlyAFaultOnEitherEndExcusesAFailedRequest(t *testing.T) {
	failed := []probe{{"w1", "w2", 20, 21, errors.New("refused")}}
	for harm, want := range map[spell]int{{"w1", 10, 30}: 0, {"w2", 21, 30}: 0, {"w3", 10, 30}: 1, {"w1", 10, 19}: 1, {"w2", 22, 30}: 1} {
		if found, _, _ := unexcused(failed, []spell{harm}); len(found) != want {
			t.Errorf("with %v it finds %q, want %d", harm, found, want)
		}
	}
}
