// Package cri is the little that kermoadm asks of a container runtime.
package cri

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const callTimeout = time.Minute

func with(socket string, use func(runtimeapi.RuntimeServiceClient) error) error {
	conn, err := grpc.NewClient(socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	return use(runtimeapi.NewRuntimeServiceClient(conn))
}

// Name asks the runtime at the socket what it is.
func Name(ctx context.Context, socket string) (name string, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	err = with(socket, func(runtime runtimeapi.RuntimeServiceClient) error {
		answer, err := runtime.Version(ctx, &runtimeapi.VersionRequest{})
		name = answer.GetRuntimeName()
		return err
	})
	return name, err
}

// RemovePods stops and removes every pod, which also gives back its address.
func RemovePods(ctx context.Context, socket string) error {
	return with(socket, func(runtime runtimeapi.RuntimeServiceClient) error {
		listing, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		pods, err := runtime.ListPodSandbox(listing, &runtimeapi.ListPodSandboxRequest{})
		failures := []error{err}
		for _, pod := range pods.GetItems() {
			removing, cancel := context.WithTimeout(ctx, callTimeout)
			// Removal stops the pod first.
			if _, err := runtime.RemovePodSandbox(removing, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: pod.Id}); err != nil {
				failures = append(failures, fmt.Errorf("removing the pod %s: %w", pod.GetMetadata().GetName(), err))
			}
			cancel()
		}
		return errors.Join(failures...)
	})
}
