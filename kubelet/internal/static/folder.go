// Package static reads the pods that are defined by files on the node.
//
// A file that stops parsing goes on standing for its last good pod, across restarts too: a typo
// must not take the control plane down.
package static

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/fsnotify/fsnotify"
	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/kubelet/internal/event"
	"kermo.dev/kubelet/internal/layout"
)

// settle lets an editor finish a save that takes several steps.
const settle = 100 * time.Millisecond

// Folder is staticPodPath: a folder of manifests, or one file.
type Folder struct {
	Path     string
	Node     string
	LastGood string // where copies of the last good manifests are kept
	Period   time.Duration
	Log      *zap.Logger
	Events   event.Subject

	parsed   map[string]parsed
	reported map[string]bool
}

type parsed struct {
	data     string
	pod      *corev1.Pod
	problems []error
}

// Run calls set with all pods, at the start and after each change, until ctx ends.
func (f *Folder) Run(ctx context.Context, set func([]*corev1.Pod)) {
	var changes <-chan fsnotify.Event
	var overflows <-chan error
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		f.Log.Warn("inotify is not available; changes to static pods are seen every fileCheckFrequency", zap.Error(err))
	} else {
		defer watcher.Close()
		changes, overflows = watcher.Events, watcher.Errors
	}
	for {
		period := f.Period
		if watcher != nil && watcher.Add(f.Path) != nil {
			period = min(period, time.Second) // it does not exist yet
		}
		pods, problems, err := f.Read()
		if err == nil {
			set(pods)
		} else {
			problems = []error{err}
		}
		f.report(problems)
		select {
		case <-ctx.Done():
			return
		case <-time.After(period):
		case err := <-overflows:
			f.Log.Warn("watching the static pods; reading them again", zap.Error(err))
		case <-changes:
			for quiet := time.After(settle); quiet != nil; {
				select {
				case <-changes:
				case <-quiet:
					quiet = nil
				}
			}
		}
	}
}

// report tells of each problem once.
func (f *Folder) report(problems []error) {
	now := map[string]bool{}
	for _, problem := range problems {
		if now[problem.Error()] = true; !f.reported[problem.Error()] {
			f.Log.Warn("static pod manifest", zap.Error(problem))
			f.Events.Warn("BadStaticPodManifest", "%v", problem)
		}
	}
	f.reported = now
}

// Read returns the pods, and what is wrong with the files. Of two files for one pod, the first
// by name counts.
func (f *Folder) Read() (pods []*corev1.Pod, problems []error, err error) {
	files, err := f.list()
	if err != nil {
		return nil, nil, err
	}
	before, owners := f.parsed, map[string]string{}
	f.parsed = map[string]parsed{}
	for _, file := range files {
		name := filepath.Base(file)
		if file != f.Path && isLeftover(name) {
			problems = append(problems, fmt.Errorf("%s is ignored: its name marks it as a backup", file))
			continue
		}
		p := f.load(file, before[name])
		f.parsed[name], problems = p, append(problems, p.problems...)
		if p.pod == nil {
			continue
		}
		key := p.pod.Namespace + "/" + p.pod.Name
		if owner, taken := owners[key]; taken {
			problems = append(problems, fmt.Errorf("%s is ignored: %s also defines the pod %s", file, owner, key))
			continue
		}
		owners[key], pods = file, append(pods, p.pod)
	}
	copies, _ := os.ReadDir(f.LastGood) // no folder, no copies
	for _, entry := range copies {
		if _, present := f.parsed[entry.Name()]; !present {
			if err := os.Remove(filepath.Join(f.LastGood, entry.Name())); err != nil {
				problems = append(problems, err)
			}
		}
	}
	return pods, problems, nil
}

func (f *Folder) list() (files []string, err error) {
	info, err := os.Stat(f.Path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case !info.IsDir():
		return []string{f.Path}, nil
	}
	entries, err := os.ReadDir(f.Path)
	for _, entry := range entries {
		file := filepath.Join(f.Path, entry.Name())
		if info, err := os.Stat(file); !strings.HasPrefix(entry.Name(), ".") && (err != nil || info.Mode().IsRegular()) {
			files = append(files, file)
		}
	}
	return files, err
}

func isLeftover(name string) bool {
	suffixes := []string{"~", "#", ".bak", ".backup", ".old", ".orig", ".save", ".swp", ".tmp", ".rpmnew", ".rpmsave", ".dpkg-dist", ".dpkg-new", ".dpkg-old"}
	return slices.ContainsFunc(suffixes, func(suffix string) bool { return strings.HasSuffix(name, suffix) })
}

func (f *Folder) load(file string, before parsed) parsed {
	data, err := os.ReadFile(file)
	if err == nil && before.data == string(data) && len(data) > 0 {
		return before
	}
	p := parsed{data: string(data)}
	if err == nil {
		p.pod, p.problems, err = parse(file, data, f.Node)
	}
	kept := filepath.Join(f.LastGood, filepath.Base(file))
	good, keptErr := os.ReadFile(kept)
	if err == nil {
		if string(good) != p.data {
			if err := layout.WriteFile(kept, data, 0o600); err != nil {
				p.problems = append(p.problems, fmt.Errorf("keeping a copy of %s: %w", file, err))
			}
		}
		return p
	}
	if p.pod = before.pod; p.pod == nil && keptErr == nil {
		p.pod, _, _ = parse(kept, good, f.Node) // it parsed when it was kept
	}
	if p.pod != nil {
		err = fmt.Errorf("%w; the file's last good pod keeps running", err)
	}
	p.problems = []error{err}
	return p
}
