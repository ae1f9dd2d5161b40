package machine

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/uuid"
)

// rootFolder builds a node's file tree. After the first failure every step does nothing.
type rootFolder struct {
	path string
	err  error
}

func (r *rootFolder) do(what string, step func() error) {
	if r.err == nil {
		if err := step(); err != nil {
			r.err = fmt.Errorf("setting up the node's %s: %w", what, err)
		}
	}
}

func (r *rootFolder) prepare() {
	// Before anything is mounted, so that nothing reaches the host.
	r.do("mount namespace", func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") })
	r.bind(r.path, "/", 0)
}

func (r *rootFolder) mount(kind, target string, flags uintptr, options string) {
	r.do(target, func() error {
		if err := os.MkdirAll(r.path+target, 0o755); err != nil {
			return err
		}
		return unix.Mount(kind, r.path+target, kind, flags, options)
	})
}

// bind also drops the source's nodev and nosuid, which a home folder often has and containers cannot live with.
func (r *rootFolder) bind(source, target string, flags uintptr) {
	r.do(target, func() error {
		if err := os.MkdirAll(r.path+target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(source, r.path+target, "", unix.MS_BIND, ""); err != nil {
			return err
		}
		return unix.Mount("", r.path+target, "", unix.MS_BIND|unix.MS_REMOUNT|flags, "")
	})
}

func (r *rootFolder) link(target, to string) {
	r.do(target, func() error {
		if err := os.Symlink(to, r.path+target); !errors.Is(err, fs.ErrExist) {
			return err
		}
		return nil
	})
}

// mountSystem lends the node the host's programs and libraries.
func (r *rootFolder) mountSystem() {
	for _, folder := range []string{"/usr", "/bin", "/sbin", "/lib", "/lib64"} {
		if to, err := os.Readlink(folder); err == nil {
			r.link(folder, to)
		} else if _, err := os.Stat(folder); err == nil {
			r.bind(folder, folder, unix.MS_RDONLY)
		}
	}
	r.mount("tmpfs", "/run", unix.MS_NOSUID, "mode=755")
	r.mount("tmpfs", "/tmp", unix.MS_NOSUID|unix.MS_NODEV, "mode=1777")
	r.link("/var/run", "../run")
}

func (r *rootFolder) mountKernel() {
	const plain = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	r.mount("proc", "/proc", plain, "")
	r.mount("sysfs", "/sys", plain, "")
	r.do("/sys", func() error {
		return unix.Mount("", r.path+"/sys", "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|plain, "")
	})
	// A kubelet sets these when it finds other values, and they are the whole machine's. It gets
	// private copies instead. The boot ID is how it learns of a power cut.
	for setting, value := range map[string]string{
		"vm/overcommit_memory":      "1",
		"vm/panic_on_oom":           "0",
		"kernel/panic":              "10",
		"kernel/panic_on_oops":      "1",
		"kernel/keys/root_maxkeys":  "1000000",
		"kernel/keys/root_maxbytes": "25000000",
		"kernel/random/boot_id":     string(uuid.NewUUID()),
	} {
		r.do(setting, func() error {
			stand := filepath.Join(r.path, privateSettings, setting)
			if err := errors.Join(os.MkdirAll(filepath.Dir(stand), 0o755), os.WriteFile(stand, []byte(value+"\n"), 0o644)); err != nil {
				return err
			}
			if err := unix.Mount(stand, filepath.Join(r.path, "proc/sys", setting), "", unix.MS_BIND, ""); !errors.Is(err, unix.ENOENT) {
				return err
			}
			return nil // this kernel lacks the setting
		})
	}
}

const privateSettings = "/run/sysctl"

// BootID returns that of the node whose first process is pid.
func BootID(pid int) (string, error) {
	id, err := os.ReadFile(fmt.Sprintf("/proc/%d/root%s/kernel/random/boot_id", pid, privateSettings))
	return strings.TrimSpace(string(id)), err
}

// mountDevices gives the node no disk of the host's, so that no privileged pod finds one by accident.
func (r *rootFolder) mountDevices() {
	r.mount("tmpfs", "/dev", unix.MS_NOSUID, "mode=755")
	r.mount("devpts", "/dev/pts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,ptmxmode=666,mode=620")
	r.mount("tmpfs", "/dev/shm", unix.MS_NOSUID|unix.MS_NODEV, "mode=1777")
	for _, device := range []struct {
		name               string
		major, minor, mode uint32
	}{
		{"null", 1, 3, 0o666}, {"zero", 1, 5, 0o666}, {"full", 1, 7, 0o666}, {"random", 1, 8, 0o666},
		{"urandom", 1, 9, 0o666}, {"kmsg", 1, 11, 0o400}, {"tty", 5, 0, 0o666},
	} {
		r.do("/dev/"+device.name, func() error {
			path := r.path + "/dev/" + device.name
			return errors.Join(unix.Mknod(path, unix.S_IFCHR, int(unix.Mkdev(device.major, device.minor))), unix.Chmod(path, device.mode))
		})
	}
	r.link("/dev/ptmx", "pts/ptmx")
	r.link("/dev/fd", "/proc/self/fd")
	for fd, name := range []string{"stdin", "stdout", "stderr"} {
		r.link("/dev/"+name, fmt.Sprint("/proc/self/fd/", fd))
	}
}
