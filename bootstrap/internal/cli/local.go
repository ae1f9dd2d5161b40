package cli

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/local"
)

type clusterAction func(cmd *cobra.Command, cluster *local.Cluster, args []string) error

// onCluster makes a command that runs as root on the cluster in --dir.
func onCluster(use, summary string, arguments cobra.PositionalArgs, action clusterAction) *cobra.Command {
	return &cobra.Command{Use: use, Short: summary, Args: arguments, RunE: func(cmd *cobra.Command, args []string) error {
		dir, _ := cmd.Flags().GetString("dir")
		if err := becomeRoot(); err != nil {
			return err
		}
		// What we inherited, such as make's pipes, must not be held open by the nodes that outlive us.
		_ = unix.CloseRange(3, ^uint(0)>>32, unix.CLOSE_RANGE_CLOEXEC)
		cluster, err := local.Open(dir, cmd.OutOrStdout())
		if err != nil {
			return err
		}
		return action(cmd, cluster, args)
	}}
}

func localCommand() *cobra.Command {
	onNode := func(verb, summary string, action func(*local.Cluster, string) error) *cobra.Command {
		return onCluster(verb+" NODE", summary, cobra.ExactArgs(1), func(_ *cobra.Command, cluster *local.Cluster, args []string) error {
			return action(cluster, args[0])
		})
	}
	cmd := group("local", "Run a whole cluster on this machine, with namespaces for nodes",
		upCommand(),
		onCluster("down", "End the cluster and delete its data", cobra.NoArgs, func(_ *cobra.Command, cluster *local.Cluster, _ []string) error {
			return cluster.Down()
		}),
		execCommand(),
		onNode("stop", "Cut a node's power", (*local.Cluster).Stop),
		onCluster("start NODE", "Power a node on again", cobra.ExactArgs(1), func(cmd *cobra.Command, cluster *local.Cluster, args []string) error {
			return cluster.Start(cmd.Context(), args[0])
		}),
		onNode("cut", "Pull a node's network cable", (*local.Cluster).Cut),
		onNode("heal", "Plug it in again", (*local.Cluster).Heal),
		onCluster("load IMAGE.tar", "Load an OCI or Docker image archive on every node", cobra.ExactArgs(1), func(cmd *cobra.Command, cluster *local.Cluster, args []string) error {
			return cluster.Load(cmd.Context(), args[0])
		}),
		onCluster("url NODEPORT", "Make a NodePort reachable from this machine, and print its URL", cobra.ExactArgs(1), printURL),
	)
	cmd.AddCommand(processCommands()...)
	cmd.PersistentFlags().String("dir", ".kermo", "the cluster's folder; each cluster has its own")
	return cmd
}

func upCommand() *cobra.Command {
	var options local.Options
	var controlPlanes, workers int
	var offline bool
	cmd := onCluster("up", "Start a cluster, or whatever is missing of it", cobra.NoArgs, func(cmd *cobra.Command, cluster *local.Cluster, _ []string) error {
		if cmd.Flags().Changed("control-planes") {
			options.ControlPlanes = &controlPlanes
		}
		if cmd.Flags().Changed("workers") {
			options.Workers = &workers
		}
		if cmd.Flags().Changed("offline") {
			options.Offline = &offline
		}
		programs, err := layout.Programs()
		if err != nil {
			return err
		}
		if err := cluster.Up(cmd.Context(), options); err != nil {
			return err
		}
		fmt.Fprintf(cmd.OutOrStdout(), "\nThe cluster is ready. To use kubectl:\n\n  export KUBECONFIG=%s\n  %s get nodes\n\n", shellWord(cluster.Kubeconfig()), shellWord(filepath.Join(programs, "kubectl")))
		return nil
	})
	flags := cmd.Flags()
	flags.IntVar(&controlPlanes, "control-planes", 1, "how many control-plane nodes: cp1, cp2...")
	flags.IntVar(&workers, "workers", 2, "how many workers: w1, w2...")
	flags.BoolVar(&offline, "offline", false, "give the nodes no way out of the cluster")
	flags.StringVar(&options.Overrides, "overrides", "", "a folder like bin/, whose programs and images are used instead")
	flags.StringVar(&options.Config, "config", "", "a configuration file for kermoadm init")
	flags.StringSliceVar(&options.With, "with", nil, "add-ons to install, of: metrics-server")
	return cmd
}

var plainWord = regexp.MustCompile(`^[\w./+-]+$`)

// shellWord makes a path safe to paste into a shell.
func shellWord(path string) string {
	if plainWord.MatchString(path) {
		return path
	}
	return "'" + strings.ReplaceAll(path, "'", `'\''`) + "'"
}

func execCommand() *cobra.Command {
	cmd := onCluster("exec NODE [--] [COMMAND...]", "Run a command, or a shell, as root on a node", cobra.MinimumNArgs(1), func(cmd *cobra.Command, cluster *local.Cluster, args []string) error {
		command := cmd.Flags().Args()
		if len(command) == 0 {
			command = []string{"bash"}
		}
		err := cluster.Exec(cmd.Context(), args[0], local.Streams{In: os.Stdin, Out: os.Stdout, Err: os.Stderr}, command...)
		var failed *exec.ExitError
		if !errors.As(err, &failed) {
			return err
		}
		if status := failed.Sys().(syscall.WaitStatus); status.Signaled() {
			return ExitStatus(128 + int(status.Signal()))
		}
		return ExitStatus(failed.ExitCode())
	})
	// Our flags may stand before or after NODE. From the command's first word on, all are its own.
	cmd.Flags().SetInterspersed(false)
	cmd.PreRunE = func(cmd *cobra.Command, args []string) error { return cmd.Flags().Parse(args[1:]) }
	return cmd
}

func printURL(cmd *cobra.Command, cluster *local.Cluster, args []string) error {
	port, err := strconv.ParseUint(args[0], 10, 16)
	if err != nil || port == 0 {
		return fmt.Errorf("%q is not a port", args[0])
	}
	url, err := cluster.URL(int(port))
	if err == nil {
		fmt.Fprintln(cmd.OutOrStdout(), url)
	}
	return err
}

// becomeRoot runs this command again under sudo, unless it is root already.
func becomeRoot() error {
	if os.Geteuid() == 0 {
		return nil
	}
	sudo, err := exec.LookPath("sudo")
	if err != nil {
		return errors.New("namespaces and mounts need root, and sudo is not installed: run this as root")
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	return syscall.Exec(sudo, append([]string{"sudo", "--", self}, os.Args[1:]...), os.Environ())
}
