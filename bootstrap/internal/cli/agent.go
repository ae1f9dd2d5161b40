package cli

import (
	"fmt"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"kermo.dev/bootstrap/internal/agent"
	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/layout"
)

func agentCommand() *cobra.Command {
	return &cobra.Command{
		Use: "agent", Short: "Renew this control-plane host's certificates, and stand for the floating address", Args: cobra.NoArgs,
		Long: "Renew this control-plane host's certificates, and stand for the floating address.\ninit and join run this as the unit kermo-agent. It reads " + layout.HostSettings + ".",
		RunE: func(cmd *cobra.Command, _ []string) error {
			settings, err := config.LoadFile(layout.HostSettings)
			if err != nil {
				return fmt.Errorf("the agent runs on a host that `kermoadm init` or `join --control-plane` has set up: %w", err)
			}
			logging := zap.NewDevelopmentConfig()
			logging.Development, logging.DisableCaller, logging.DisableStacktrace = false, true, true
			logging.Level.SetLevel(zap.InfoLevel)
			log, err := logging.Build()
			if err != nil {
				return err
			}
			zap.ReplaceGlobals(log)
			return agent.Run(cmd.Context(), settings, log)
		},
	}
}
