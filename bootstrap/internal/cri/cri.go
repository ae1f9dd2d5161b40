// Package cri is the little that kermoadm asks of a container runtime.
package cri

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const callTimeout = time.Minute

func dial(socket string) (*grpc.ClientConn, error) {
	return grpc.NewClient(socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
}

func with(socket string, use func(runtimeapi.RuntimeServiceClient) error) error {
	conn, err := dial(socket)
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

// Ready returns why the runtime cannot run containers, if it cannot.
func Ready(ctx context.Context, socket string) error {
	return with(socket, func(runtime runtimeapi.RuntimeServiceClient) error {
		answer, err := runtime.Status(ctx, &runtimeapi.StatusRequest{})
		for _, condition := range answer.GetStatus().GetConditions() {
			if condition.Type == runtimeapi.RuntimeReady && !condition.Status {
				return fmt.Errorf("the runtime is not ready: %s", condition.Message)
			}
		}
		return err
	})
}

// Containers lists those of one name in a namespace's pods, running or not.
func Containers(ctx context.Context, socket, namespace, name string) (containers []*runtimeapi.Container, err error) {
	err = with(socket, func(runtime runtimeapi.RuntimeServiceClient) error {
		answer, err := runtime.ListContainers(ctx, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{
			LabelSelector: map[string]string{"io.kubernetes.pod.namespace": namespace, "io.kubernetes.container.name": name},
		}})
		containers = answer.GetContainers()
		return err
	})
	return containers, err
}

// HasImage reports whether the runtime has an image.
func HasImage(ctx context.Context, socket, image string) (bool, error) {
	conn, err := dial(socket)
	if err != nil {
		return false, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	answer, err := runtimeapi.NewImageServiceClient(conn).ImageStatus(ctx, &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: image}})
	return answer.GetImage() != nil, err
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

// Load imports an image archive into containerd, with the ctr in the folder programs. The image is
// pinned, since no registry could give back one that the kubelet had collected. It is unpacked when
// first used: a worker never runs most of Kermo's images.
func Load(ctx context.Context, programs, socket, archive string) error {
	output, err := exec.CommandContext(ctx, programs+"/ctr", "--address", strings.TrimPrefix(socket, "unix://"), "--namespace", "k8s.io",
		"images", "import", "--local", "--no-unpack", "--label", "io.cri-containerd.pinned=pinned", archive).CombinedOutput()
	if err != nil {
		return fmt.Errorf("loading %s: %w: %s", archive, err, bytes.TrimSpace(output))
	}
	return nil
}
