package cli

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"kermo.dev/bootstrap/internal/layout"
)

const schedulerProgram = "kermo-scheduler"

// whyCommand hands the question to the scheduler's program, so that the answer comes from the code that decides.
func whyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "why pod/NAME",
		Short: "Say for each node why a pod does not fit there, or how it scores",
		Long: "Why reads the cluster with your credentials and runs the scheduler's rules for one pod. It changes nothing,\n" +
			"and works on any cluster. It needs to list nodes, and the pods of all namespaces.",
		Args: cobra.ExactArgs(1),
	}
	cmd.Flags().String("kubeconfig", "", "kubeconfig to use, instead of $KUBECONFIG or ~/.kube/config")
	cmd.Flags().String("context", "", "context of the kubeconfig to use")
	cmd.Flags().StringP("namespace", "n", "", "namespace of the pod, instead of the context's")
	cmd.Flags().StringP("output", "o", "text", "text or json")
	cmd.Flags().String("config", "", "the running scheduler's KubeSchedulerConfiguration, if it has one")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		program, err := findScheduler()
		if err != nil {
			return err
		}
		words := []string{"explain"}
		cmd.Flags().Visit(func(f *pflag.Flag) { words = append(words, "--"+f.Name+"="+f.Value.String()) })
		explain := exec.CommandContext(cmd.Context(), program, append(words, "--", args[0])...)
		// A kubeconfig's credential plugin may ask the user something.
		explain.Stdin, explain.Stdout, explain.Stderr = os.Stdin, cmd.OutOrStdout(), cmd.ErrOrStderr()
		err = explain.Run()
		if failed, ok := errors.AsType[*exec.ExitError](err); ok && failed.Exited() {
			return ExitStatus(failed.ExitCode())
		}
		return err
	}
	return cmd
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
	return "", fmt.Errorf("`why` needs the program %s, which is neither in %s nor on the PATH", schedulerProgram, folder)
}
