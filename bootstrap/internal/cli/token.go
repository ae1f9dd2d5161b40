package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/client-go/tools/clientcmd"
	certutil "k8s.io/client-go/util/cert"
	tokenapi "k8s.io/cluster-bootstrap/token/api"
	tokenutil "k8s.io/cluster-bootstrap/token/util"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/setup"
	"kermo.dev/bootstrap/internal/token"
	"kermo.dev/staging/kube"
)

type apiAction func(ctx context.Context, conn *kube.Conn, cmd *cobra.Command, args []string) error

func tokenCommand() *cobra.Command {
	var source clusterSource
	connected := func(action apiAction) func(*cobra.Command, []string) error {
		return func(cmd *cobra.Command, args []string) error {
			conn, err := source.connect()
			if err != nil {
				return err
			}
			ctx, cancel := apiContext(cmd)
			defer cancel()
			return action(ctx, conn, cmd, args)
		}
	}
	creation := tokenCreation{token: config.Token{TTL: &metav1.Duration{}}}
	create := &cobra.Command{Use: "create [TOKEN]", Short: "Create a token, and print it", Args: cobra.MaximumNArgs(1), RunE: connected(creation.run)}
	flags := create.Flags()
	flags.DurationVar(&creation.token.TTL.Duration, "ttl", config.DefaultTokenTTL, "how long the token lasts; 0 is for ever")
	flags.StringVar(&creation.token.Description, "description", "", "what the token is for")
	flags.StringSliceVar(&creation.token.Usages, "usages", tokenapi.KnownTokenUsages, "what the token can be used for")
	flags.StringSliceVar(&creation.token.Groups, "groups", []string{token.NodeGroup}, "the groups that its holder is in")
	flags.BoolVar(&creation.printJoin, "print-join-command", false, "print the whole command that joins a node")
	flags.StringVar(&creation.certificateKey, "certificate-key", "", "make that the command for a control-plane node")

	cmd := group("token", "Manage the tokens that nodes join with", create,
		&cobra.Command{Use: "list", Short: "List the tokens", Args: cobra.NoArgs, RunE: connected(listTokens)},
		&cobra.Command{Use: "delete TOKEN|ID...", Short: "Delete tokens", Args: cobra.MinimumNArgs(1), RunE: connected(deleteTokens)},
		&cobra.Command{Use: "generate", Short: "Print a random token, without creating it", Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error {
			generated, err := tokenutil.GenerateBootstrapToken()
			fmt.Fprintln(cmd.OutOrStdout(), generated)
			return err
		}},
	)
	source.addKubeconfigFlag(cmd.PersistentFlags())
	return cmd
}

type tokenCreation struct {
	token          config.Token
	printJoin      bool
	certificateKey string
}

func (c *tokenCreation) run(ctx context.Context, conn *kube.Conn, cmd *cobra.Command, args []string) error {
	if c.certificateKey != "" && !c.printJoin {
		return errors.New("--certificate-key needs --print-join-command")
	}
	if len(args) == 1 {
		c.token.Token = args[0]
	}
	created, err := token.WithDefaults(c.token)
	if err := errors.Join(err, created.Validate()); err != nil {
		return err
	}
	output := created.Token
	if c.printJoin {
		if output, err = joinCommandLine(ctx, conn, created.Token); err != nil {
			return err
		}
	}
	if c.certificateKey != "" {
		output += " --control-plane --certificate-key " + c.certificateKey
	}
	if _, err := kube.For[corev1.Secret](conn).Create(ctx, token.Secret(created, time.Now())); err != nil {
		return err
	}
	fmt.Fprintln(cmd.OutOrStdout(), output)
	return nil
}

// The endpoint comes from cluster-info, since our own kubeconfig may lead through a tunnel that nodes cannot use.
func joinCommandLine(ctx context.Context, conn *kube.Conn, bootstrapToken string) (string, error) {
	info, err := kube.For[corev1.ConfigMap](conn).In(metav1.NamespacePublic).Get(ctx, tokenapi.ConfigMapClusterInfo)
	if err != nil {
		return "", err
	}
	kubeconfig, err := clientcmd.Load([]byte(info.Data[tokenapi.KubeConfigKey]))
	if err != nil {
		return "", fmt.Errorf("reading cluster-info: %w", err)
	}
	for _, cluster := range kubeconfig.Clusters {
		authorities, err := certutil.ParseCertsPEM(cluster.CertificateAuthorityData)
		if err != nil {
			return "", fmt.Errorf("reading the CA in cluster-info: %w", err)
		}
		var pins []string
		for _, authority := range authorities {
			pins = append(pins, pki.Pin(authority))
		}
		return setup.JoinCommand(strings.TrimPrefix(cluster.Server, "https://"), bootstrapToken, strings.Join(pins, ",")), nil
	}
	return "", errors.New("cluster-info names no cluster")
}

func listTokens(ctx context.Context, conn *kube.Conn, cmd *cobra.Command, _ []string) error {
	secrets, _, err := kube.For[corev1.Secret](conn).In(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{FieldSelector: "type=" + string(tokenapi.SecretTypeBootstrapToken)})
	if err != nil {
		return err
	}
	table := newTable(cmd, "TOKEN\tTTL\tEXPIRES\tUSAGES\tDESCRIPTION\tEXTRA GROUPS")
	for _, secret := range secrets {
		listed, expires := token.Read(secret)
		left := "<forever>"
		if when, err := time.Parse(time.RFC3339, expires); err == nil {
			left = timeLeft(when)
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\n", listed.Token, left, cmp.Or(expires, "<never>"),
			cmp.Or(strings.Join(listed.Usages, ","), "<none>"), cmp.Or(listed.Description, "<none>"), cmp.Or(strings.Join(listed.Groups, ","), "<none>"))
	}
	return table.Flush()
}

func deleteTokens(ctx context.Context, conn *kube.Conn, cmd *cobra.Command, args []string) error {
	for _, arg := range args {
		id, _, _ := strings.Cut(arg, ".")
		if !tokenutil.IsValidBootstrapTokenID(id) {
			return errors.New("a token's ID is the 6 lower-case letters or digits before its dot")
		}
		if err := kube.For[corev1.Secret](conn).In(metav1.NamespaceSystem).Delete(ctx, tokenutil.BootstrapTokenSecretName(id), metav1.DeleteOptions{}); err != nil {
			return err
		}
		fmt.Fprintln(cmd.OutOrStdout(), "deleted the token", id)
	}
	return nil
}

func newTable(cmd *cobra.Command, heading string) *tabwriter.Writer {
	table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, heading)
	return table
}

func timeLeft(until time.Time) string {
	if time.Until(until) <= 0 {
		return "<expired>"
	}
	return duration.ShortHumanDuration(time.Until(until))
}
