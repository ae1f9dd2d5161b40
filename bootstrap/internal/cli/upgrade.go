package cli

import (
	"context"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"kermo.dev/bootstrap/internal/upgrade"
)

// changeCommand makes a command that looks at or changes this host's components.
func changeCommand(use, summary, component string, action func(*upgrade.Host, context.Context) error) *cobra.Command {
	var options upgrade.Options
	cmd := &cobra.Command{Use: use, Short: summary, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error {
		host, err := upgrade.Open(options, cmd.OutOrStdout())
		if err != nil {
			return err
		}
		defer host.Close()
		return action(host, cmd.Context())
	}}
	flags := cmd.Flags()
	flags.StringVar(&options.Component, "component", "", component)
	flags.StringVar(&options.From, "from", "", "the folder of a release's programs and images; by default this program's")
	flags.DurationVar(&options.Gate.Timeout, "timeout", 4*time.Minute, "how long a component may take to get ready")
	flags.DurationVar(&options.Gate.Settle, "settle", 15*time.Second, "how long it must then stay healthy")
	return cmd
}

func upgradeCommand() *cobra.Command {
	const component = "only this one, of those that 'upgrade plan' lists"
	return group("upgrade", "Move this host to another release, one component at a time",
		changeCommand("plan", "Show what runs here, and what apply would do", component, (*upgrade.Host).Plan),
		changeCommand("apply", "Upgrade, and roll back a component that does not get ready", component, (*upgrade.Host).Apply),
		changeCommand("rollback", "Undo the last upgrade", component, (*upgrade.Host).Rollback),
	)
}

func adoptCommand() *cobra.Command {
	var undo bool
	cmd := changeCommand("adopt --component NAME", "Swap one daemon of a cluster that kubeadm made for Kermo's", "one of "+strings.Join(upgrade.Adoptable, ", "),
		func(host *upgrade.Host, ctx context.Context) error {
			if undo {
				return host.Disown(ctx)
			}
			return host.Adopt(ctx)
		})
	cmd.Flags().BoolVar(&undo, "undo", false, "swap it back; without --component, all that were adopted on this host")
	return cmd
}
