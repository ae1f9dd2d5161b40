// Package mounts mounts, unmounts and removes folders with one promise: nothing is ever deleted
// across a mount point.
package mounts

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Mounted reports whether something is mounted at path. Nothing is at a path that does not exist.
func Mounted(path string) (bool, error) {
	mounted, err := mountinfo.Mounted(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return mounted, err
}

// Tmpfs mounts memory of the given size at dir, or resizes what is there.
func Tmpfs(dir string, size int64) error {
	mounted, err := Mounted(dir)
	if err != nil {
		return err
	}
	var flags uintptr
	if mounted {
		flags = unix.MS_REMOUNT
	}
	options := fmt.Sprintf("size=%d", size)
	// Secrets must not reach the disk by way of swap. Kernels before 6.4 lack the option.
	if unix.Mount("tmpfs", dir, "tmpfs", flags, options+",noswap") == nil {
		return nil
	}
	// One that holds more than the new size keeps its old one, and stays usable.
	if err := unix.Mount("tmpfs", dir, "tmpfs", flags, options); err != nil && (!mounted || !errors.Is(err, unix.EINVAL)) {
		return fmt.Errorf("mounting a tmpfs at %s: %w", dir, err)
	}
	return nil
}

// Bind shows source at target, which must exist.
func Bind(source, target string) error {
	if err := unix.Mount(source, target, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("mounting %s at %s: %w", source, target, err)
	}
	return nil
}

// OneWay lets mounts reach a bind from its source, and nothing go back, unmounts included.
func OneWay(bind string) error {
	if err := unix.Mount("", bind, "", unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("ending propagation from %s: %w", bind, err)
	}
	return nil
}

// RemoveBinds is Remove for binds of folders that are not ours. A bind shares its source's mounts,
// so it is cut loose first: unmounting a copy would otherwise unmount the host's original.
func RemoveBinds(dir string) error {
	points, err := below(dir)
	if err != nil {
		return err
	}
	for _, point := range points {
		// EINVAL and ENOENT: another mount hides it.
		err := unix.Mount("", point, "", unix.MS_REC|unix.MS_PRIVATE, "")
		if err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("making %s private: %w", point, err)
		}
	}
	return Remove(dir)
}

// Unmount takes away all that is mounted at or below dir.
func Unmount(dir string) error {
	points, err := below(dir)
	if err != nil {
		return err
	}
	for _, point := range points {
		// EINVAL and ENOENT: it went with another mount of its peer group.
		err := unix.Unmount(point, unix.UMOUNT_NOFOLLOW)
		if err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("unmounting %s: %w", point, err)
		}
	}
	return nil
}

// Remove unmounts and then deletes dir. If any mount remains, it deletes nothing.
func Remove(dir string) error {
	if err := Unmount(dir); err != nil {
		return err
	}
	points, err := below(dir)
	if err != nil {
		return err
	}
	if len(points) > 0 {
		return fmt.Errorf("not removing %s: %s is still mounted", dir, points[0])
	}
	return os.RemoveAll(dir)
}

// below lists the mount points at or below dir, the latest and deepest first.
func below(dir string) ([]string, error) {
	dir, err := filepath.EvalSymlinks(dir) // the kernel lists real paths, and the root folder is often a link
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	all, err := mountinfo.GetMounts(nil)
	if err != nil {
		return nil, fmt.Errorf("listing mounts: %w", err)
	}
	var points []string
	for _, m := range slices.Backward(all) {
		if point := strings.TrimSuffix(m.Mountpoint, "//deleted"); point == dir || strings.HasPrefix(point, dir+"/") {
			points = append(points, point)
		}
	}
	slices.SortStableFunc(points, func(a, b string) int { return strings.Count(b, "/") - strings.Count(a, "/") })
	return points, nil
}

// GiveToGroup applies a pod's fsGroup to a volume: the group owns it all, and may read and write it.
func GiveToGroup(dir string, group int64, onlyIfRootDiffers bool) error {
	const file, folder = 0o660, 0o770 | fs.ModeSetgid
	var stat unix.Stat_t
	if onlyIfRootDiffers && unix.Stat(dir, &stat) == nil && int64(stat.Gid) == group && stat.Mode&0o2770 == 0o2770 {
		return nil
	}
	// Another pod may be swapping files for links meanwhile: the root keeps every change inside.
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	give := func(path string) error {
		info, err := root.Lstat(path)
		if err != nil {
			return err
		}
		if err := root.Lchown(path, -1, int(group)); err != nil || info.Mode()&fs.ModeSymlink != 0 {
			return err
		}
		if info.IsDir() {
			return root.Chmod(path, info.Mode()|folder)
		}
		return root.Chmod(path, info.Mode()|file)
	}
	err = fs.WalkDir(root.FS(), ".", func(path string, _ fs.DirEntry, err error) error {
		if err == nil && path != "." {
			err = give(path)
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("applying fsGroup %d to %s: %w", group, dir, err)
	}
	return give(".") // last, because it stands for the whole
}
