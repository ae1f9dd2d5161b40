// Package machine reads what the host is and has, from /proc, /etc and its network links.
package machine

import (
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/utils/cpuset"

	"kermo.dev/staging/version"
)

// Info describes the host for its Node's status.
func Info(runtimeVersion string) corev1.NodeSystemInfo {
	info := corev1.NodeSystemInfo{
		MachineID: read("/etc/machine-id"), SystemUUID: read("/sys/class/dmi/id/product_uuid"),
		BootID: read("/proc/sys/kernel/random/boot_id"), KernelVersion: read("/proc/sys/kernel/osrelease"),
		OSImage: "Linux", OperatingSystem: runtime.GOOS, Architecture: runtime.GOARCH,
		ContainerRuntimeVersion: runtimeVersion, KubeletVersion: version.Full,
	}
	for line := range strings.Lines(read("/etc/os-release")) {
		if name, ok := strings.CutPrefix(line, "PRETTY_NAME="); ok {
			info.OSImage = strings.Trim(name, "\"'\n")
		}
	}
	return info
}

// Capacity measures the host's processors and memory, and the filesystem that holds dir.
func Capacity(dir string) (corev1.ResourceList, error) {
	cpus := runtime.NumCPU() // only those that the kubelet itself may use
	if online, err := cpuset.Parse(read("/sys/devices/system/cpu/online")); err == nil && online.Size() > 0 {
		cpus = online.Size()
	}
	memory := ReadMemory()
	if memory.Total == 0 {
		return nil, errors.New("/proc/meminfo does not give MemTotal")
	}
	disk, err := ReadDisk(dir)
	if err != nil {
		return nil, err
	}
	return corev1.ResourceList{
		corev1.ResourceCPU:              *resource.NewQuantity(int64(cpus), resource.DecimalSI),
		corev1.ResourceMemory:           *resource.NewQuantity(int64(memory.Total), resource.BinarySI),
		corev1.ResourceEphemeralStorage: *resource.NewQuantity(int64(disk.Capacity), resource.BinarySI),
	}, nil
}

// Memory is the host's memory in bytes.
type Memory struct{ Total, Free, Available, Anonymous, Swap uint64 }

// ReadMemory reads /proc/meminfo.
func ReadMemory() Memory { return parseMemory(read("/proc/meminfo")) }

func parseMemory(table string) Memory {
	var m Memory
	into := map[string]*uint64{"MemTotal:": &m.Total, "MemFree:": &m.Free, "MemAvailable:": &m.Available, "AnonPages:": &m.Anonymous, "SwapTotal:": &m.Swap}
	for line := range strings.Lines(table) {
		if fields := strings.Fields(line); len(fields) > 1 && into[fields[0]] != nil {
			*into[fields[0]] = number(fields[1]) << 10
		}
	}
	return m
}

// Disk is the state of a filesystem.
type Disk struct{ Capacity, Available, Used, Inodes, InodesFree uint64 }

// ReadDisk measures the filesystem that holds path.
func ReadDisk(path string) (Disk, error) {
	var s unix.Statfs_t
	if err := unix.Statfs(path, &s); err != nil {
		return Disk{}, fmt.Errorf("measuring the filesystem of %s: %w", path, err)
	}
	block := uint64(s.Frsize)
	return Disk{s.Blocks * block, s.Bavail * block, (s.Blocks - s.Bfree) * block, s.Files, s.Ffree}, nil
}

// CPUNanos is the processor time that the host has used since it booted.
func CPUNanos() uint64 { return parseCPUNanos(read("/proc/stat")) }

func parseCPUNanos(table string) uint64 {
	const tick = 10_000_000 // USER_HZ is 100 on every architecture that Go supports
	line, _, _ := strings.Cut(table, "\n")
	var ticks uint64
	for i, field := range strings.Fields(line) {
		if slices.Contains([]int{1, 2, 3, 6, 7}, i) { // user, nice, system, irq, softirq
			ticks += number(field)
		}
	}
	return ticks * tick
}

// Tasks returns how many threads exist, and how many may.
func Tasks() (running, limit uint64) {
	return parseTasks(read("/proc/loadavg")), min(number(read("/proc/sys/kernel/pid_max")), number(read("/proc/sys/kernel/threads-max")))
}

func parseTasks(load string) uint64 {
	fields := strings.Fields(load)
	if len(fields) < 4 {
		return 0
	}
	_, total, _ := strings.Cut(fields[3], "/")
	return number(total)
}

// AppArmor reports whether the kernel enforces AppArmor profiles.
func AppArmor() bool { return read("/sys/module/apparmor/parameters/enabled") == "Y" }

// FindIP returns the address of the link with the default route or, on a host without one, the
// first address that other hosts could reach. prefer, if not nil, is 0.0.0.0 or :: and picks the family.
func FindIP(prefer net.IP) (net.IP, error) {
	addresses, err := net.InterfaceAddrs()
	if err != nil {
		return nil, err
	}
	var ips []net.IP
	for _, address := range addresses {
		if n, ok := address.(*net.IPNet); ok && n.IP.IsGlobalUnicast() {
			ips = append(ips, n.IP)
		}
	}
	ip, err := utilnet.ResolveBindAddress(prefer)
	if err != nil {
		if len(ips) == 0 {
			return nil, errors.New("no network link has an address; set --node-ip")
		}
		ip = ips[0]
	}
	return avoidDeprecated(ip, ips, read("/proc/net/if_inet6")), nil
}

// avoidDeprecated replaces an IPv6 address that the kernel's table has as deprecated by the first of its link that is
// not. netd marks a load balancer's address so, and as the link's newest that one is listed before the host's own.
func avoidDeprecated(ip net.IP, all []net.IP, table string) net.IP {
	deprecated, preferred := map[string]string{}, map[string]string{} // addresses' links
	for line := range strings.Lines(table) {
		if f := strings.Fields(line); len(f) == 6 {
			if flags, _ := strconv.ParseUint(f[4], 16, 32); flags&unix.IFA_F_DEPRECATED != 0 {
				deprecated[f[0]] = f[5]
			} else {
				preferred[f[0]] = f[5]
			}
		}
	}
	link := deprecated[hex.EncodeToString(ip)]
	for _, other := range all {
		if link != "" && preferred[hex.EncodeToString(other)] == link {
			return other
		}
	}
	return ip
}

// read returns a file's trimmed content, or nothing where the host lacks the file.
func read(path string) string {
	data, _ := os.ReadFile(path)
	return strings.TrimSpace(string(data))
}

func number(s string) uint64 {
	n, _ := strconv.ParseUint(s, 10, 64)
	return n
}
