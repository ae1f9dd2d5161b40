package cli

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/survey"
	"kermo.dev/bootstrap/internal/why"
	"kermo.dev/staging/kube"
)

const schedulerProgram = "kermo-scheduler"

type whyOptions struct {
	inquiry
	namespace, schedulerConfig string
}

func whyCommand() *cobra.Command {
	var o whyOptions
	cmd := &cobra.Command{
		Use:   "why KIND/NAME",
		Short: "Find the root cause of an object's trouble",
		Long: "Why follows owners, conditions and events from a deployment, replicaset, statefulset, daemonset, job, pod, service,\n" +
			"pvc, node or namespace to the cause of its trouble. For a pod it also says how each node fits.\n" +
			"It reads the cluster with your credentials, changes nothing, and works on any cluster.",
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return o.run(cmd.Context(), cmd.OutOrStdout(), args[0]) },
	}
	o.addFlags(cmd)
	cmd.Flags().StringVarP(&o.namespace, "namespace", "n", "", "namespace of the object, instead of the context's")
	cmd.Flags().StringVar(&o.schedulerConfig, "config", "", "for a pod: the running scheduler's KubeSchedulerConfiguration, if it has one")
	return cmd
}

func (o *whyOptions) run(ctx context.Context, out io.Writer, object string) error {
	config, namespace, configErr := o.load()
	target, err := why.ParseTarget(object, cmp.Or(o.namespace, namespace))
	if err = cmp.Or(err, configErr); err != nil {
		return err
	}
	isPod := target.Kind.Resource == "pods"
	if o.schedulerConfig != "" && !isPod {
		return errors.New("--config is only for a pod")
	}
	conn, err := kube.NewConn(config)
	if err != nil {
		return err
	}
	snapshot, err := survey.Around(ctx, conn, target)
	if err != nil {
		return err
	}
	answer, err := why.Explain(snapshot, target)
	if err != nil {
		return err
	}
	var placement []byte
	if isPod && (o.output == "json" || placementMatters(snapshot.Pods.Get(target.Namespace, target.Name), answer)) {
		if placement, err = o.askScheduler(ctx, target); err != nil && (o.schedulerConfig != "" || ctx.Err() != nil) {
			return err
		} else if err != nil { // a tenant may not list nodes, and has the rest of the answer all the same
			answer.Notes = append(answer.Notes, "the nodes were not compared: "+err.Error())
		}
	}
	if o.output == "json" {
		return printBoth(out, answer, placement)
	}
	text := answer.Text()
	if placement != nil {
		text += "\n" + string(placement)
	}
	_, err = io.WriteString(out, text)
	return err
}

// placementMatters is false for a pod that a kubelet has taken, and that is in trouble there.
func placementMatters(pod *corev1.Pod, answer why.Answer) bool {
	return pod.Status.StartTime == nil || !slices.ContainsFunc(answer.Causes, func(c why.Cause) bool { return !c.Passing })
}

// printBoth prints one object, with the fields of the answer and those of the scheduler's.
func printBoth(out io.Writer, answer why.Answer, placement []byte) error {
	if placement == nil {
		return printJSON(out, answer)
	}
	var theirs struct{ Notes []string }
	fields := map[string]json.RawMessage{}
	if err := errors.Join(json.Unmarshal(placement, &theirs), json.Unmarshal(placement, &fields)); err != nil {
		return fmt.Errorf("reading the answer of %s: %w", schedulerProgram, err)
	}
	answer.Notes = append(answer.Notes, theirs.Notes...)
	ours, err := json.Marshal(answer)
	if err = errors.Join(err, json.Unmarshal(ours, &fields)); err != nil {
		return err
	}
	return printJSON(out, fields)
}

// askScheduler hands the question to the scheduler's program, so that the answer comes from the code that decides.
func (o *whyOptions) askScheduler(ctx context.Context, pod why.Target) ([]byte, error) {
	program, err := findScheduler()
	if err != nil {
		return nil, err
	}
	explain := exec.CommandContext(ctx, program, "explain", "--kubeconfig="+o.kubeconfig, "--context="+o.context, "--config="+o.schedulerConfig,
		"--namespace="+pod.Namespace, "--output="+string(o.output), "pod/"+pod.Name)
	var complaint bytes.Buffer
	explain.Stdin, explain.Stderr = os.Stdin, &complaint
	text, err := explain.Output()
	if err != nil {
		return nil, errors.New(cmp.Or(strings.TrimSpace(complaint.String()), err.Error()))
	}
	return text, nil
}

func findScheduler() (string, error) {
	folder, err := layout.Programs()
	if err != nil {
		return "", err
	}
	for _, place := range []string{filepath.Join(folder, schedulerProgram), schedulerProgram} {
		if program, err := exec.LookPath(place); err == nil {
			return program, nil
		}
	}
	return "", fmt.Errorf("the program %s is neither in %s nor on the PATH", schedulerProgram, folder)
}
