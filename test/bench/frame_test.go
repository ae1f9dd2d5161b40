//go:build bench

// Package bench measures Kermo beside upstream. Each test is one workload, which compare runs on
// both in turn; `-run NAME` picks one. These variables shape a run:
//
//	KERMO_BENCH_SCALE    multiplies the size of every workload (default 1)
//	KERMO_BENCH_ROUNDS   how often each side runs; the median counts (default 3)
//	KERMO_BENCH_ONLY     kermo or upstream, to run one side and compute no ratio
//	KERMO_BENCH_PROFILE  a folder for profiles of Kermo's control plane, whose figures they spoil
//
// A ratio below the required one fails the test, but only at full scale.
package bench

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"text/tabwriter"
	"time"

	"kermo.dev/test/internal/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

// A unit says how to print a value, and whether more is better.
type unit int

const (
	inSeconds unit = iota // less is better; record time.Duration.Seconds()
	inBytes               // less is better
	perSecond             // more is better
)

// A figure is one row of results. required and goal are how many times better than upstream.
type figure struct {
	name           string
	unit           unit
	required, goal float64
}

// A run is one side's turn at a workload. Start every daemon as r.impl.
type run struct {
	impl   harness.Impl
	values map[string]float64
}

// record notes the value of a figure. A workload records each of its figures once.
func (r *run) record(name string, value float64) { r.values[name] = value }

func setting(t testing.TB, name string, standard float64) float64 {
	text := os.Getenv(name)
	if text == "" {
		return standard
	}
	value, err := strconv.ParseFloat(text, 64)
	if err != nil || value <= 0 {
		t.Fatalf("%s is %q, but must be a positive number", name, text)
	}
	return value
}

// scaled returns a workload's size at the chosen scale.
func scaled(t testing.TB, full int) int {
	return max(1, int(float64(full)*setting(t, "KERMO_BENCH_SCALE", 1)))
}

// sides returns the implementations to run.
func sides(t *testing.T) []harness.Impl {
	both := []harness.Impl{harness.Upstream, harness.Kermo}
	if only := harness.Impl(os.Getenv("KERMO_BENCH_ONLY")); slices.Contains(both, only) {
		return []harness.Impl{only}
	} else if only != "" {
		t.Fatalf("KERMO_BENCH_ONLY is %q, but must be kermo or upstream", only)
	}
	return both
}

// compare runs a workload on upstream and on Kermo in turn, and prints the table of its figures.
// Each run is a subtest, so all that it started is gone before the next begins.
func compare(t *testing.T, figures []figure, workload func(t *testing.T, r *run)) {
	samples := map[harness.Impl]map[string][]float64{harness.Upstream: {}, harness.Kermo: {}}
	for round := range max(1, int(setting(t, "KERMO_BENCH_ROUNDS", 3))) {
		for _, impl := range sides(t) {
			r := &run{impl, map[string]float64{}}
			if !t.Run(fmt.Sprintf("%s-%d", impl, round+1), func(t *testing.T) { workload(t, r) }) {
				t.FailNow()
			}
			for _, f := range figures {
				value, recorded := r.values[f.name]
				if !recorded {
					t.Fatalf("the workload did not record %q for %s", f.name, impl)
				}
				samples[impl][f.name] = append(samples[impl][f.name], value)
			}
		}
	}
	report(t, figures, samples[harness.Upstream], samples[harness.Kermo])
}

func report(t *testing.T, figures []figure, upstream, kermo map[string][]float64) {
	scale := setting(t, "KERMO_BENCH_SCALE", 1)
	var out strings.Builder
	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "%s, scale %g\tUPSTREAM\tKERMO\tRATIO\tREQUIRED\tGOAL\n", t.Name(), scale)
	for _, f := range figures {
		theirs, ours, verdict := upstream[f.name], kermo[f.name], "-"
		if len(theirs) > 0 && len(ours) > 0 {
			ratio := median(theirs) / median(ours)
			if f.unit == perSecond {
				ratio = 1 / ratio
			}
			verdict = fmt.Sprintf("%.1f", ratio)
			if reached := ratio >= f.required; !reached {
				verdict += " MISSED"
				if scale == 1 {
					t.Errorf("%s: %.2f times upstream, and %g is required", f.name, ratio, f.required)
				}
			}
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%g\t%g\n", f.name, f.unit.spread(theirs), f.unit.spread(ours), verdict, f.required, f.goal)
	}
	harness.Must(t, table.Flush())
	fmt.Printf("\n%s\n", &out)
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// spread prints the median, and the range if there is one.
func (u unit) spread(values []float64) string {
	switch len(values) {
	case 0:
		return "-"
	case 1:
		return u.format(values[0])
	}
	return fmt.Sprintf("%s (%s to %s)", u.format(median(values)), u.format(slices.Min(values)), u.format(slices.Max(values)))
}

func (u unit) format(value float64) string {
	switch u {
	case inBytes:
		return fmt.Sprintf("%.0f MB", value/1e6)
	case perSecond:
		return fmt.Sprintf("%.0f/s", value)
	}
	d, step := time.Duration(value*float64(time.Second)), time.Nanosecond
	for d/step >= 1000 {
		step *= 10
	}
	return d.Round(step).String()
}
