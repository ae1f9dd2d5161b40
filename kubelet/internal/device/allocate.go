package device

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	deviceapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"kermo.dev/kubelet/internal/device/checkpoint"
	"kermo.dev/staging/podspec"
)

const ledgerFile = deviceapi.DevicePluginPath + "kubelet_internal_checkpoint"

// ledger is what is kept on disk.
type ledger struct {
	// Resources have had a plugin, so a container that asks for one must wait for it.
	Resources map[corev1.ResourceName]bool
	Grants    []grant
}

type grant struct {
	Pod       types.UID
	Container string
	Resource  corev1.ResourceName
	IDs       []string
	Answer    []byte // the plugin's last
}

func (p *Plugins) load() error {
	entries, devices, err := checkpoint.Read(ledgerFile)
	if err != nil {
		return fmt.Errorf("reading which devices are in use (drain the node and remove %s to start afresh): %w", ledgerFile, err)
	}
	p.ledger.Resources = map[corev1.ResourceName]bool{}
	for name := range devices {
		p.ledger.Resources[corev1.ResourceName(name)] = true
	}
	for _, e := range entries {
		g := grant{types.UID(e.PodUID), e.ContainerName, corev1.ResourceName(e.ResourceName), slices.Concat(slices.Collect(maps.Values(e.DeviceIDs))...), e.AllocResp}
		if _, err := os.Stat(p.dirs.Pod(g.Pod)); !os.IsNotExist(err) {
			p.ledger.Grants, p.ledger.Resources[g.Resource] = append(p.ledger.Grants, g), true
		}
	}
	return nil
}

func (g grant) sameHolder(other grant) bool {
	return g.Pod == other.Pod && g.Container == other.Container && g.Resource == other.Resource
}

func (p *Plugins) save() error {
	var entries []checkpoint.PodDevicesEntry
	for _, g := range p.ledger.Grants {
		entries = append(entries, checkpoint.PodDevicesEntry{
			PodUID: string(g.Pod), ContainerName: g.Container, ResourceName: string(g.Resource),
			DeviceIDs: checkpoint.DevicesPerNUMA{checkpoint.AnyNUMA: g.IDs}, AllocResp: g.Answer,
		})
	}
	devices := map[string][]string{}
	for name := range p.ledger.Resources {
		if devices[string(name)] = nil; p.plugins[name] != nil {
			devices[string(name)] = slices.Sorted(maps.Keys(p.plugins[name].healthy))
		}
	}
	return checkpoint.Write(ledgerFile, entries, devices)
}

// keep adds a plugin's answer to a grant.
func (p *Plugins) keep(g grant, answer *deviceapi.ContainerAllocateResponse) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if i := slices.IndexFunc(p.ledger.Grants, g.sameHolder); i >= 0 {
		p.ledger.Grants[i].Answer, err = proto.Marshal(answer)
	}
	return errors.Join(err, p.save())
}

// Release frees a pod's devices.
func (p *Plugins) Release(uid types.UID) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	before := len(p.ledger.Grants)
	if p.ledger.Grants = slices.DeleteFunc(p.ledger.Grants, func(g grant) bool { return g.Pod == uid }); len(p.ledger.Grants) == before {
		return nil
	}
	return p.save()
}

// Attach adds a container's devices to its configuration. Each run of it gets the same ones.
func (p *Plugins) Attach(ctx context.Context, pod *corev1.Pod, c *corev1.Container, config *runtimeapi.ContainerConfig) error {
	for _, name := range slices.Sorted(maps.Keys(c.Resources.Limits)) {
		amount := c.Resources.Limits[name]
		g := grant{Pod: pod.UID, Container: c.Name, Resource: name}
		found, ids, err := p.choose(ctx, pod, g, int(amount.Value()))
		if err == nil && found != nil {
			var answer *deviceapi.ContainerAllocateResponse
			if answer, err = found.allocate(ctx, ids); err == nil {
				addDevices(config, answer)
				err = p.keep(g, answer)
			}
		}
		if err != nil {
			return fmt.Errorf("devices of %s: %w", name, err)
		}
	}
	return nil
}

