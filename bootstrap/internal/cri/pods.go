package cri

import (
	"context"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// HasReadyPod reports whether a pod with the labels has not been stopped.
func HasReadyPod(ctx context.Context, socket string, labels map[string]string) (found bool, err error) {
	err = with(socket, func(runtime runtimeapi.RuntimeServiceClient) error {
		pods, err := runtime.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{Filter: &runtimeapi.PodSandboxFilter{
			LabelSelector: labels, State: &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY},
		}})
		found = len(pods.GetItems()) > 0
		return err
	})
	return found, err
}
