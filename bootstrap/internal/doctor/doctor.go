package doctor

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"kermo.dev/bootstrap/internal/why"
)

// A Report is what `-o json` prints. Fields may be added to it, but not changed.
type Report struct {
	Server string `json:"server"`
	// Healthy is false if a finding is a Fault.
	Healthy    bool      `json:"healthy"`
	Components []Row     `json:"components"`
	Overview   []Fact    `json:"overview"`
	Findings   []Finding `json:"findings"`
	// Notes say what was not looked at.
	Notes []string `json:"notes,omitempty"`
}

// A Row sums up the components of one kind.
type Row struct {
	Kind     string   `json:"kind"`
	Up       int      `json:"up"`
	Total    int      `json:"total"`
	Leader   string   `json:"leader,omitempty"`
	Versions []string `json:"versions,omitempty"`
}

// A Fact is the state of one subject, good or bad.
type Fact struct {
	Subject string `json:"subject"`
	State   string `json:"state"`
}

// Severity says how much a finding matters.
type Severity string

// A Fault is the cluster's own, and harms it now. A Warning is a workload's, or will harm it later.
const (
	Fault   Severity = "fault"
	Warning Severity = "warning"
)

// A Finding is one thing that is wrong, with its evidence and the next step.
type Finding struct {
	Severity Severity `json:"severity"`
	why.Cause
}

type exam struct {
	*Snapshot
	report Report
}

// Examine judges a snapshot. Faults come first, and among them the causes before their effects.
func Examine(s *Snapshot) Report {
	e := &exam{s, Report{Server: s.Server, Components: []Row{}, Overview: []Fact{}, Findings: []Finding{}, Notes: slices.Clone(s.Notes)}}
	checks := []func(){e.certificates, e.hostKubelet, e.nodes, e.etcd, e.components, e.unreachable}
	if s.APIError == nil {
		checks = append(checks, e.leaders, e.skew, e.backups, e.requests, e.clients, e.webhooks, e.aggregated, e.queues, e.pods, e.services, e.namespaces, e.proxies)
	}
	for _, check := range checks {
		check()
	}
	for _, resource := range slices.Sorted(maps.Keys(s.Unread)) {
		e.find(Warning, "Unread", "the "+resource+" could not be listed, so they were not checked", "Run doctor as an administrator.", s.Unread[resource].Error())
	}
	slices.SortStableFunc(e.report.Findings, func(a, b Finding) int { return strings.Compare(string(a.Severity), string(b.Severity)) })
	e.report.Healthy = len(e.report.Findings) == 0 || e.report.Findings[0].Severity != Fault
	return e.report
}

func (e *exam) find(severity Severity, reason, summary, next string, evidence ...string) {
	evidence = slices.DeleteFunc(slices.Clone(evidence), func(line string) bool { return line == "" })
	e.adopt(severity, why.Cause{Reason: reason, Summary: summary, Next: next, Evidence: evidence})
}

func (e *exam) adopt(severity Severity, causes ...why.Cause) {
	for _, c := range causes {
		e.report.Findings = append(e.report.Findings, Finding{severity, c})
	}
}

func (e *exam) state(subject, format string, args ...any) {
	e.report.Overview = append(e.report.Overview, Fact{subject, fmt.Sprintf(format, args...)})
}

// Text is the report for people.
func (r Report) Text() string {
	const shown = 12
	var out strings.Builder
	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	if len(r.Components) > 0 {
		fmt.Fprintln(table, "COMPONENT\tUP\tLEADER\tVERSION")
		for _, row := range r.Components {
			up := fmt.Sprintf("%d/%d", row.Up, row.Total)
			if row.Total == 0 { // only its lease was seen
				up = "?"
			}
			fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", row.Kind, up, why.Printable(row.Leader), why.Printable(why.Some(row.Versions)))
		}
		fmt.Fprintln(table)
	}
	for _, fact := range r.Overview {
		fmt.Fprintf(table, "%s\t%s\n", fact.Subject, why.Printable(fact.State))
	}
	_ = table.Flush() // a strings.Builder takes every write
	faults := 0
	for i, f := range r.Findings {
		if f.Severity == Fault {
			faults++
		}
		if i < shown {
			out.WriteString("\n" + f.Text(strings.ToUpper(string(f.Severity))))
		}
	}
	if more := len(r.Findings) - shown; more > 0 {
		fmt.Fprintf(&out, "\n-o json lists %d more.\n", more)
	}
	out.WriteString("\n")
	for _, note := range r.Notes {
		fmt.Fprintf(&out, "Note: %s.\n", why.Printable(note))
	}
	if len(r.Findings) == 0 {
		out.WriteString("Nothing was found wrong.\n")
	} else {
		fmt.Fprintf(&out, "Faults: %d. Warnings: %d.\n", faults, len(r.Findings)-faults)
	}
	return out.String()
}