// choose returns no plugin for a resource that is not a device's.
func (p *Plugins) choose(ctx context.Context, pod *corev1.Pod, g grant, count int) (*plugin, []string, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	found := p.plugins[g.Resource]
	if !p.ledger.Resources[g.Resource] || count == 0 {
		return nil, nil, nil
	} else if found == nil {
		return nil, nil, errors.New("their plugin is not registered")
	}
	if i := slices.IndexFunc(p.ledger.Grants, g.sameHolder); i >= 0 {
		return found, p.ledger.Grants[i].IDs, nil
	}
	// The scheduler counts on a pod reusing the devices of its finished init containers.
	taken, reusable := map[string]bool{}, map[string]bool{}
	for _, other := range p.ledger.Grants {
		finished := other.Pod == pod.UID && slices.ContainsFunc(pod.Spec.InitContainers, func(c corev1.Container) bool {
			return c.Name == other.Container && !podspec.IsSidecar(&c)
		})
		for _, id := range other.IDs {
			if other.Resource == g.Resource {
				taken[id], reusable[id] = taken[id] || !finished, finished
			}
		}
	}
	var first, free []string
	for _, id := range slices.Sorted(maps.Keys(found.healthy)) {
		if found.healthy[id] && !taken[id] {
			if free = append(free, id); reusable[id] && len(first) < count {
				first = append(first, id)
			}
		}
	}
	if len(free) < count {
		return nil, nil, fmt.Errorf("%d are needed, and only %d are healthy and free", count, len(free))
	}
	for _, id := range slices.Concat(first, found.prefers(ctx, free, first, count), free) {
		if len(g.IDs) < count && slices.Contains(free, id) && !slices.Contains(g.IDs, id) {
			g.IDs = append(g.IDs, id)
		}
	}
	p.ledger.Grants = append(p.ledger.Grants, g)
	return found, g.IDs, p.save()
}

// prefers asks which devices go well together. The answer is only advice, and so is its absence.
func (p *plugin) prefers(ctx context.Context, free, must []string, count int) []string {
	if !p.options.GetPreferredAllocationAvailable {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	reply, err := p.GetPreferredAllocation(ctx, &deviceapi.PreferredAllocationRequest{
		ContainerRequests: []*deviceapi.ContainerPreferredAllocationRequest{{AvailableDeviceIDs: free, MustIncludeDeviceIDs: must, AllocationSize: int32(count)}},
	})
	if err != nil || len(reply.ContainerResponses) == 0 {
		return nil
	}
	return reply.ContainerResponses[0].DeviceIDs
}

func (p *plugin) allocate(ctx context.Context, ids []string) (*deviceapi.ContainerAllocateResponse, error) {
	reply, err := p.Allocate(ctx, &deviceapi.AllocateRequest{ContainerRequests: []*deviceapi.ContainerAllocateRequest{{DevicesIds: ids}}})
	if err != nil {
		return nil, err
	}
	if len(reply.ContainerResponses) == 0 {
		return nil, errors.New("their plugin's answer names no container")
	}
	if p.options.PreStartRequired {
		_, err = p.PreStartContainer(ctx, &deviceapi.PreStartContainerRequest{DevicesIds: ids})
	}
	return reply.ContainerResponses[0], err
}

func addDevices(config *runtimeapi.ContainerConfig, r *deviceapi.ContainerAllocateResponse) {
	for key, value := range r.Envs { // first, so that the container's own win
		config.Envs = slices.Insert(config.Envs, 0, &runtimeapi.KeyValue{Key: key, Value: []byte(value)})
	}
	for _, m := range r.Mounts {
		config.Mounts = append(config.Mounts, &runtimeapi.Mount{HostPath: m.HostPath, ContainerPath: m.ContainerPath, Readonly: m.ReadOnly})
	}
	for _, d := range r.Devices {
		config.Devices = append(config.Devices, &runtimeapi.Device{HostPath: d.HostPath, ContainerPath: d.ContainerPath, Permissions: d.Permissions})
	}
	for _, d := range r.CdiDevices {
		config.CDIDevices = append(config.CDIDevices, &runtimeapi.CDIDevice{Name: d.Name})
	}
	for key, value := range r.Annotations {
		config.Annotations[key] = cmp.Or(config.Annotations[key], value)
	}
}
