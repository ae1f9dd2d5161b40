package cli

import (
	"fmt"
	"net"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"kermo.dev/bootstrap/internal/backup"
	"kermo.dev/bootstrap/internal/config"
)

func takesOne(cmd *cobra.Command, args []string) error {
	if len(args) != 1 {
		return fmt.Errorf("usage: %s", cmd.UseLine())
	}
	return nil
}

func addIdentityFlag(flags *pflag.FlagSet, from *backup.Source) {
	flags.StringVarP(&from.Identity, "identity", "i", "", "the file with the backup's private key (required)")
}

func backupCommand() *cobra.Command {
	var keys, keyFiles []string
	cmd := &cobra.Command{
		Use: "backup FILE --recipient KEY", Short: "Save etcd's data with the cluster's certificates, keys and settings, encrypted with age", Args: takesOne,
		RunE: func(cmd *cobra.Command, args []string) error {
			recipients, err := backup.Recipients(keys, keyFiles)
			if err != nil {
				return err
			}
			return backup.Take(cmd.Context(), args[0], recipients, cmd.OutOrStdout())
		},
	}
	flags := cmd.Flags()
	flags.StringArrayVarP(&keys, "recipient", "r", nil, "a public key (age1...) that can open the backup; repeatable")
	flags.StringArrayVarP(&keyFiles, "recipients-file", "R", nil, "a file of such keys; repeatable")

	var from backup.Source
	var saveAs string
	verify := &cobra.Command{
		Use: "verify FILE --identity KEY-FILE", Short: "Decrypt a backup, check all of it, and say what it holds", Args: takesOne,
		RunE: func(cmd *cobra.Command, args []string) error {
			from.Path = args[0]
			return backup.Verify(cmd.Context(), from, saveAs, cmd.OutOrStdout())
		},
	}
	addIdentityFlag(verify.Flags(), &from)
	verify.Flags().StringVar(&saveAs, "save-snapshot", "", "keep its etcd snapshot, not encrypted, in this file")
	cmd.AddCommand(verify, &cobra.Command{
		Use: "keygen KEY-FILE", Short: "Write a private key, to be kept away from the cluster, and print its public key", Args: takesOne,
		RunE: func(cmd *cobra.Command, args []string) error {
			public, err := backup.NewKey(args[0])
			if err == nil {
				fmt.Fprintln(cmd.OutOrStdout(), public)
			}
			return err
		},
	})
	return cmd
}

func restoreCommand() *cobra.Command {
	options := backup.Options{Run: config.Default().Init.Run}
	node := &options.Run.Node
	cmd := &cobra.Command{
		Use: "restore FILE --identity KEY-FILE", Short: "Bring a cluster back from a backup, on its own hosts or on new ones", Args: takesOne,
		Long: `Bring a cluster back from a backup. Nothing is deleted, and each command can be run again after an interruption.

On the cluster's own hosts:
  1. kermoadm restore stop                 on every control-plane host
  2. kermoadm restore FILE -i KEY-FILE     on one of them
  3. kermoadm restore join ADDRESS         on each of the others, with that one's address

On new hosts:
  1. kermoadm restore FILE -i KEY-FILE     on the first
  2. kermoadm restore files FILE -i KEY-FILE, and kermoadm join --control-plane, on each of the others`,
		RunE: func(cmd *cobra.Command, args []string) error {
			options.Path = args[0]
			return backup.Restore(cmd.Context(), options, cmd.OutOrStdout())
		},
	}
	sharedFiles := &cobra.Command{
		Use: "files FILE --identity KEY-FILE", Short: "Write the certificates, keys and configuration that this host lacks", Args: takesOne,
		RunE: func(cmd *cobra.Command, args []string) error {
			options.Path = args[0]
			return backup.Files(cmd.Context(), options.Source, options.KeepFiles, cmd.OutOrStdout())
		},
	}
	for _, flags := range []*pflag.FlagSet{cmd.Flags(), sharedFiles.Flags()} {
		addIdentityFlag(flags, &options.Source)
		flags.BoolVar(&options.KeepFiles, "keep-files", false, "go on with those of this host's files that differ from the backup's")
	}
	cmd.PersistentFlags().StringVar(&node.CRISocket, "cri-socket", node.CRISocket, "the container runtime's socket")
	flags := cmd.Flags()
	flags.StringVar(&options.Snapshot, "snapshot", "", "an etcd snapshot of the same cluster, such as a newer scheduled one, to use instead of the backup's")
	flags.BoolVar(&options.SkipEtcd, "skip-etcd", false, "the cluster's external etcd is restored already")
	flags.StringSliceVar(&node.IgnorePreflightErrors, "ignore-preflight-errors", nil, "checks whose failure is only a warning, or all")
	flags.StringVar(&node.Name, "node-name", "", "on a new host, its node's name; by default the host's")
	flags.StringVar(&options.Endpoint.AdvertiseAddress, "apiserver-advertise-address", "", "on a new host, its address; by default that of the default route's interface")
	flags.Int32Var(&options.Endpoint.BindPort, "apiserver-bind-port", config.DefaultAPIPort, "on a new host, its apiserver's port")

	cmd.AddCommand(sharedFiles, &cobra.Command{
		Use: "stop", Short: "Stop this host's etcd, and keep its data", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return backup.Stop(cmd.Context(), options.Run, cmd.OutOrStdout())
		},
	}, &cobra.Command{
		Use: "cancel", Short: "Start this host's stopped etcd again, on the data that it had", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return backup.Cancel(cmd.Context(), cmd.OutOrStdout()) },
	}, &cobra.Command{
		Use: "join ADDRESS", Short: "Make this host's stopped etcd a member of the one that was restored at ADDRESS", Args: takesOne,
		RunE: func(cmd *cobra.Command, args []string) error {
			endpoint := args[0]
			if _, _, err := net.SplitHostPort(endpoint); err != nil && !strings.Contains(endpoint, "://") {
				endpoint = net.JoinHostPort(endpoint, "2379")
			}
			return backup.Join(cmd.Context(), endpoint, options.Run, cmd.OutOrStdout())
		},
	})
	return cmd
}
