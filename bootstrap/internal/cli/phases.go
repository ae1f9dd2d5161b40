package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/setup"
)

func addonCommand() *cobra.Command {
	settings := config.Default()
	cmd := &cobra.Command{
		Use:       "addon all|kube-proxy|netd|coredns|storage|cloud-controller-manager|metrics-server",
		Short:     "Create what is missing of the add-ons, given the flags or the file that init had",
		ValidArgs: []string{"all", manifest.Proxy, manifest.Netd, manifest.DNS, manifest.Storage, manifest.Cloud, manifest.MetricsServer},
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := applyConfig(cmd, settings, &settings.Init.Run); err != nil {
				return err
			}
			return setup.Addon(cmd.Context(), settings, args[0], cmd.OutOrStdout())
		},
	}
	addClusterFlags(cmd.Flags(), settings)
	return cmd
}

func uploadCertsCommand() *cobra.Command {
	var source clusterSource
	var key string
	var confirmed bool
	cmd := &cobra.Command{
		Use: "upload-certs", Short: "Store the CAs in the cluster again, encrypted, for two hours", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !confirmed {
				return errors.New("this puts the cluster's CA keys, encrypted, where any holder of a join token can fetch them: confirm with --upload-certs")
			}
			store, err := source.store(cmd)
			if err != nil {
				return err
			}
			conn, err := source.connect()
			if err != nil {
				return err
			}
			if key == "" {
				key = pki.NewCertificateKey()
			}
			ctx, cancel := apiContext(cmd)
			defer cancel()
			if err := setup.UploadCerts(ctx, conn, store, key); err != nil {
				return err
			}
			fmt.Fprintf(cmd.OutOrStdout(), "The certificate key is:\n%s\n", key)
			return nil
		},
	}
	source.addFlags(cmd.Flags())
	cmd.Flags().BoolVar(&confirmed, "upload-certs", false, "confirm the upload")
	cmd.Flags().StringVar(&key, "certificate-key", "", "the key to encrypt with; by default a random one")
	return cmd
}
