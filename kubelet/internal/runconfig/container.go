package runconfig

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/cgroup"
	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/layout"
	"kermo.dev/kubelet/internal/volume"
)

var unexpanded = regexp.MustCompile(`\$\([^)]+\)`)

// Run is one run of a container that is about to be created.
type Run struct {
	Pod               *corev1.Pod // with its addresses in the status
	Spec              *corev1.Container
	Image             *runtimeapi.Image
	Volumes           volume.Set
	Restarts, Crashes int32
	// PIDTarget is the container whose processes an ephemeral container joins.
	PIDTarget string
}

// Container returns a run's configuration, and makes the files that it mounts.
func (b *Builder) Container(ctx context.Context, run Run) (*runtimeapi.ContainerConfig, error) {
	pod, c := run.Pod, run.Spec
	security, err := b.containerSecurity(pod, c, run.Image)
	if err != nil {
		return nil, err
	}
	if run.PIDTarget != "" && security.NamespaceOptions.Pid == runtimeapi.NamespaceMode_CONTAINER {
		security.NamespaceOptions.Pid, security.NamespaceOptions.TargetId = runtimeapi.NamespaceMode_TARGET, run.PIDTarget
	}
	env, err := b.environment(ctx, pod, c)
	if err != nil {
		return nil, err
	}
	config := &runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: c.Name, Attempt: uint32(run.Restarts)},
		Image:    &runtimeapi.ImageSpec{Image: run.Image.Id, UserSpecifiedImage: c.Image},
		Command:  expandAll(c.Command, env), Args: expandAll(c.Args, env), WorkingDir: c.WorkingDir,
		Labels: identity(pod), Annotations: annotations(run), LogPath: layout.LogFile(c.Name, run.Restarts),
		Stdin: c.Stdin, StdinOnce: c.StdinOnce, Tty: c.TTY,
		Linux: &runtimeapi.LinuxContainerConfig{Resources: b.Resources(pod, c), SecurityContext: security},
	}
	config.Labels[cri.LabelContainerName] = c.Name
	for _, name := range slices.Sorted(maps.Keys(env)) {
		config.Envs = append(config.Envs, &runtimeapi.KeyValue{Key: name, Value: []byte(env[name])})
	}
	for i := range c.VolumeMounts {
		mount, err := b.mount(run, i, env)
		if err != nil {
			return nil, err
		}
		config.Mounts = append(config.Mounts, mount)
	}
	if err := nestSubPaths(run, config.Mounts); err != nil {
		return nil, err
	}
	own, err := b.ownFiles(run)
	if err != nil {
		return nil, err
	}
	config.Mounts = append(config.Mounts, own...)
	return config, os.MkdirAll(filepath.Join(b.Dirs.Logs(pod), c.Name), 0o755)
}

func annotations(run Run) map[string]string {
	c := run.Spec
	a := map[string]string{
		cri.AnnotationHash:          cri.Hash(c),
		cri.AnnotationRestarts:      strconv.Itoa(int(run.Restarts)),
		cri.AnnotationCrashes:       strconv.Itoa(int(run.Crashes)),
		cri.AnnotationMessagePath:   c.TerminationMessagePath,
		cri.AnnotationMessagePolicy: string(c.TerminationMessagePolicy),
		cri.AnnotationGracePeriod:   strconv.FormatInt(ptr.Deref(run.Pod.Spec.TerminationGracePeriodSeconds, 30), 10),
	}
	if c.Lifecycle != nil && c.Lifecycle.PreStop != nil {
		hook, _ := json.Marshal(c.Lifecycle.PreStop) // API types always encode
		a[cri.AnnotationPreStop] = string(hook)
	}
	if len(c.Ports) > 0 {
		ports, _ := json.Marshal(c.Ports)
		a[cri.AnnotationPorts] = string(ports)
	}
	return a
}

func (b *Builder) mount(run Run, index int, env map[string]string) (*runtimeapi.Mount, error) {
	m := run.Spec.VolumeMounts[index]
	v := run.Volumes[m.Name]
	mount := &runtimeapi.Mount{
		HostPath: v.Path, ContainerPath: path.Join("/", m.MountPath), Readonly: m.ReadOnly || v.ReadOnly, SelinuxRelabel: v.Relabel,
	}
	switch ptr.Deref(m.MountPropagation, corev1.MountPropagationNone) {
	case corev1.MountPropagationHostToContainer:
		mount.Propagation = runtimeapi.MountPropagation_PROPAGATION_HOST_TO_CONTAINER
	case corev1.MountPropagationBidirectional:
		mount.Propagation = runtimeapi.MountPropagation_PROPAGATION_BIDIRECTIONAL
	}
	if mode := ptr.Deref(m.RecursiveReadOnly, corev1.RecursiveReadOnlyDisabled); mode != corev1.RecursiveReadOnlyDisabled {
		mount.RecursiveReadOnly = slices.ContainsFunc(b.Health.Report().Handlers, func(h *runtimeapi.RuntimeHandler) bool {
			return h.Name == "" && h.GetFeatures().GetRecursiveReadOnlyMounts()
		})
		if mode == corev1.RecursiveReadOnlyEnabled && !mount.RecursiveReadOnly {
			return nil, fmt.Errorf("volume %q: the runtime does not support recursiveReadOnly", m.Name)
		}
	}
	subPath := m.SubPath
	if m.SubPathExpr != "" {
		subPath = expand(m.SubPathExpr, env)
		// An empty variable would silently widen the mount to the folder above.
		set := maps.Clone(env)
		maps.DeleteFunc(set, func(_, value string) bool { return value == "" })
		if subPath != expand(m.SubPathExpr, set) || unexpanded.MatchString(subPath) {
			return nil, fmt.Errorf("subPathExpr %q uses a variable that is empty or not set", m.SubPathExpr)
		}
	}
	var err error
	if subPath != "" {
		bidirectional := mount.Propagation == runtimeapi.MountPropagation_PROPAGATION_BIDIRECTIONAL
		mount.HostPath, err = b.Volumes.SubPath(run.Pod.UID, m.Name, v, subPath, run.Spec.Name, index, bidirectional)
	}
	return mount, err
}

