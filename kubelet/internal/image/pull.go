// Package image makes sure that a container's image is on the node, and removes images that
// nothing has used for a while.
package image

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/event"
	"kermo.dev/kubelet/internal/objects"
)

// Why a container waits, as kubectl shows it.
const (
	ReasonPull      = "ErrImagePull"
	ReasonBackOff   = "ImagePullBackOff"
	ReasonNeverPull = "ErrImageNeverPull"
	ReasonInspect   = "ImageInspectError"
)

// Store is the node's images.
type Store struct {
	Runtime *cri.Client
	Objects *objects.Store
	Events  event.Sink
	Log     *zap.Logger
	// DockerConfigs are the files that may hold the node's own registry credentials.
	DockerConfigs []string
	// Slots has room for as many pulls as may run at once.
	Slots  chan struct{}
	Policy Policy

	diskPath atomic.Pointer[string]
	mu       sync.Mutex
	used     map[string]usage // by image ID
}

// Ensure returns a container's image, pulled if its policy says so. On failure it gives the reason
// for the container's status. Ending ctx cancels the pull.
func (s *Store) Ensure(ctx context.Context, pod *corev1.Pod, c *corev1.Container, sandbox *runtimeapi.PodSandboxConfig) (*runtimeapi.Image, string, error) {
	events := s.Events.Container(pod, c.Name)
	image, err := s.find(ctx, c.Image)
	switch {
	case err != nil:
		return nil, ReasonInspect, err
	case image != nil && c.ImagePullPolicy != corev1.PullAlways:
		events.Normal("Pulled", "Image %q is already on the node", c.Image)
		return image, "", nil
	case c.ImagePullPolicy == corev1.PullNever:
		return nil, ReasonNeverPull, fmt.Errorf("image %q is not on the node, and imagePullPolicy is Never", c.Image)
	}
	events.Normal("Pulling", "Pulling image %q", c.Image)
	began := time.Now()
	ref, err := s.pull(ctx, pod, c.Image, sandbox)
	if err != nil {
		return nil, ReasonPull, fmt.Errorf("pulling image %q: %w", c.Image, err)
	}
	if image, err = s.find(ctx, ref); err != nil {
		return nil, ReasonInspect, err
	} else if image == nil {
		return nil, ReasonPull, fmt.Errorf("image %q was removed right after its pull", c.Image)
	}
	events.Normal("Pulled", "Pulled image %q (%d bytes) in %v", c.Image, image.Size, time.Since(began).Round(time.Millisecond))
	return image, "", nil
}

func (s *Store) find(ctx context.Context, name string) (*runtimeapi.Image, error) {
	reply, err := s.Runtime.Images.ImageStatus(ctx, &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: name}})
	if err != nil {
		return nil, fmt.Errorf("looking up image %q: %s", name, cri.Message(err))
	}
	if reply.Image != nil {
		s.note(reply.Image.Id, true)
	}
	return reply.Image, nil
}

func (s *Store) pull(ctx context.Context, pod *corev1.Pod, name string, sandbox *runtimeapi.PodSandboxConfig) (string, error) {
	logins := s.keyring(ctx, pod).lookUp(name)
	if len(logins) == 0 {
		logins = append(logins, nil)
	}
	select {
	case s.Slots <- struct{}{}:
		defer func() { <-s.Slots }()
	case <-ctx.Done():
		return "", ctx.Err()
	}
	var errs []error
	for _, login := range logins {
		reply, err := s.Runtime.Images.PullImage(ctx, &runtimeapi.PullImageRequest{
			Image: &runtimeapi.ImageSpec{Image: name, UserSpecifiedImage: name}, Auth: login, SandboxConfig: sandbox,
		})
		if err == nil {
			return reply.ImageRef, nil
		}
		errs = append(errs, errors.New(cri.Message(err)))
	}
	return "", errors.Join(errs...)
}
