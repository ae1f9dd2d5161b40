package cli

import (
	"bufio"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/setup"
)

func resetCommand() *cobra.Command {
	settings := config.Default()
	run := settings.Init.Run
	var force bool
	cmd := &cobra.Command{
		Use: "reset", Short: "Take this host out of its cluster, and delete its certificates and etcd data", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			for _, phase := range run.SkipPhases {
				if phase != setup.PhaseRemoveMember {
					return fmt.Errorf("--skip-phases: only %s can be skipped, not %q", setup.PhaseRemoveMember, phase)
				}
			}
			if !force && !run.DryRun {
				fmt.Fprint(cmd.OutOrStdout(), "This ends every pod here, and deletes this host's certificates and etcd data. Go on? [y/N] ")
				answer, _ := bufio.NewReader(cmd.InOrStdin()).ReadString('\n')
				if !slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer))) {
					return errors.New("nothing was changed")
				}
			}
			return setup.Reset(cmd.Context(), settings, run, cmd.OutOrStdout())
		},
	}
	flags := cmd.Flags()
	flags.BoolVarP(&force, "force", "f", false, "do not ask")
	flags.BoolVar(&run.DryRun, "dry-run", false, "print what would be done, and change nothing")
	flags.StringVar(&run.Node.CRISocket, "cri-socket", run.Node.CRISocket, "the container runtime's socket")
	flags.StringVar(&settings.Cluster.CertificatesDir, "cert-dir", settings.Cluster.CertificatesDir, "where certificates are kept")
	flags.StringSliceVar(&run.SkipPhases, "skip-phases", nil, "steps to leave out, of: "+setup.PhaseRemoveMember)
	return cmd
}
