// Package vm reruns a test in a virtual machine, for what the host's kernel may lack: cgroup v2, IPVS,
// AppArmor, a systemd that may power off. The test's name begins with TestVM, and its file has the tag vm:
//
//	func TestVMSomething(t *testing.T) {
//		if !vm.Enter(t, vm.Options{}) {
//			return // the guest has run the rest
//		}
//		...
//	}
//
// The guest has Debian's kernel with all its modules, one processor, and a root in memory. It can read
// the host's /usr and the repository. Emulation is about ten times slower than the host, so boot once
// for several subtests, and keep daemons outside where that will do. KERMO_VM_ACCEL=kvm picks
// another of QEMU's accelerators.
package vm

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"kermo.dev/test/internal/harness"
)

// IP is the guest's address on its link.
const IP = "10.0.2.15"

const insideVariable = "KERMO_VM_INSIDE"

// Options describe the guest.
type Options struct {
	MemoryMiB int // 2048 if unset
	// Systemd makes systemd process 1, with the journal, D-Bus and logind. The guest then powers off in
	// good order after the test, as `systemctl poweroff` does it.
	Systemd bool
	// Link gives the guest a network card, over which it reaches the suite's daemons at harness.HostIP.
	Link bool
	// Folders of the host are there to read, under the same paths.
	Folders []string
	// Env has more variables for the test, as "NAME=value".
	Env []string
}

// Inside reports whether this is the run in the guest.
func Inside() bool { return os.Getenv(insideVariable) != "" }

// Enter returns true in the guest. On the host it runs the calling top-level test in a new guest, ends the
// test unless that passed, and returns false once the guest is off.
//
// With Systemd or Link the test has the guest to itself. Otherwise harness.Main confines it as usual.
func Enter(t *testing.T, options Options) bool {
	t.Helper()
	if Inside() {
		return true
	}
	if options.Link {
		// QEMU passes the guest's traffic on as its own.
		if links, err := net.Interfaces(); err != nil || len(links) != 1 {
			t.Fatalf("a guest with a link needs harness.Main, and a network that leads nowhere: found %v, %v", links, err)
		}
	}
	kit := cmp.Or(os.Getenv("KERMO_VM_DIR"), filepath.Join(harness.Root(t), ".cache", "vm"))
	if _, err := os.Stat(filepath.Join(kit, "initrd")); err != nil {
		t.Fatalf("%v: run `make guest`, or set KERMO_VM_DIR", err)
	}
	j := writeJob(t, options)

	ctx := t.Context()
	if deadline, limited := t.Deadline(); limited { // early enough to show the console
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-5*time.Second))
		defer cancel()
	}
	qemu := exec.CommandContext(ctx, "qemu-system-x86_64", arguments(kit, j, options)...)
	qemu.Stdout, qemu.Stderr = t.Output(), t.Output()
	err := qemu.Run()
	if err == nil {
		t.Logf("the guest took %v of processor time", (qemu.ProcessState.UserTime() + qemu.ProcessState.SystemTime()).Round(time.Second))
		err = j.outcome()
	}
	t.Cleanup(func() {
		if t.Failed() {
			console, _ := os.ReadFile(j.path("console"))
			lines := strings.Split(string(console), "\n")
			t.Logf("the end of the guest's console:\n%s", strings.Join(lines[max(len(lines)-40, 0):], "\n"))
		}
	})
	if err != nil {
		t.Fatalf("in the guest: %v", cmp.Or(ctx.Err(), err))
	}
	return false
}

func arguments(kit string, j job, options Options) []string {
	escape := strings.NewReplacer(",", ",,").Replace
	args := []string{
		"-accel", cmp.Or(os.Getenv("KERMO_VM_ACCEL"), "tcg"), "-smp", "1", "-m", fmt.Sprint(cmp.Or(options.MemoryMiB, 2048)),
		"-nodefaults", "-display", "none", "-no-reboot",
		"-kernel", filepath.Join(kit, "vmlinuz"), "-initrd", filepath.Join(kit, "initrd"),
		// A loaded host stalls the guest's timers, which the kernel would take for broken hardware.
		"-append", "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check tsc=reliable nowatchdog cryptomgr.notests init_on_alloc=0",
		"-serial", "file:" + j.path("console"), "-serial", "stdio",
		"-virtfs", "local,security_model=none,mount_tag=job,path=" + escape(j.dir),
	}
	share := func(tag, folder string) {
		args = append(args, "-virtfs", "local,security_model=none,readonly=on,multidevs=remap,mount_tag="+tag+",path="+escape(folder))
	}
	share("usr", "/usr")
	share("kernel", filepath.Join(kit, "usr"))
	for i, folder := range j.folders {
		share(fmt.Sprint("folder", i), folder)
	}
	if options.Link {
		return append(args, "-nic", "user,model=virtio-net-pci,ipv6=off")
	}
	return append(args, "-nic", "none")
}
