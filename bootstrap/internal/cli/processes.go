package cli

import (
	"encoding/json"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"kermo.dev/bootstrap/internal/local/hub"
	"kermo.dev/bootstrap/internal/local/machine"
	"kermo.dev/bootstrap/internal/service"
)

// processCommands are the long-lived processes of a local cluster, which `local up` starts.
func processCommands() []*cobra.Command {
	process := func(verb string, run func() error) *cobra.Command {
		return &cobra.Command{Use: verb, Hidden: true, Args: cobra.NoArgs, RunE: func(*cobra.Command, []string) error {
			// They have nothing to put in order, so a signal simply ends them.
			signal.Reset(syscall.SIGINT, syscall.SIGTERM)
			return run()
		}}
	}
	return []*cobra.Command{
		process("hub", func() error {
			var config hub.Config
			if err := json.NewDecoder(os.Stdin).Decode(&config); err != nil {
				return err
			}
			return hub.Run(config, os.NewFile(3, "the host's network namespace"))
		}),
		process("boot", func() error {
			var config machine.Config
			if err := json.NewDecoder(os.Stdin).Decode(&config); err != nil {
				return err
			}
			return machine.Boot(config, []string{"kermoadm", "local", "node-init"})
		}),
		process("node-init", service.RunInit),
	}
}
