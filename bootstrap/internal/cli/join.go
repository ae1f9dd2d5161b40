package cli

import (
	"cmp"
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/setup"
)

func joinCommand() *cobra.Command {
	settings := config.Default()
	discovery := &settings.Join.Discovery
	var plane config.JoinControlPlane
	var token string
	var controlPlane bool
	cmd := &cobra.Command{
		Use:   "join HOST:PORT --token TOKEN --discovery-token-ca-cert-hash sha256:HASH",
		Short: "Make this host a node of an existing cluster",
		Long:  "Make this host a node of an existing cluster.\n`kermoadm token create --print-join-command` on a control-plane node prints the arguments.",
		Args:  cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if controlPlane {
				settings.Join.ControlPlane = &plane
			} else if slices.ContainsFunc([]string{"certificate-key", "apiserver-advertise-address", "apiserver-bind-port"}, cmd.Flags().Changed) {
				return errors.New("--certificate-key and the --apiserver flags need --control-plane")
			}
			discovery.BootstrapToken.Token = cmp.Or(discovery.BootstrapToken.Token, token)
			discovery.TLSBootstrapToken = cmp.Or(discovery.TLSBootstrapToken, token)
			if err := applyConfig(cmd, settings, &settings.Join.Run); err != nil {
				return err
			}
			if len(args) == 1 {
				discovery.BootstrapToken.APIServerEndpoint = args[0]
			}
			return setup.Join(cmd.Context(), settings, cmd.OutOrStdout())
		},
	}
	flags := cmd.Flags()
	addRunFlags(flags, &settings.Join.Run, "preflight, mark-control-plane")
	addEndpointFlags(flags, &plane.LocalAPIEndpoint, &plane.CertificateKey)
	flags.BoolVar(&controlPlane, "control-plane", false, "run the control plane here too")
	flags.StringVar(&token, "token", "", "the bootstrap token")
	flags.StringVar(&discovery.BootstrapToken.Token, "discovery-token", "", "the token that verifies the cluster, if it is not --token")
	flags.StringVar(&discovery.TLSBootstrapToken, "tls-bootstrap-token", "", "the token that the kubelet asks for its certificate with, if it is not --token")
	flags.StringSliceVar(&discovery.BootstrapToken.CACertHashes, "discovery-token-ca-cert-hash", nil, "the hash of the cluster CA's public key")
	flags.BoolVar(&discovery.BootstrapToken.UnsafeSkipCAVerification, "discovery-token-unsafe-skip-ca-verification", false, "trust whoever knows the token")
	return cmd
}
