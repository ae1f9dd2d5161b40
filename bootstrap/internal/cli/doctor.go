package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"kermo.dev/bootstrap/internal/doctor"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/survey"
	"kermo.dev/staging/kube"
)

func doctorCommand() *cobra.Command {
	var ask inquiry
	var o survey.Options
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check the whole cluster, and say what to do about each finding",
		Long: "Doctor reads the cluster's objects and every component's metrics, and changes nothing. On a node it also checks that\n" +
			"node's certificates and, if the API is down, its daemons. It exits with 1 if it finds a fault.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if o.Window <= 0 || o.Patience < 0 || o.Nodes < 0 {
				return errors.New("--window must be positive, and --patience and --nodes must not be negative")
			}
			config, _, err := ask.load()
			report := doctor.Examine(survey.Cluster(cmd.Context(), config, err, o))
			if err = cmd.Context().Err(); err != nil {
				return err // or the interruption would pass for the cluster's faults
			}
			if ask.output == "json" {
				err = printJSON(cmd.OutOrStdout(), report)
			} else {
				_, err = fmt.Fprint(cmd.OutOrStdout(), report.Text())
			}
			if err == nil && !report.Healthy {
				return ExitStatus(1)
			}
			return err
		},
	}
	ask.addFlags(cmd)
	cmd.Flags().DurationVar(&o.Window, "window", 3*time.Second, "how long to watch latencies, errors and queues")
	cmd.Flags().DurationVar(&o.Patience, "patience", time.Minute, "how long a pod, a Service or a deletion may be in trouble before it is reported")
	cmd.Flags().IntVar(&o.Nodes, "nodes", 50, "of how many nodes the kubelet and the proxy are asked for their metrics")
	return cmd
}

// An inquiry holds the flags that doctor and why share.
type inquiry struct {
	kubeconfig, context string
	output              outputFormat
}

func (q *inquiry) addFlags(cmd *cobra.Command) {
	q.output = "text"
	cmd.Flags().StringVar(&q.kubeconfig, "kubeconfig", "", "kubeconfig to use, instead of $KUBECONFIG, ~/.kube/config or "+layout.AdminKubeconfig)
	cmd.Flags().StringVar(&q.context, "context", "", "context of the kubeconfig to use")
	cmd.Flags().VarP(&q.output, "output", "o", "text or json")
}

// load finds credentials where kubectl does, and else takes a node's own.
func (q *inquiry) load() (config *rest.Config, namespace string, err error) {
	if os.Getenv(clientcmd.RecommendedConfigPathEnvVar) == "" && !files.Exists(clientcmd.RecommendedHomeFile) {
		for _, path := range []string{layout.AdminKubeconfig, layout.KubeletKubeconfig} {
			if q.kubeconfig == "" && files.Exists(path) {
				q.kubeconfig = path
			}
		}
	}
	return kube.LoadUserConfig(q.kubeconfig, q.context)
}

type outputFormat string

func (f *outputFormat) String() string { return string(*f) }
func (f *outputFormat) Type() string   { return "format" }

func (f *outputFormat) Set(value string) error {
	if value != "text" && value != "json" {
		return errors.New("it must be text or json")
	}
	*f = outputFormat(value)
	return nil
}

func printJSON[T any](out io.Writer, value T) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}
