package cli

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/staging/kube"
)

func certsCommand() *cobra.Command {
	var source clusterSource
	withLeaves := func(action func(*cobra.Command, pki.Store, []pki.Leaf, []string) error) func(*cobra.Command, []string) error {
		return func(cmd *cobra.Command, args []string) error {
			store, err := source.store(cmd)
			if err != nil {
				return err
			}
			// Only where the leaves are matters here: what they say is read from them.
			leaves := slices.DeleteFunc(store.Leaves("", config.Endpoint{}), func(leaf pki.Leaf) bool { return !files.Exists(store.Location(leaf)) })
			if len(leaves) == 0 {
				return fmt.Errorf("%s holds no certificate of a control plane: run this as root on a control-plane node", store.Path(""))
			}
			return action(cmd, store, leaves, args)
		}
	}
	check := &cobra.Command{Use: "check-expiration", Short: "Show when this node's certificates expire", Args: cobra.NoArgs, RunE: withLeaves(checkExpiration)}
	renew := &cobra.Command{Use: "renew all|NAME...", Short: "Issue certificates again, with the names that they have", Args: cobra.MinimumNArgs(1), RunE: withLeaves(renewLeaves)}
	source.addFlags(check.Flags())
	source.addFlags(renew.Flags())
	return group("certs", "Check, renew and revoke certificates", check, renew, revokeCommand(),
		&cobra.Command{Use: "certificate-key", Short: "Print a random key for --certificate-key", Args: cobra.NoArgs, Run: func(cmd *cobra.Command, _ []string) {
			fmt.Fprintln(cmd.OutOrStdout(), pki.NewCertificateKey())
		}},
	)
}

func checkExpiration(cmd *cobra.Command, store pki.Store, leaves []pki.Leaf, _ []string) error {
	var failures []error
	table := newTable(cmd, "CERTIFICATE\tEXPIRES\tRESIDUAL TIME\tCERTIFICATE AUTHORITY\tEXTERNALLY MANAGED")
	row := func(name string, expires time.Time, authority string) {
		external := "no"
		if !files.Exists(store.Path(authority + ".key")) {
			external = "yes"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", strings.ReplaceAll(name, "/", "-"), expires.UTC().Format(time.RFC3339), timeLeft(expires), strings.ReplaceAll(authority, "/", "-"), external)
	}
	for _, leaf := range leaves {
		if certificate, err := store.Read(leaf); err != nil {
			failures = append(failures, err)
		} else {
			row(leaf.Name, certificate.NotAfter, leaf.Authority)
		}
	}
	for _, name := range store.Authorities() {
		if certificate, err := store.Authority(name); err != nil {
			failures = append(failures, err)
		} else {
			row(name, certificate.NotAfter, name)
		}
	}
	return errors.Join(append(failures, table.Flush())...)
}

func renewLeaves(cmd *cobra.Command, store pki.Store, leaves []pki.Leaf, asked []string) error {
	names := []string{"all"}
	for _, leaf := range leaves {
		names = append(names, leaf.Name)
	}
	for _, name := range asked {
		if !slices.Contains(names, name) {
			return fmt.Errorf("this node has no certificate %q: choose from %s", name, strings.Join(names, ", "))
		}
	}
	for _, leaf := range leaves {
		if slices.Contains(asked, "all") || slices.Contains(asked, leaf.Name) {
			if err := store.Renew(leaf); err != nil {
				return err
			}
			fmt.Fprintln(cmd.OutOrStdout(), "renewed", leaf.Name)
		}
	}
	fmt.Fprintln(cmd.OutOrStdout(), "Kermo's daemons and etcd take them up by themselves. In a cluster that kubeadm made, restart the scheduler and the controller-manager.")
	return nil
}

func kubeconfigCommand() *cobra.Command {
	var source clusterSource
	var name string
	var groups []string
	var validity time.Duration
	user := &cobra.Command{
		Use: "user --client-name NAME", Short: "Print a kubeconfig with a new client certificate", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if name == "" || validity <= 0 {
				return errors.New("--client-name is needed, and --validity-period must be positive")
			}
			store, err := source.store(cmd)
			if err != nil {
				return err
			}
			server := "https://" + store.Cluster.Endpoint(config.Endpoint{BindPort: config.DefaultAPIPort})
			if admin, err := kube.LoadConfig(source.kubeconfig, ""); err == nil {
				server = admin.Host
			} else if store.Cluster.ControlPlaneEndpoint == "" {
				return fmt.Errorf("finding the cluster's address: %w", err)
			}
			store.Cluster.CertificateValidity.Duration = validity
			kubeconfig, err := store.UserKubeconfig(server, name, groups)
			if err != nil {
				return err
			}
			_, err = cmd.OutOrStdout().Write(kubeconfig)
			return err
		},
	}
	source.addFlags(user.Flags())
	user.Flags().StringVar(&name, "client-name", "", "the user's name")
	user.Flags().StringSliceVar(&groups, "org", nil, "the user's groups")
	user.Flags().DurationVar(&validity, "validity-period", config.Default().Cluster.CertificateValidity.Duration, "how long the certificate lasts")
	return group("kubeconfig", "Issue kubeconfigs", user)
}
