package volume

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/kubelet/internal/mounts"
)

// SubPath returns a host path that shows one path inside a volume, making it if it is missing.
// index is the mount's place in the container's list.
//
// The pod controls the volume's links and may swap them at any time. So the kernel resolves the
// path confined to the volume, and what is mounted is the open file, not a name.
func (h *Host) SubPath(uid types.UID, name string, v Ready, subPath, container string, index int, bidirectional bool) (string, error) {
	if !filepath.IsLocal(subPath) {
		return "", fmt.Errorf("subPath %q must be relative and stay inside volume %q", subPath, name)
	}
	fd, err := openBeneath(v.Path, subPath)
	if errors.Is(err, unix.EXDEV) {
		return "", fmt.Errorf("subPath %q leads out of volume %q", subPath, name)
	} else if err != nil {
		return "", fmt.Errorf("opening subPath %q of volume %q: %w", subPath, name, err)
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return "", err
	}
	target := h.Dirs.Pod(uid, "volume-subpaths", name, container, strconv.Itoa(index))
	if err := mounts.RemoveBinds(target); err != nil {
		return "", err
	}
	if err := os.MkdirAll(filepath.Dir(target), 0o750); err != nil {
		return "", err
	}
	if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		err = os.Mkdir(target, 0o750)
	} else {
		err = os.WriteFile(target, nil, 0o640)
	}
	if err != nil {
		return "", err
	}
	if err := mounts.Bind(procPath(fd), target); err != nil || bidirectional {
		return target, err
	}
	// Teardown cannot do this for a bind that a later mount on its source has covered.
	return target, mounts.OneWay(target)
}

// openBeneath opens path below root. Missing folders are made with root's mode.
func openBeneath(root, path string) (int, error) {
	rootFD, err := unix.Open(root, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer unix.Close(rootFD)
	open := func(path string) (fd int, err error) {
		how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_MAGICLINKS}
		for range 10 { // EAGAIN: a rename or mount elsewhere made the kernel unsure
			if fd, err = unix.Openat2(rootFD, path, how); !errors.Is(err, unix.EAGAIN) {
				break
			}
		}
		return fd, err
	}
	if fd, err := open(path); !errors.Is(err, unix.ENOENT) {
		return fd, err
	}
	var stat unix.Stat_t
	if err := unix.Fstat(rootFD, &stat); err != nil {
		return -1, err
	}
	mode := stat.Mode & 0o7777
	fd, err := open(".")
	if err != nil {
		return -1, err
	}
	walked := "."
	for part := range strings.SplitSeq(filepath.Clean(path), "/") {
		made := unix.Mkdirat(fd, part, mode)
		unix.Close(fd)
		if made != nil && !errors.Is(made, unix.EEXIST) {
			return -1, made
		}
		walked += "/" + part
		if fd, err = open(walked); err != nil {
			return -1, err
		}
		if made == nil {
			if err := unix.Chmod(procPath(fd), mode); err != nil { // mkdir applied the umask
				unix.Close(fd)
				return -1, err
			}
		}
	}
	return fd, nil
}

func procPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }
