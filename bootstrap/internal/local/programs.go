package local

import (
	"bytes"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
)

// nodePrograms are what a node needs of bin/, beside all of cni/ and images/.
var nodePrograms = []string{
	"kermoadm", "kermo-kubelet", "kermo-etcd-ops", "kubectl", "containerd", "containerd-shim-runc-v2", "ctr", "runc", "cni/loopback",
	"images/pause.tar", "images/etcd.tar", "images/apiserver.tar", "images/controller-manager.tar", "images/scheduler.tar",
	"images/proxy.tar", "images/netd.tar", "images/coredns.tar", "images/etcd-ops.tar", "images/cloud-controller-manager.tar",
}

// unitPrograms are needed as well where the control plane runs as units, and not from its images.
var unitPrograms = []string{"etcd", "kermo-apiserver", "kermo-controller-manager", "kermo-scheduler"}

// findPrograms maps the files that nodes get to where they are now.
func findPrograms(shape state, options Options) (map[string]string, error) {
	settings, _, err := initSettings(shape, options)
	if err != nil {
		return nil, err
	}
	needed, overrides := nodePrograms, options.Overrides
	if settings.Cluster.Kermo.RunAs == config.RunAsSystemd {
		needed = slices.Concat(nodePrograms, unitPrograms)
	}
	own, err := layout.Programs()
	if err != nil {
		return nil, err
	}
	found := map[string]string{}
	for _, pattern := range slices.Concat(needed, []string{"cni/*", "images/*.tar"}) {
		names, _ := fs.Glob(os.DirFS(own), pattern)
		for _, name := range names {
			found[name] = filepath.Join(own, name)
		}
	}
	if overrides != "" {
		err := fs.WalkDir(os.DirFS(overrides), ".", func(name string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				found[name] = filepath.Join(overrides, name)
			}
			return err
		})
		if err != nil {
			return nil, fmt.Errorf("reading --overrides %s: %w", overrides, err)
		}
	}
	delete(found, metricsImage) // only a cluster that asks for it pays for loading it
	missing := slices.DeleteFunc(slices.Clone(needed), func(name string) bool { return found[name] != "" })
	if len(missing) > 0 {
		return nil, fmt.Errorf("%s lacks %s: run `make build`", own, strings.Join(missing, ", "))
	}
	return found, nil
}

// copyPrograms gives the cluster its own copy, so that it outlives a rebuild or a `make clean`.
func (c *Cluster) copyPrograms(options Options) error {
	if files.Exists(c.path(programsFolder)) {
		c.noteNewerPrograms(options)
		return nil
	}
	programs, err := findPrograms(c.state, options)
	if err != nil {
		return err
	}
	partial := c.path(nodesFolder, "programs.partial")
	if err := os.RemoveAll(partial); err != nil {
		return err
	}
	for name, source := range programs {
		if err := files.Copy(filepath.Join(partial, name), source); err != nil {
			return err
		}
	}
	return os.Rename(partial, c.path(programsFolder))
}

// noteNewerPrograms keeps someone who has just rebuilt from believing that the cluster runs that build.
func (c *Cluster) noteNewerPrograms(options Options) {
	programs, err := findPrograms(c.state, options)
	if err != nil && options.Overrides != "" {
		fmt.Fprintln(c.out, "warning:", err)
	}
	for _, name := range slices.Sorted(maps.Keys(programs)) {
		ours, _ := os.ReadFile(c.path(programsFolder, name))
		if theirs, _ := os.ReadFile(programs[name]); !bytes.Equal(ours, theirs) {
			fmt.Fprintf(c.out, "note: the cluster keeps the programs that it was made with, and %s is another; `down` and `up` make a new one\n", programs[name])
			return
		}
	}
}
