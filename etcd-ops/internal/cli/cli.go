// Package cli is the command line of kermo-etcd-ops. A command's result goes to standard output, as text or
// as one JSON document. Progress and errors go to standard error.
package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"kermo.dev/etcd-ops/internal/cluster"
	"kermo.dev/staging/version"
)

type app struct {
	access cluster.Access
	output string
}

// New returns the root command.
func New() *cobra.Command {
	a := &app{}
	root := group("kermo-etcd-ops", "Keep etcd healthy, back it up and restore it",
		a.status(),
		group("snapshot", "Save, verify, list and restore snapshots", a.save(), a.verify(), a.list(), a.restore()),
		a.defrag(), a.recoverSpace(),
		group("member", "List and change the members", a.memberList(), a.memberAdd(), a.memberRemove(), a.memberReplace()),
		a.recoverQuorum(), runDaemon())
	root.Version, root.SilenceUsage, root.SilenceErrors = version.Full, true, true
	root.SetVersionTemplate("{{.Name}} {{.Version}}\n")
	root.CompletionOptions.DisableDefaultCmd = true
	a.access.AddFlags(root.PersistentFlags())
	root.PersistentFlags().StringVarP(&a.output, "output", "o", "text", "text or json")
	root.PersistentPreRunE = func(*cobra.Command, []string) error {
		if a.output != "text" && a.output != "json" {
			return fmt.Errorf("--output: %q is not text or json", a.output)
		}
		return nil
	}
	return root
}

// group fails on a misspelled subcommand, where cobra would print the help and succeed.
func group(name, summary string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: summary, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() }}
	cmd.AddCommand(commands...)
	return cmd
}

// online returns a command that talks to the cluster.
func (a *app) online(use, summary string, args int, run func(context.Context, *cluster.Cluster, []string) error) *cobra.Command {
	return &cobra.Command{Use: use, Short: summary, Args: exactly(args), RunE: func(cmd *cobra.Command, args []string) error {
		c, err := cluster.Open(a.access, say)
		if err != nil {
			return err
		}
		defer c.Close()
		return run(cmd.Context(), c, args)
	}}
}

func exactly(count int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) != count {
			return fmt.Errorf("usage: %s", cmd.UseLine())
		}
		return nil
	}
}

func say(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

// show prints a result. In text, tabs make columns.
func show[T any](a *app, result T, text func(io.Writer)) error {
	if a.output == "json" {
		encoder := json.NewEncoder(os.Stdout)
		encoder.SetIndent("", "  ")
		return encoder.Encode(result)
	}
	columns := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	text(columns)
	return columns.Flush()
}
