// Package cgroup keeps the kubepods tree: a cgroup for all pods, one for each lower QoS class and
// one for each pod, under upstream's names, on cgroup v1 and v2, directly or through systemd.
// The containers' own cgroups below them belong to the runtime.
package cgroup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Options describe the tree.
type Options struct {
	Root      string // the parent of kubepods
	Systemd   bool
	PerQOS    bool // without it there is no tree, and the runtime places containers
	CPUQuota  bool
	CPUPeriod int64
	PodPIDs   int64
	AllPods   Limits
}

// Tree is the cgroups of all pods.
type Tree struct {
	opts  Options
	fs    filesystem
	units *systemd // nil with the cgroupfs driver
	top   name

	mu        sync.Mutex
	burstable map[types.UID]int64 // CPU requests, which add up to the class's shares
}

var classes = []corev1.PodQOSClass{corev1.PodQOSGuaranteed, corev1.PodQOSBurstable, corev1.PodQOSBestEffort}

// Open makes the upper levels of the tree, or adopts them.
func Open(ctx context.Context, opts Options) (*Tree, error) {
	fs, err := findFilesystem()
	if err != nil {
		return nil, err
	}
	root := name(strings.FieldsFunc(opts.Root, func(r rune) bool { return r == '/' }))
	t := &Tree{opts: opts, fs: fs, top: root.child("kubepods"), burstable: map[types.UID]int64{}}
	if !opts.PerQOS {
		return t, nil
	}
	if opts.Systemd {
		t.units = &systemd{v2: fs.v2}
	}
	if err := t.ensure(ctx, t.top, opts.AllPods); err != nil {
		return nil, err
	}
	for _, class := range classes[1:] {
		if t.fs.exists(t.class(class).path(opts.Systemd)) {
			continue // its pods keep their weight until they are adopted
		}
		if err := t.ensure(ctx, t.class(class), Limits{CPUShares: minShares}); err != nil {
			return nil, err
		}
	}
	return t, nil
}

// V2 reports whether the machine uses the unified hierarchy.
func (t *Tree) V2() bool { return t.fs.v2 }

// Swap reports whether the kernel can limit a v2 cgroup's use of swap.
func (t *Tree) Swap() bool {
	return len(words(filepath.Join(mountPoint, t.top.path(t.opts.Systemd), "memory.swap.max"))) > 0
}

func (t *Tree) class(class corev1.PodQOSClass) name {
	if class == corev1.PodQOSGuaranteed {
		return t.top
	}
	return t.top.child(strings.ToLower(string(class)))
}

func (t *Tree) pod(class corev1.PodQOSClass, uid types.UID) name {
	return t.class(class).child("pod" + string(uid))
}

// Path is the pod's cgroup, which the runtime takes as the parent of its containers.
func (t *Tree) Path(pod *corev1.Pod) string {
	if !t.opts.PerQOS {
		return ""
	}
	return t.pod(QOS(pod), pod.UID).path(t.opts.Systemd)
}

// Limits returns the settings that Ensure gives the pod's cgroup.
func (t *Tree) Limits(pod *corev1.Pod) Limits {
	l := podLimits(pod, t.opts.CPUPeriod)
	l.PIDs = max(t.opts.PodPIDs, 0)
	if !t.opts.CPUQuota {
		l.CPUQuota = 0
	}
	return l
}

// Ensure makes the pod's cgroup if it is missing, and gives it the limits.
func (t *Tree) Ensure(ctx context.Context, pod *corev1.Pod, limits Limits) error {
	if !t.opts.PerQOS {
		return nil
	}
	class := QOS(pod)
	if err := t.ensure(ctx, t.pod(class, pod.UID), limits); err != nil {
		return err
	}
	if class != corev1.PodQOSBurstable {
		return nil
	}
	requests := Requests(pod)
	return t.weighBurstable(ctx, pod.UID, requests.Cpu().MilliValue())
}

// Remove ends whatever still runs in the pod's cgroup and removes it.
func (t *Tree) Remove(ctx context.Context, uid types.UID) error {
	if !t.opts.PerQOS {
		return nil
	}
	var errs []error
	for _, class := range classes {
		n := t.pod(class, uid)
		path := n.path(t.opts.Systemd)
		if t.units != nil && t.fs.exists(path) {
			errs = append(errs, t.units.stop(ctx, n))
		}
		errs = append(errs, t.fs.remove(path))
	}
	return errors.Join(append(errs, t.weighBurstable(ctx, uid, 0))...)
}

// Pods lists the pods that have a cgroup.
func (t *Tree) Pods() []types.UID {
	if !t.opts.PerQOS {
		return nil
	}
	var uids []types.UID
	for _, class := range classes {
		entries, _ := os.ReadDir(filepath.Join(t.fs.dir("memory"), t.class(class).path(t.opts.Systemd))) // no folder, no pods
		for _, entry := range entries {
			last := entry.Name()
			if t.opts.Systemd {
				last = strings.TrimSuffix(last[strings.LastIndex(last, "-")+1:], ".slice")
				last = strings.ReplaceAll(last, "_", "-")
			}
			if uid, ok := strings.CutPrefix(last, "pod"); ok && entry.IsDir() {
				uids = append(uids, types.UID(uid))
			}
		}
	}
	return uids
}

func (t *Tree) weighBurstable(ctx context.Context, uid types.UID, milliCPU int64) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.burstable[uid] == milliCPU {
		return nil
	}
	total := milliCPU - t.burstable[uid]
	for _, request := range t.burstable {
		total += request
	}
	if err := t.ensure(ctx, t.class(corev1.PodQOSBurstable), Limits{CPUShares: Shares(total)}); err != nil {
		return err
	}
	if t.burstable[uid] = milliCPU; milliCPU == 0 {
		delete(t.burstable, uid)
	}
	return nil
}

func (t *Tree) ensure(ctx context.Context, n name, limits Limits) error {
	path := n.path(t.opts.Systemd)
	if t.units != nil {
		if err := t.units.ensure(ctx, n, limits); err != nil {
			return fmt.Errorf("setting up %s through systemd: %w", n.slice(), err)
		}
	}
	if err := t.fs.ensure(path, limits); err != nil {
		return fmt.Errorf("setting up cgroup %s: %w", path, err)
	}
	return nil
}
