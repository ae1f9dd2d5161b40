package cli

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/setup"
)

func initCommand() *cobra.Command {
	settings := config.Default()
	first := &settings.Init
	bootstrap := config.Token{TTL: &metav1.Duration{}}
	var options setup.InitOptions
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Make this host the first control-plane node of a new cluster",
		Long:  "Make this host the first control-plane node of a new cluster.\nRunning it again finishes what is missing, and replaces no CA, data or edited file.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("token") || cmd.Flags().Changed("token-ttl") {
				first.BootstrapTokens = []config.Token{bootstrap}
			}
			if err := applyConfig(cmd, settings, &first.Run, "upload-certs", "skip-token-print", "skip-certificate-key-print"); err != nil {
				return err
			}
			return setup.Init(cmd.Context(), settings, options, cmd.OutOrStdout())
		},
	}
	flags := cmd.Flags()
	addClusterFlags(flags, settings)
	flags.StringVar(&bootstrap.Token, "token", "", "the token that nodes join with; by default a random one")
	flags.DurationVar(&bootstrap.TTL.Duration, "token-ttl", config.DefaultTokenTTL, "how long the token lasts; 0 is for ever")
	flags.BoolVar(&options.UploadCerts, "upload-certs", false, "store the CAs in the cluster, encrypted, for other control-plane nodes to fetch")
	flags.BoolVar(&options.HideToken, "skip-token-print", false, "leave the token out of the output")
	flags.BoolVar(&options.HideKey, "skip-certificate-key-print", false, "leave the certificate key out of the output")
	cmd.AddCommand(group("phase", "Run one step of init", uploadCertsCommand(), addonCommand()))
	return cmd
}

func addClusterFlags(flags *pflag.FlagSet, settings *config.Settings) {
	first, cluster := &settings.Init, &settings.Cluster
	addRunFlags(flags, &first.Run, "preflight, addon, addon/kube-proxy, addon/netd, addon/coredns, addon/storage, mark-control-plane, show-join-command")
	addEndpointFlags(flags, &first.LocalAPIEndpoint, &first.CertificateKey)
	flags.StringSliceVar(&cluster.APIServer.CertSANs, "apiserver-cert-extra-sans", nil, "more addresses and DNS names for the apiserver's certificate")
	flags.StringVar(&cluster.CertificatesDir, "cert-dir", cluster.CertificatesDir, "where certificates are kept")
	flags.StringVar(&cluster.ControlPlaneEndpoint, "control-plane-endpoint", "", "HOST[:PORT] that leads to every apiserver; by default the floating address")
	flags.StringVar(&cluster.Kermo.FloatingAddress, "floating-address", "", "an unused IPv4 address in the control-plane hosts' subnet, which one of them holds; it stands in for a balancer")
	flags.StringVar(&cluster.Kermo.RunAs, "run-as", cluster.Kermo.RunAs, "how etcd and the control plane run: static-pods or systemd")
	flags.StringVar(&cluster.ImageRepository, "image-repository", cluster.ImageRepository, "where Kermo's images are; the default is those loaded from this installation")
	flags.StringVar(&cluster.KubernetesVersion, "kubernetes-version", cluster.KubernetesVersion, "must be of the minor version that Kermo implements")
	flags.StringVar(&cluster.Networking.PodSubnet, "pod-network-cidr", "", "the pods' address range; with it, Kermo's pod network is installed")
	flags.StringSliceVar(&first.LoadBalancerPool, "load-balancer-pool", nil, "free addresses on the nodes' subnet for LoadBalancer Services, as FIRST-LAST or a CIDR range")
	flags.StringVar(&cluster.Networking.ServiceSubnet, "service-cidr", cluster.Networking.ServiceSubnet, "the Services' address range")
	flags.StringVar(&cluster.Networking.DNSDomain, "service-dns-domain", cluster.Networking.DNSDomain, "the cluster's DNS domain")
}

func addRunFlags(flags *pflag.FlagSet, run *config.Run, phases string) {
	flags.String("config", "", "a configuration file in kubeadm's v1beta4 format")
	flags.StringVar(&run.Node.Name, "node-name", "", "this node's name; by default the host's")
	flags.StringVar(&run.Node.CRISocket, "cri-socket", run.Node.CRISocket, "the container runtime's socket")
	flags.StringSliceVar(&run.Node.IgnorePreflightErrors, "ignore-preflight-errors", nil, "checks whose failure is only a warning, or all")
	flags.StringSliceVar(&run.SkipPhases, "skip-phases", nil, "steps to leave out, of: "+phases)
	flags.BoolVar(&run.DryRun, "dry-run", false, "print what would be written and created, and change nothing")
}

func addEndpointFlags(flags *pflag.FlagSet, endpoint *config.Endpoint, certificateKey *string) {
	flags.StringVar(&endpoint.AdvertiseAddress, "apiserver-advertise-address", "", "this apiserver's address; by default that of the default route's interface")
	flags.Int32Var(&endpoint.BindPort, "apiserver-bind-port", config.DefaultAPIPort, "this apiserver's port")
	flags.StringVar(certificateKey, "certificate-key", "", "the key that the uploaded CAs are encrypted with")
}

// applyConfig loads --config, if it was given. The flags of addRunFlags add to or win over the file, those
// that are named mix with it, and any other is refused, since the file has a field for it.
func applyConfig(cmd *cobra.Command, settings *config.Settings, run *config.Run, mixable ...string) error {
	path, _ := cmd.Flags().GetString("config")
	if path == "" {
		return nil
	}
	fromFlags := *run
	*run = config.Default().Init.Run
	failures := []error{loadConfig(cmd, settings, path)}
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		switch flag.Name {
		case "node-name":
			run.Node.Name = fromFlags.Node.Name
		case "cri-socket":
			run.Node.CRISocket = fromFlags.Node.CRISocket
		case "ignore-preflight-errors":
			run.Node.IgnorePreflightErrors = append(run.Node.IgnorePreflightErrors, fromFlags.Node.IgnorePreflightErrors...)
		case "skip-phases":
			run.SkipPhases = append(run.SkipPhases, fromFlags.SkipPhases...)
		case "dry-run":
			run.DryRun = fromFlags.DryRun
		default:
			if flag.Name != "config" && !slices.Contains(mixable, flag.Name) {
				failures = append(failures, fmt.Errorf("--%s cannot be mixed with --config: put it in the file", flag.Name))
			}
		}
	})
	return errors.Join(failures...)
}
