package daemon

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	"go.uber.org/zap"
)

// Unsupported is a group of upstream's flags that Kermo does not act on. They are hidden from
// --help, and giving one logs a warning that names it, or stops start-up.
type Unsupported struct {
	Flags    []string // names of flags that take a value
	Switches []string // names of boolean flags, which may stand alone
	Reason   string   // completes "--name has no effect: " or "--name is refused: "
	// Refuse stops start-up. It is for flags whose loss would weaken security.
	Refuse bool
	// Harmless are values that ask for what Kermo does anyway, such as "false" or "". They pass quietly.
	Harmless []string
}

var loggingFlags = []Unsupported{{
	Flags:    []string{"log-flush-frequency", "vmodule", "log-text-info-buffer-size", "log-json-info-buffer-size"},
	Switches: []string{"log-text-split-stream", "log-json-split-stream"},
	Reason:   "logs go unbuffered to standard error, at one level",
}, {
	Flags:  []string{"allow-metric-labels", "allow-metric-labels-manifest", "disabled-metrics", "show-hidden-metrics-for-version"},
	Reason: "the set of metrics is fixed",
}, {
	Flags:  []string{"emulated-version"},
	Reason: "Kermo implements one API level",
}}

// unsupportedFlag is the pflag.Value of one flag in an Unsupported group.
type unsupportedFlag struct {
	name  string
	group Unsupported
	asked bool // it was given a value that is not harmless
}

func (f *unsupportedFlag) String() string { return "" }
func (f *unsupportedFlag) Type() string   { return "string" }
func (f *unsupportedFlag) Set(value string) error {
	f.asked = f.asked || !slices.Contains(f.group.Harmless, value)
	return nil
}

type unsupportedFlags []*unsupportedFlag

func declareUnsupported(flags *pflag.FlagSet, tables ...[]Unsupported) (declared unsupportedFlags) {
	for _, group := range slices.Concat(tables...) {
		for _, name := range slices.Concat(group.Flags, group.Switches) {
			if flags.Lookup(name) != nil {
				continue
			}
			value := &unsupportedFlag{name: name, group: group}
			flag := flags.VarPF(value, name, "", group.Reason)
			flag.Hidden = true
			if slices.Contains(group.Switches, name) {
				flag.NoOptDefVal = "true"
			}
			declared = append(declared, value)
		}
	}
	return declared
}

func (flags unsupportedFlags) report(log *zap.Logger) error {
	var refused []error
	for _, f := range flags {
		switch {
		case f.asked && f.group.Refuse:
			refused = append(refused, fmt.Errorf("--%s is refused: %s", f.name, f.group.Reason))
		case f.asked:
			log.Warn(fmt.Sprintf("--%s has no effect: %s", f.name, f.group.Reason))
		}
	}
	return errors.Join(refused...)
}

func parseGates(pairs []string) (map[string]bool, error) {
	gates := map[string]bool{}
	for _, pair := range pairs {
		if strings.TrimSpace(pair) == "" {
			continue
		}
		name, value, _ := strings.Cut(pair, "=")
		on, err := strconv.ParseBool(strings.TrimSpace(value))
		if err != nil {
			return nil, fmt.Errorf("--feature-gates: %q is not of the form Name=true or Name=false", pair)
		}
		gates[strings.TrimPrefix(strings.TrimSpace(name), "kube:")] = on
	}
	return gates, nil
}

// CheckGates warns about each feature gate that is asked for in a state other than its known one.
// Main calls it for --feature-gates; call it for the featureGates of a configuration file.
func CheckGates(log *zap.Logger, asked, known map[string]bool) {
	for _, name := range slices.Sorted(maps.Keys(asked)) {
		if state, ok := known[name]; !ok || state != asked[name] {
			log.Warn(fmt.Sprintf("feature gate %s=%t has no effect: Kermo's features cannot be switched", name, asked[name]))
		}
	}
}
