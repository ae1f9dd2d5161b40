package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/setup"
	"kermo.dev/staging/kube"
)

const apiTimeout = 15 * time.Second

func apiContext(cmd *cobra.Command) (context.Context, context.CancelFunc) {
	return context.WithTimeout(cmd.Context(), apiTimeout)
}

// clusterSource is how a command that works on an existing cluster finds it and its settings.
type clusterSource struct {
	kubeconfig, config, certDir string
}

func (s *clusterSource) addKubeconfigFlag(flags *pflag.FlagSet) {
	flags.StringVar(&s.kubeconfig, "kubeconfig", cmp.Or(os.Getenv("KUBECONFIG"), layout.AdminKubeconfig), "how to reach the cluster")
}

func (s *clusterSource) addFlags(flags *pflag.FlagSet) {
	// These commands use this host's keys, so they ask this host's cluster, whatever KUBECONFIG says.
	flags.StringVar(&s.kubeconfig, "kubeconfig", layout.AdminKubeconfig, "how to reach the cluster")
	flags.StringVar(&s.config, "config", "", "a configuration file to use instead of the cluster's stored settings")
	flags.StringVar(&s.certDir, "cert-dir", "", "where certificates are kept, if not where the settings say")
}

func (s *clusterSource) connect() (*kube.Conn, error) { return kube.Connect(s.kubeconfig, "") }

// store works without the API too: expired certificates are just when it is needed.
func (s *clusterSource) store(cmd *cobra.Command) (pki.Store, error) {
	settings := config.Default()
	if s.config != "" {
		if err := loadConfig(cmd, settings, s.config); err != nil {
			return pki.Store{}, err
		}
	} else if err := s.fetch(cmd, settings); err != nil {
		var hostErr error
		if settings, hostErr = config.LoadFile(layout.HostSettings); hostErr != nil {
			warn(cmd, fmt.Errorf("using the default settings: %w", err))
			settings = config.Default()
		}
	}
	settings.Cluster.CertificatesDir = cmp.Or(s.certDir, settings.Cluster.CertificatesDir)
	return pki.Store{Cluster: settings.Cluster, Now: time.Now()}, settings.Cluster.Validate()
}

func (s *clusterSource) fetch(cmd *cobra.Command, settings *config.Settings) error {
	conn, err := s.connect()
	if err != nil {
		return err
	}
	ctx, cancel := apiContext(cmd)
	defer cancel()
	warnings, err := setup.FetchCluster(ctx, conn, settings)
	warn(cmd, warnings...)
	return err
}
