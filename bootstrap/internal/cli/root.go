// Package cli is kermoadm's command line: one file a verb, each parsing flags and calling the package that does the work.
package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/staging/version"
)

// ExitStatus is the status of a command that was run for the user, and has said all there is to say.
type ExitStatus int

func (s ExitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

// New returns the whole command tree.
func New() *cobra.Command {
	root := group("kermoadm", "Make and look after Kermo clusters",
		initCommand(), joinCommand(), resetCommand(), tokenCommand(), certsCommand(), kubeconfigCommand(), upgradeCommand(), adoptCommand(),
		backupCommand(), restoreCommand(), agentCommand(), localCommand(), doctorCommand(), whyCommand(),
		&cobra.Command{Use: "version", Short: "Print the version", Args: cobra.NoArgs, Run: func(cmd *cobra.Command, _ []string) {
			fmt.Fprintln(cmd.OutOrStdout(), "kermoadm", version.Full)
		}},
	)
	root.Version = version.Full
	root.SetVersionTemplate("kermoadm {{.Version}}\n")
	// Declared here so that cobra does not give it -v, which is verbosity everywhere else.
	root.Flags().Bool("version", false, "print the version")
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w: see `%s --help`", err, cmd.CommandPath())
	})
	return root
}

// group is a command that only holds others. Unlike cobra's default, it fails on a word that it does not know.
func group(name, summary string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: summary, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() }}
	cmd.AddCommand(commands...)
	return cmd
}

func warn(cmd *cobra.Command, warnings ...error) {
	for _, warning := range warnings {
		fmt.Fprintln(cmd.ErrOrStderr(), "warning:", warning)
	}
}

func loadConfig(cmd *cobra.Command, settings *config.Settings, path string) error {
	warnings, err := settings.Load(path)
	warn(cmd, warnings...)
	return err
}
