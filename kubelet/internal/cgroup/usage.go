package cgroup

import (
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
)

// Usage is what the processes in a cgroup use.
type Usage struct {
	CPUNanos                uint64
	Memory, WorkingSet, RSS uint64
	Tasks                   uint64 // processes and threads: each takes a process ID
}

// PodUsage reads a pod's cgroup. It reports false if there is none.
func (t *Tree) PodUsage(pod *corev1.Pod) (Usage, bool) { return t.usage(t.Path(pod)) }

// TotalUsage reads the cgroup of all pods. It reports false if there is none.
func (t *Tree) TotalUsage() (Usage, bool) { return t.usage(t.top.path(t.opts.Systemd)) }

func (t *Tree) usage(path string) (Usage, bool) {
	if !t.opts.PerQOS || !t.fs.exists(path) {
		return Usage{}, false
	}
	read := func(controller, file, key string) uint64 {
		return after(words(filepath.Join(t.fs.dir(controller), path, file)), key)
	}
	u := Usage{Tasks: read("pids", "pids.current", "")}
	var inactive uint64
	if t.fs.v2 {
		u.CPUNanos = read("cpu", "cpu.stat", "usage_usec") * 1000
		u.Memory, u.RSS = read("memory", "memory.current", ""), read("memory", "memory.stat", "anon")
		inactive = read("memory", "memory.stat", "inactive_file")
	} else {
		u.CPUNanos = read("cpuacct", "cpuacct.usage", "")
		u.Memory, u.RSS = read("memory", "memory.usage_in_bytes", ""), read("memory", "memory.stat", "total_rss")
		inactive = read("memory", "memory.stat", "total_inactive_file")
	}
	u.WorkingSet = u.Memory - min(inactive, u.Memory)
	return u, true
}
