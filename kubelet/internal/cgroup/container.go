package cgroup

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
)

// Detail is what a container's cgroup tells and the runtime's statistics do not.
type Detail struct {
	Periods, ThrottledPeriods, ThrottledNanos uint64
	Cache, Swap                               uint64
}

// container finds a container's cgroup.
func (t *Tree) container(pod *corev1.Pod, id string) (path string, found bool) {
	// Each runtime and driver puts something else around the ID.
	names := []string{id, "cri-containerd-" + id + ".scope", "crio-" + id + ".scope", "crio-" + id}
	parent := t.Path(pod)
	i := slices.IndexFunc(names, func(name string) bool { return t.fs.exists(filepath.Join(parent, name)) })
	if i < 0 {
		return "", false
	}
	return filepath.Join(parent, names[i]), true
}

// Processes counts the processes of a container, without their threads.
func (t *Tree) Processes(pod *corev1.Pod, id string) (n uint64) {
	path, found := t.container(pod, id)
	if !found {
		return 0
	}
	// The runtime or the container may have put them further down.
	_ = filepath.WalkDir(filepath.Join(t.fs.dir("memory"), path), func(dir string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() { // a cgroup that has just gone holds none
			n += uint64(len(words(filepath.Join(dir, "cgroup.procs"))))
		}
		return nil
	})
	return n
}

// ContainerDetail reads a container's cgroup. It reports false if there is none.
func (t *Tree) ContainerDetail(pod *corev1.Pod, id string) (Detail, bool) {
	path, found := t.container(pod, id)
	if !found {
		return Detail{}, false
	}
	read := func(controller, file string) []string {
		return words(filepath.Join(t.fs.dir(controller), path, file))
	}
	cpu, memory := read("cpu", "cpu.stat"), read("memory", "memory.stat")
	d := Detail{Periods: after(cpu, "nr_periods"), ThrottledPeriods: after(cpu, "nr_throttled")}
	if t.fs.v2 {
		d.ThrottledNanos, d.Cache, d.Swap = after(cpu, "throttled_usec")*1000, after(memory, "file"), after(read("memory", "memory.swap.current"), "")
	} else {
		d.ThrottledNanos, d.Cache, d.Swap = after(cpu, "throttled_time"), after(memory, "total_cache"), after(memory, "total_swap")
	}
	return d, true
}

// PastOOMKills counts the processes that the kernel killed for lack of memory in those of a pod's containers
// whose cgroups have gone. Only cgroup v2 keeps that count.
func (t *Tree) PastOOMKills(pod *corev1.Pod) uint64 {
	path := t.Path(pod)
	if !t.fs.v2 || path == "" {
		return 0
	}
	dir := filepath.Join(t.fs.dir("memory"), path)
	kills := func(child string) uint64 { return after(words(filepath.Join(dir, child, "memory.events")), "oom_kill") }
	past := kills("")
	children, _ := os.ReadDir(dir) // a cgroup that has gone has counted nothing
	for _, child := range children {
		if child.IsDir() {
			past -= min(past, kills(child.Name()))
		}
	}
	return past
}

// after returns the number after key, or with no key the first.
func after(fields []string, key string) uint64 {
	for i, field := range fields {
		if key == "" || i > 0 && fields[i-1] == key {
			n, _ := strconv.ParseUint(field, 10, 64)
			return n
		}
	}
	return 0
}
