package explain

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"kermo.dev/scheduler/internal/place"
)

const (
	maxListed = 10 // nodes shown one by one; beyond that they are grouped by reason
	closest   = 3
)

// Text is the answer for people.
func (a *Answer) Text() string {
	split := slices.IndexFunc(a.Nodes, func(j place.Judgement) bool { return !j.Fits })
	if split < 0 {
		split = len(a.Nodes)
	}
	fitting, failing := a.Nodes[:split], a.Nodes[split:]
	var out strings.Builder
	a.writeHeadline(&out, len(fitting))
	if len(fitting) > 0 && a.Obstacles == nil {
		a.writeScores(&out, fitting)
	}
	if len(failing) > maxListed {
		writeGroups(&out, failing)
	} else if len(failing) > 0 {
		writeFailures(&out, failing)
	}
	if len(fitting) == 0 && len(failing) > 0 {
		writeClosest(&out, failing[:min(closest, len(failing))])
	}
	if p := a.Preemption; p != nil && p.Victims == nil {
		fmt.Fprintf(&out, "\nIt will fit on %s once the pods that are terminating there are gone.\n", p.Node)
	} else if p != nil {
		fmt.Fprintf(&out, "\nPreemption can make room on %s by evicting %s.\n", p.Node, strings.Join(p.Victims, ", "))
	}
	for _, note := range a.Notes {
		fmt.Fprintf(&out, "\nNote: %s.\n", note)
	}
	return out.String()
}

func (a *Answer) writeHeadline(out *strings.Builder, fitting int) {
	pod := "Pod " + a.Namespace + "/" + a.Name
	switch {
	case a.BoundTo != "":
		fmt.Fprintf(out, "%s is bound to %s. Scheduled again now, it would fit on %d of %d nodes.\n", pod, a.BoundTo, fitting, len(a.Nodes))
	case a.Obstacles != nil:
		fmt.Fprintf(out, "%s cannot be scheduled on any node:\n", pod)
	default:
		fmt.Fprintf(out, "%s fits on %d of %d nodes.\n", pod, fitting, len(a.Nodes))
	}
	for _, obstacle := range a.Obstacles {
		fmt.Fprintf(out, "  - %s\n", obstacle)
	}
}

// writeScores prints a row for each plugin, and a column for each of the best nodes and the pod's own.
func (a *Answer) writeScores(out *strings.Builder, fitting []place.Judgement) {
	const columns = 5
	var shown []place.Judgement
	for i, j := range fitting {
		if i < columns || j.Node == a.BoundTo {
			shown = append(shown, j)
		}
	}
	fmt.Fprint(out, "\nWeighted scores, the best node first:\n")
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	row := func(name string, cell func(place.Judgement) any) {
		fmt.Fprintf(table, "  %s", name)
		for _, j := range shown {
			fmt.Fprintf(table, "\t%v", cell(j))
		}
		fmt.Fprintln(table)
	}
	row("PLUGIN", func(j place.Judgement) any { return j.Node })
	for _, plugin := range slices.Sorted(maps.Keys(shown[0].Scores)) {
		row(plugin, func(j place.Judgement) any { return j.Scores[plugin] })
	}
	row("Total", func(j place.Judgement) any { return j.Total })
	_ = table.Flush() // a strings.Builder takes every write
}

func writeFailures(out *strings.Builder, failing []place.Judgement) {
	fmt.Fprint(out, "\nNodes that do not fit:\n")
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, j := range failing {
		node := j.Node
		for _, f := range j.Findings {
			fmt.Fprintf(table, "  %s\t%s\t%s\n", node, f.Plugin, f.Detail)
			node = ""
		}
	}
	_ = table.Flush() // a strings.Builder takes every write
}

func writeGroups(out *strings.Builder, failing []place.Judgement) {
	type group struct {
		summary, example string
		nodes            int
		last             string
	}
	groups := map[string]*group{}
	for _, j := range failing {
		for _, f := range j.Findings {
			if groups[f.Summary] == nil {
				groups[f.Summary] = &group{summary: f.Summary, example: j.Node + ": " + f.Detail}
			}
			if g := groups[f.Summary]; g.last != j.Node {
				g.nodes, g.last = g.nodes+1, j.Node
			}
		}
	}
	fmt.Fprintf(out, "\n%d nodes do not fit. By reason, of which a node can have several (-o json lists every node):\n", len(failing))
	for _, g := range slices.SortedFunc(maps.Values(groups), func(x, y *group) int {
		return cmp.Or(cmp.Compare(y.nodes, x.nodes), strings.Compare(x.summary, y.summary))
	}) {
		fmt.Fprintf(out, "%7d %s\n        such as %s\n", g.nodes, g.summary, g.example)
	}
}

func writeClosest(out *strings.Builder, nodes []place.Judgement) {
	fmt.Fprint(out, "\nThe closest nodes, and what would make the pod fit there:\n")
	for _, j := range nodes {
		fmt.Fprintf(out, "  %s\n", j.Node)
		for _, f := range j.Findings {
			fmt.Fprintf(out, "    - %s\n", f.Remedy)
		}
	}
}
