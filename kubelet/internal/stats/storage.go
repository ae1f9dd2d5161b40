package stats

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/machine"
	"kermo.dev/kubelet/internal/pods"
)

func (c *Collector) addNodeStorage(ctx context.Context, node *statsapi.NodeStats, now metav1.Time) {
	if disk, err := machine.ReadDisk(c.Pods.Dirs.Root); err == nil {
		node.Fs = ptr.To(diskStats(disk))
	}
	if disk, err := c.Pods.Images.Disk(ctx); err == nil {
		node.Runtime = &statsapi.RuntimeStats{ImageFs: ptr.To(diskStats(disk)), ContainerFs: ptr.To(diskStats(disk))}
	}
	running, limit := machine.Tasks()
	node.Rlimit = &statsapi.RlimitStats{Time: now, MaxPID: ptr.To(int64(limit)), NumOfRunningProcesses: ptr.To(int64(running))}
	node.Network = interfaces(os.Getpid(), now)
}

// addStorage measures a pod's logs and volumes, and sums up what it keeps on the node's own disk.
func (c *Collector) addStorage(s *statsapi.PodStats, pod *pods.Pod, age time.Duration) {
	var bytes, inodes uint64
	count := func(part statsapi.FsStats) {
		bytes, inodes = bytes+ptr.Deref(part.UsedBytes, 0), inodes+ptr.Deref(part.InodesUsed, 0)
	}
	for i := range s.Containers {
		container := &s.Containers[i]
		container.Logs = ptr.To(c.folder(filepath.Join(c.Pods.Dirs.Logs(pod.Pod), container.Name), age))
		count(*container.Logs)
		count(*container.Rootfs)
	}
	for _, v := range pod.Spec.Volumes {
		ready, mounted := pod.Volumes[v.Name]
		if !mounted || v.HostPath != nil {
			continue
		}
		volume := statsapi.VolumeStats{Name: v.Name}
		if v.ConfigMap != nil || v.EmptyDir != nil && v.EmptyDir.Medium == corev1.StorageMediumDefault {
			volume.FsStats = c.folder(ready.Path, age)
			count(volume.FsStats)
		} else if disk, err := machine.ReadDisk(ready.Path); err == nil {
			volume.FsStats = diskStats(disk)
		}
		if ready.Claim != "" {
			volume.PVCRef = &statsapi.PVCReference{Name: ready.Claim, Namespace: pod.Namespace}
		}
		s.VolumeStats = append(s.VolumeStats, volume)
	}
	s.EphemeralStorage = &statsapi.FsStats{Time: metav1.Now(), UsedBytes: &bytes, InodesUsed: &inodes}
}

func diskStats(d machine.Disk) statsapi.FsStats {
	return statsapi.FsStats{
		Time: metav1.Now(), CapacityBytes: &d.Capacity, AvailableBytes: &d.Available, UsedBytes: &d.Used,
		Inodes: &d.Inodes, InodesFree: &d.InodesFree, InodesUsed: ptr.To(d.Inodes - d.InodesFree),
	}
}

// folder adds up the blocks below dir, unless that was done less than age ago.
func (c *Collector) folder(dir string, age time.Duration) statsapi.FsStats {
	c.mu.Lock()
	s := c.folders[dir]
	c.mu.Unlock()
	if time.Since(s.Time.Time) < age {
		return s
	}
	var bytes, inodes, device uint64
	linked := map[uint64]bool{}
	// Files come and go during the walk; those that cannot be read count as nothing.
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		var stat syscall.Stat_t
		if err != nil || syscall.Lstat(path, &stat) != nil || linked[stat.Ino] {
			return nil
		}
		if path == dir {
			device = stat.Dev
		} else if stat.Dev != device && entry.IsDir() {
			return fs.SkipDir
		}
		if !entry.IsDir() && stat.Nlink > 1 {
			linked[stat.Ino] = true
		}
		bytes, inodes = bytes+uint64(stat.Blocks)*512, inodes+1
		return nil
	})
	disk, _ := machine.ReadDisk(dir)
	s = diskStats(disk)
	s.UsedBytes, s.InodesUsed = &bytes, &inodes
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.folders == nil {
		c.folders = map[string]statsapi.FsStats{}
	}
	c.folders[dir] = s
	return s
}

// network reads the counters of a pod that has a network of its own.
func (c *Collector) network(ctx context.Context, pod *pods.Pod, now metav1.Time) *statsapi.NetworkStats {
	if pod.Spec.HostNetwork {
		return nil
	}
	pid, err := c.Pods.Runtime.SandboxPID(ctx, pod.Seen.Live().ID)
	if err != nil {
		return nil
	}
	return interfaces(pid, now)
}

func interfaces(pid int, now metav1.Time) *statsapi.NetworkStats {
	table, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/dev", pid))
	if err != nil {
		return nil
	}
	return parseInterfaces(string(table), now)
}

func parseInterfaces(table string, now metav1.Time) *statsapi.NetworkStats {
	s := &statsapi.NetworkStats{Time: now}
	for line := range strings.Lines(table) {
		name, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		fields := strings.Fields(rest)
		if len(fields) < 16 || name == "lo" || strings.HasPrefix(name, "veth") {
			continue
		}
		column := func(i int) *uint64 {
			n, _ := strconv.ParseUint(fields[i], 10, 64)
			return &n
		}
		link := statsapi.InterfaceStats{Name: name, RxBytes: column(0), RxErrors: column(2), TxBytes: column(8), TxErrors: column(10)}
		if s.Interfaces = append(s.Interfaces, link); name == "eth0" {
			s.InterfaceStats = link
		}
	}
	return s
}