// nestSubPaths makes the mount points of subPaths that lie inside a projected volume: that is read-only,
// so the runtime cannot. mounts stand for the container's volumeMounts, in their order.
func nestSubPaths(run Run, mounts []*runtimeapi.Mount) error {
	whole := func(m corev1.VolumeMount) bool { return m.SubPath == "" && m.SubPathExpr == "" }
	for i, outer := range run.Spec.VolumeMounts {
		v := run.Volumes[outer.Name]
		if !v.Projected || !whole(outer) {
			continue
		}
		for j, inner := range run.Spec.VolumeMounts {
			below, nested := strings.CutPrefix(mounts[j].ContainerPath, mounts[i].ContainerPath+"/")
			if !nested || whole(inner) {
				continue
			}
			if err := v.MountPoint(below, mounts[j].HostPath); err != nil {
				return fmt.Errorf("making the mount point %s inside volume %q: %w", inner.MountPath, outer.Name, err)
			}
		}
	}
	return nil
}

// ownFiles returns the mounts of /etc/hosts and of the termination message.
func (b *Builder) ownFiles(run Run) ([]*runtimeapi.Mount, error) {
	pod, c := run.Pod, run.Spec
	var mounts []*runtimeapi.Mount
	if !slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return path.Clean(m.MountPath) == "/etc/hosts" }) {
		hosts, err := b.writeHosts(pod)
		if err != nil {
			return nil, fmt.Errorf("writing /etc/hosts: %w", err)
		}
		mounts = append(mounts, &runtimeapi.Mount{HostPath: hosts, ContainerPath: "/etc/hosts", SelinuxRelabel: true})
	}
	if c.TerminationMessagePath != "" {
		file := b.Dirs.Pod(pod.UID, "containers", c.Name, strconv.Itoa(int(run.Restarts)))
		// Any user in the container may write it.
		if err := errors.Join(os.MkdirAll(filepath.Dir(file), 0o750), os.WriteFile(file, nil, 0o666), os.Chmod(file, 0o666)); err != nil {
			return nil, fmt.Errorf("making the termination message file: %w", err)
		}
		mounts = append(mounts, &runtimeapi.Mount{HostPath: file, ContainerPath: c.TerminationMessagePath, SelinuxRelabel: true})
	}
	return mounts, nil
}

// Resources returns a container's cgroup settings. They equal upstream's, so that adopting its
// containers does not look like a resize.
func (b *Builder) Resources(pod *corev1.Pod, c *corev1.Container) *runtimeapi.LinuxContainerResources {
	cpuLimit, memoryLimit := Limit(pod, c, corev1.ResourceCPU), Limit(pod, c, corev1.ResourceMemory)
	request, asked := c.Resources.Requests[corev1.ResourceCPU]
	if !asked {
		request = *cpuLimit
	}
	r := &runtimeapi.LinuxContainerResources{
		CpuShares: cgroup.Shares(request.MilliValue()), MemoryLimitInBytes: memoryLimit.Value(), OomScoreAdj: b.oomScore(pod, c),
	}
	if b.CPUQuota {
		r.CpuPeriod, r.CpuQuota = b.CPUPeriod, cgroup.Quota(cpuLimit.MilliValue(), b.CPUPeriod)
	}
	if b.Cgroups.V2() {
		r.Unified = map[string]string{}
		if b.GroupOOMKill {
			r.Unified["memory.oom.group"] = "1"
		}
		if b.Cgroups.Swap() {
			r.Unified["memory.swap.max"] = "0"
		}
	}
	return r
}

// Limit is a container's own limit or, if it has none, its pod's. Zero means neither has one.
func Limit(pod *corev1.Pod, c *corev1.Container, name corev1.ResourceName) *resource.Quantity {
	limit := c.Resources.Limits[name]
	if limit.IsZero() && pod.Spec.Resources != nil {
		limit = pod.Spec.Resources.Limits[name]
	}
	return &limit
}

// oomScore ranks a container for the kernel: the less it asked for, the sooner it goes.
func (b *Builder) oomScore(pod *corev1.Pod, c *corev1.Container) int64 {
	const guaranteed, bestEffort = -997, 1000
	switch class := cgroup.QOS(pod); {
	case class == corev1.PodQOSGuaranteed || pod.Spec.PriorityClassName == "system-node-critical":
		return guaranteed
	case class == corev1.PodQOSBestEffort:
		return bestEffort
	}
	score := bestEffort - int64(1000*c.Resources.Requests.Memory().AsApproximateFloat64()/b.Capacity.Memory().AsApproximateFloat64())
	return min(max(score, 1000+guaranteed), bestEffort-1)
}
