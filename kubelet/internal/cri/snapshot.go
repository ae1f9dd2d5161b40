package cri

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// The states of a container.
const (
	Created = runtimeapi.ContainerState_CONTAINER_CREATED
	Running = runtimeapi.ContainerState_CONTAINER_RUNNING
	Exited  = runtimeapi.ContainerState_CONTAINER_EXITED
	Unknown = runtimeapi.ContainerState_CONTAINER_UNKNOWN
)

// Snapshot is what the runtime holds of one pod. Its entries are never changed, so snapshots share them.
type Snapshot struct {
	Sandboxes  []*Sandbox   // newest first
	Containers []*Container // for each name, newest first
}

// Sandbox is one incarnation of a pod's namespaces.
type Sandbox struct {
	ID      string
	Attempt uint32
	Ready   bool
	IPs     []string
}

// Container is one run of one of a pod's containers.
type Container struct {
	ID, SandboxID, Name string
	State               runtimeapi.ContainerState
	Restarts, Crashes   int32
	Hash                string
	Started, Finished   time.Time
	ExitCode            int32
	Reason, Message     string
	Image, ImageRef     string
	LogPath             string
	// MessageFile is the host's side of the termination message.
	MessageFile string
	Annotations map[string]string
	Resources   *runtimeapi.LinuxContainerResources
	User        *runtimeapi.LinuxContainerUser
}

// Alive reports whether the container may have processes.
func (c *Container) Alive() bool { return c.State == Running || c.State == Unknown }

// Live returns the sandbox in which containers can run, or nil.
func (s Snapshot) Live() *Sandbox {
	if len(s.Sandboxes) > 0 && s.Sandboxes[0].Ready {
		return s.Sandboxes[0]
	}
	return nil
}

// Latest returns the newest run of the named container, or nil.
func (s Snapshot) Latest(name string) *Container { return s.Run(name, 0) }

// Run returns the run that is age runs older than the newest, or nil.
func (s Snapshot) Run(name string, age int) *Container {
	for _, c := range s.Containers {
		if c.Name != name {
			continue
		}
		if age == 0 {
			return c
		}
		age--
	}
	return nil
}

// Observe reads a pod's state. It asks for details only where the state differs from before.
func (c *Client) Observe(ctx context.Context, uid types.UID, before Snapshot) (Snapshot, error) {
	selector := map[string]string{LabelPodUID: string(uid)}
	sandboxes, err := c.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{Filter: &runtimeapi.PodSandboxFilter{LabelSelector: selector}})
	if err != nil {
		return before, fmt.Errorf("listing sandboxes: %w", err)
	}
	containers, err := c.ListContainers(ctx, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{LabelSelector: selector}})
	if err != nil {
		return before, fmt.Errorf("listing containers: %w", err)
	}
	var now Snapshot
	for _, item := range sandboxes.Items {
		ready := item.State == runtimeapi.PodSandboxState_SANDBOX_READY
		if i := slices.IndexFunc(before.Sandboxes, func(s *Sandbox) bool { return s.ID == item.Id && s.Ready == ready }); i >= 0 {
			now.Sandboxes = append(now.Sandboxes, before.Sandboxes[i])
			continue
		}
		reply, err := c.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: item.Id})
		if err == nil {
			now.Sandboxes = append(now.Sandboxes, sandboxOf(reply.Status))
		} else if IgnoreGone(err) != nil {
			return before, fmt.Errorf("reading sandbox %s: %w", item.Id, err)
		}
	}
	for _, item := range containers.Containers {
		if i := slices.IndexFunc(before.Containers, func(c *Container) bool { return c.ID == item.Id && c.State == item.State }); i >= 0 {
			now.Containers = append(now.Containers, before.Containers[i])
			continue
		}
		reply, err := c.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: item.Id})
		if err == nil {
			now.Containers = append(now.Containers, containerOf(item.PodSandboxId, reply.Status))
		} else if IgnoreGone(err) != nil {
			return before, fmt.Errorf("reading container %s: %w", item.Id, err)
		}
	}
	// Counters give the order, not times: the clock may have been set back.
	slices.SortFunc(now.Sandboxes, func(a, b *Sandbox) int { return cmp.Compare(b.Attempt, a.Attempt) })
	slices.SortFunc(now.Containers, func(a, b *Container) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(b.Restarts, a.Restarts))
	})
	return now, nil
}

func sandboxOf(s *runtimeapi.PodSandboxStatus) *Sandbox {
	sandbox := &Sandbox{ID: s.Id, Attempt: s.GetMetadata().GetAttempt(), Ready: s.State == runtimeapi.PodSandboxState_SANDBOX_READY}
	if ip := s.GetNetwork().GetIp(); ip != "" {
		sandbox.IPs = []string{ip}
		for _, more := range s.Network.AdditionalIps {
			sandbox.IPs = append(sandbox.IPs, more.Ip)
		}
	}
	return sandbox
}

func containerOf(sandboxID string, s *runtimeapi.ContainerStatus) *Container {
	crashes, _ := strconv.ParseInt(s.Annotations[AnnotationCrashes], 10, 32) // upstream's containers have none
	c := &Container{
		ID: s.Id, SandboxID: sandboxID, Name: s.GetMetadata().GetName(), State: s.State,
		Restarts: int32(s.GetMetadata().GetAttempt()), Crashes: int32(crashes), Hash: s.Annotations[AnnotationHash],
		Started: timeOf(s.StartedAt), Finished: timeOf(s.FinishedAt),
		ExitCode: s.ExitCode, Reason: s.Reason, Message: s.Message,
		Image: s.GetImage().GetImage(), ImageRef: s.ImageRef, LogPath: s.LogPath, Annotations: s.Annotations,
		Resources: s.GetResources().GetLinux(), User: s.GetUser().GetLinux(),
	}
	for _, mount := range s.Mounts {
		if mount.ContainerPath == s.Annotations[AnnotationMessagePath] {
			c.MessageFile = mount.HostPath
		}
	}
	return c
}

func timeOf(nanos int64) time.Time {
	if nanos <= 0 {
		return time.Time{}
	}
	return time.Unix(0, nanos)
}
