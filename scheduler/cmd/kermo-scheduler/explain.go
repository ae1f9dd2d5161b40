package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"kermo.dev/scheduler/internal/config"
	"kermo.dev/scheduler/internal/explain"
	"kermo.dev/staging/kube"
)

type explainOptions struct{ kubeconfig, context, namespace, output, configFile string }

func explainCommand() *cobra.Command {
	var o explainOptions
	cmd := &cobra.Command{
		Use:   "explain pod/NAME",
		Short: "Say for each node why a pod does not fit there, or how it scores",
		Long: "Explain reads the cluster with your credentials and runs the scheduler's rules for one pod. It changes nothing.\n" +
			"It needs to list nodes, and the pods of all namespaces.",
		Args: cobra.ExactArgs(1),
		RunE: o.run,
	}
	cmd.Flags().StringVar(&o.kubeconfig, "kubeconfig", "", "kubeconfig to use, instead of $KUBECONFIG or ~/.kube/config")
	cmd.Flags().StringVar(&o.context, "context", "", "context of the kubeconfig to use")
	cmd.Flags().StringVarP(&o.namespace, "namespace", "n", "", "namespace of the pod, instead of the context's")
	cmd.Flags().StringVarP(&o.output, "output", "o", "text", "text or json")
	cmd.Flags().StringVar(&o.configFile, "config", "", "the running scheduler's KubeSchedulerConfiguration, if it has one")
	return cmd
}

func (o *explainOptions) run(cmd *cobra.Command, args []string) error {
	kind, name, _ := strings.Cut(args[0], "/")
	if !slices.Contains([]string{"pod", "pods", "po"}, kind) || name == "" {
		return fmt.Errorf("%q is not of the form pod/NAME", args[0])
	}
	if o.output != "text" && o.output != "json" {
		return fmt.Errorf("--output is %q, but must be text or json", o.output)
	}
	cfg := config.Default()
	if o.configFile != "" {
		var err error
		if cfg, _, err = config.Load(o.configFile); err != nil { // its warnings are about running, not about the rules
			return err
		}
	}
	client, namespace, err := kube.LoadUserConfig(o.kubeconfig, o.context)
	if err != nil {
		return err
	}
	conn, err := kube.NewConn(client)
	if err != nil {
		return err
	}
	answer, err := explain.Pod(cmd.Context(), conn, cfg.Profiles, cmp.Or(o.namespace, namespace), name)
	if err != nil {
		return err
	}
	if o.output == "text" {
		_, err = fmt.Fprint(cmd.OutOrStdout(), answer.Text())
		return err
	}
	encoder := json.NewEncoder(cmd.OutOrStdout())
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(answer)
}
