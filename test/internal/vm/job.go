package vm

import (
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

//go:embed boot.sh
var bootScript string

// The two ways in which the guest goes on from boot.sh, and ends.
const (
	plainInit = `
mount -t cgroup2 cgroup2 /sys/fs/cgroup
sh /job/run || true
echo o >/proc/sysrq-trigger
sleep 60
`
	// Stock units would spend minutes on hardware and disks that are not there.
	systemdInit = `
mkdir -p /etc/systemd/system /etc/systemd/system-generators
for unit in /usr/lib/systemd/system/sysinit.target.wants/* /usr/lib/systemd/system/sockets.target.wants/* /usr/lib/systemd/system/timers.target.wants/*; do
	case $unit in *journald.s* | */dbus.*) ;; *) masks="$masks ${unit##*/}" ;; esac
done
for unit in $masks; do busybox ln -sf /dev/null "/etc/systemd/system/$unit"; done
for generator in /usr/lib/systemd/system-generators/*; do busybox ln -s /dev/null "/etc/systemd/system-generators/${generator##*/}"; done
cat >/etc/systemd/system/test.service <<UNIT
[Unit]
Wants=dbus.socket dbus.service systemd-logind.service
After=dbus.service systemd-logind.service
[Service]
ExecStart=sh -c 'sh /job/run; systemctl poweroff'
UNIT
exec /usr/lib/systemd/systemd --unit=test.service
`
	linkUp = `
modprobe virtio_net
busybox ip address add ` + IP + `/24 dev eth0
busybox ip link set eth0 up
busybox ip route add default via 10.0.2.2
`
)

// fromHost is what the host's programs need of its /etc.
var fromHost = []string{"alternatives", "group", "iproute2", "ld.so.cache", "os-release", "passwd", "protocols", "services"}

// A job is the folder that host and guest share: what to run, and how that went.
type job struct {
	dir     string
	folders []string
}

func (j job) path(name string) string { return filepath.Join(j.dir, name) }

func writeJob(t *testing.T, options Options) job {
	t.Helper()
	program, err := os.Executable()
	harness.Must(t, err)
	work, err := os.Getwd()
	harness.Must(t, err)
	j := job{dir: t.TempDir(), folders: append([]string{harness.Root(t), filepath.Dir(program)}, options.Folders...)}
	env := append([]string{insideVariable + "=1"}, options.Env...)
	if options.Systemd || options.Link {
		env = append(env, harness.AlreadyConfined)
	}
	if peers := os.Getenv("KERMO_PEER"); peers != "" {
		dir := filepath.Dir(harness.PeerBin(t, "kubelet"))
		env, j.folders = append(env, "KERMO_PEER="+peers, "KERMO_PEER_DIR="+dir), append(j.folders, dir)
	}
	slices.Sort(j.folders) // a folder before those inside it
	j.folders = slices.Compact(j.folders)

	const path = "export PATH=/usr/sbin:/usr/bin HOME=/root\n"
	init := path
	if options.Link {
		init += linkUp
	}
	if options.Systemd {
		init += systemdInit
	} else {
		init += plainInit
	}
	command := slices.Concat([]string{"env"}, env, []string{program, "-test.v", "-test.run=^" + regexp.QuoteMeta(t.Name()) + "$"})
	for name, text := range map[string]string{
		"boot.sh": bootScript, "init": init, "folders": strings.Join(j.folders, "\n") + "\n",
		// The prefix keeps `go test` from taking the guest's report for its own.
		"run": fmt.Sprintf("%scd %s\n{ %s; echo $? >/job/status; } 2>&1 </dev/null | sed -u 's/^/| /' >/dev/ttyS1\n", path, quote(work), quote(command...)),

		"etc/machine-id": strings.Repeat("1", 32) + "\n", "etc/hosts": "127.0.0.1 localhost guest\n", "etc/resolv.conf": "",
	} {
		harness.WriteFile(t, j.path(name), text)
		harness.Must(t, os.Chmod(j.path(name), 0o644))
	}
	for _, name := range fromHost {
		if _, err := os.Lstat("/etc/" + name); err == nil {
			harness.Must(t, exec.Command("cp", "-a", "/etc/"+name, j.path("etc")).Run())
		}
	}
	return j
}

func quote(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	}
	return strings.Join(quoted, " ")
}

func (j job) outcome() error {
	status, err := os.ReadFile(j.path("status"))
	if err != nil {
		return errors.New("it went off before the test had ended")
	}
	if code := strings.TrimSpace(string(status)); code != "0" {
		return fmt.Errorf("the test ended with status %s", code)
	}
	return nil
}
