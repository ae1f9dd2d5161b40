// Package daemon is the frame of every Kermo daemon: flags, --help, --version, logs, a context that
// ends on SIGTERM, and the treatment of upstream's flags that Kermo does not act on.
//
//	func main() {
//		var o options
//		daemon.Main(daemon.Program{Name: "kermo-x", Summary: "...", Flags: o.addFlags, Run: o.run})
//	}
package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"kermo.dev/staging/version"
)

// A Program describes a daemon.
type Program struct {
	Name    string
	Summary string
	// Flags declares the flags that the daemon acts on. -v, --logging-format, --feature-gates and
	// --version are there already.
	Flags func(*pflag.FlagSet)
	// Unsupported lists upstream's other flags. Those that Flags declares are passed over.
	Unsupported []Unsupported
	// Gates are the feature gates whose state is known, see CheckGates.
	Gates map[string]bool
	// Run does the work until ctx ends, which SIGTERM and SIGINT cause. The logger is also zap.L().
	Run func(ctx context.Context, log *zap.Logger) error
	// Commands are subcommands, if any.
	Commands []*cobra.Command
}

// Main runs the program, and exits with status 1 if it fails.
func Main(p Program) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	context.AfterFunc(ctx, func() {
		stop() // a second signal ends the process at once
		notify("STOPPING=1")
	})
	if err := p.command().ExecuteContext(ctx); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", p.Name, err)
		os.Exit(1)
	}
}

func (p Program) command() *cobra.Command {
	cmd := &cobra.Command{
		Use: p.Name, Long: p.Summary, Args: cobra.NoArgs, SilenceUsage: true, SilenceErrors: true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	cmd.AddCommand(p.Commands...)
	flags := cmd.Flags()
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-"))
	})
	verbosity := flags.IntP("v", "v", 0, "log verbosity; 4 and above adds debug messages")
	format := flags.String("logging-format", "text", "log format: text or json")
	gates := flags.StringSlice("feature-gates", nil, "Name=true|false pairs; Kermo's features are fixed, so a pair that asks for a change is warned about")
	showVersion := flags.String("version", "false", "print the version and exit")
	flags.Lookup("version").NoOptDefVal = "true"
	checkFlags := flags.Bool("check-flags", false, "report the flags that are refused or have no effect, and exit")
	if p.Flags != nil {
		p.Flags(flags)
	}
	given := declareUnsupported(flags, p.Unsupported, loggingFlags)

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *showVersion != "false" {
			_, err := fmt.Fprintln(cmd.OutOrStdout(), p.Name, version.Full)
			return err
		}
		log, err := startLogging(cmd.ErrOrStderr(), *format, *verbosity)
		if err != nil {
			return err
		}
		if err := given.report(log); err != nil {
			return err
		}
		asked, err := parseGates(*gates)
		if err != nil {
			return err
		}
		CheckGates(log, asked, p.Gates)
		if *checkFlags {
			return nil
		}
		log.Info("starting", zap.String("program", p.Name), zap.String("version", version.Full))
		err = p.Run(cmd.Context(), log)
		if err == nil || cmd.Context().Err() != nil && errors.Is(err, context.Canceled) {
			log.Info("stopped")
			return nil
		}
		return err
	}
	return cmd
}

// Ready tells systemd that start-up is complete. Outside a Type=notify unit it does nothing.
func Ready() { notify("READY=1") }

func notify(state string) {
	socket := os.Getenv("NOTIFY_SOCKET")
	if socket == "" {
		return
	}
	conn, err := net.Dial("unixgram", socket)
	if err == nil {
		defer conn.Close()
		_, err = conn.Write([]byte(state))
	}
	if err != nil {
		zap.L().Warn("cannot notify systemd", zap.String("state", state), zap.Error(err))
	}
}
