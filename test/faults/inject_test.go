//go:build faults

package faults

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"kermo.dev/test/internal/harness"
)

// A fault is one thing done to one host.
type fault struct {
	kind, what string
	// spares says that the pods on the host must go on serving, however long it lasts.
	spares bool
	// begin returns nil if the fault did not take, and then it does not count.
	begin func(*site, *testing.T) (heal func())
}

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// drawFault picks a fault for a host.
func drawFault(random *rand.Rand, host string) fault {
	programs, isControlPlane := []string{"kubelet", "containerd", "proxy", "netd"}, slices.Contains(controlPlanes, host)
	if isControlPlane {
		programs = append(programs, "etcd", "etcd", "apiserver", "apiserver", "scheduler", "controller-manager", "controller-manager", "etcd-ops",
			"agent", "cloud-controller-manager")
	}
	program := oneOf(random, programs...)
	others := slices.DeleteFunc(slices.Clone(hosts), func(other string) bool { return other == host || random.IntN(3) == 0 })
	if len(others) == 0 {
		others = []string{oneOf(random, slices.DeleteFunc(slices.Clone(hosts), func(other string) bool { return other == host })...)}
	}
	choices := []fault{
		kill(host, program), kill(host, program), kill(host, program), freeze(host, program), freeze(host, program),
		powerCut(host), pulledCable(host),
		drop(host, others, 100, "input", "output"), drop(host, others, 100, oneOf(random, "input", "output")),
		drop(host, others, 10+random.IntN(40), "input", "output"), delay(host, time.Duration(20+random.IntN(400))*time.Millisecond),
		fillDisk(host),
	}
	if isControlPlane {
		choices = append(choices, compact(host))
	}
	return oneOf(random, choices...)
}

// signal waits for a program that an earlier fault has killed.
func signal(t *testing.T, host, program string, signal syscall.Signal) (hit []process) {
	harness.Eventually(t, program+" runs on "+host, func() error {
		if hit = running(host, program); len(hit) == 0 {
			return syscall.ESRCH
		}
		return syscall.Kill(hit[0].pid, signal)
	})
	return hit[:1]
}

func kill(host, program string) fault {
	return fault{"kill -9", "kill -9 of " + program, true, func(_ *site, t *testing.T) func() {
		signal(t, host, program, syscall.SIGKILL)
		return func() {} // the cluster starts it again
	}}
}

func freeze(host, program string) fault {
	return fault{"SIGSTOP", "SIGSTOP of " + program, program != "kubelet" && program != "containerd", func(_ *site, t *testing.T) func() {
		frozen := signal(t, host, program, syscall.SIGSTOP)[0]
		return func() { _ = syscall.Kill(frozen.pid, syscall.SIGCONT) } // its liveness probe may have ended it
	}}
}

func powerCut(host string) fault {
	return fault{"power cut", "a power cut", false, func(s *site, t *testing.T) func() {
		s.cutPower(t, host)
		return func() { s.Local(t, "start", host) }
	}}
}

func pulledCable(host string) fault {
	return fault{"pulled cable", "a pulled cable", false, func(s *site, t *testing.T) func() {
		s.Local(t, "cut", host)
		return func() { s.Local(t, "heal", host) }
	}}
}

// drop loses a share of the packets between a host and others, in the directions given.
func drop(host string, others []string, percent int, hooks ...string) fault {
	var peers []string
	for _, other := range others {
		peers = append(peers, addresses[other])
	}
	rules := "add table ip fault"
	for _, hook := range hooks {
		side := map[string]string{"input": "saddr", "output": "daddr"}[hook]
		// After routing, so that the sender gets no error that a lost packet would not give it.
		hook = map[string]string{"input": "prerouting", "output": "postrouting"}[hook]
		rules += fmt.Sprintf("; add chain ip fault %[1]s { type filter hook %[1]s priority 0; }; add rule ip fault %[1]s ip %s { %s } numgen random mod 101 <= %d drop",
			hook, side, strings.Join(peers, ", "), percent)
	}
	kind := "loss"
	if percent == 100 {
		kind = fmt.Sprintf("%d-way partition", len(hooks))
	}
	return fault{kind, fmt.Sprintf("%d%% loss of %v with %v", percent, hooks, others), false, func(s *site, t *testing.T) func() {
		s.Exec(t, host, "nft", rules)
		return func() { s.Exec(t, host, "nft", "delete table ip fault") }
	}}
}

func delay(host string, by time.Duration) fault {
	return fault{"delay", fmt.Sprint("a delay of ", by), true, func(_ *site, t *testing.T) func() { return lengthenCable(t, host, by) }}
}

func fillDisk(host string) fault {
	return fault{"full disk", "a full disk", false, func(s *site, t *testing.T) func() {
		disk := s.OnDisk(host, "/")
		harness.Eventually(t, "the disk is full", func() error { // it cannot shrink below what has been written meanwhile
			var space unix.Statfs_t
			harness.Must(t, unix.Statfs(disk, &space))
			if err := unix.Mount("", disk, "", unix.MS_REMOUNT, fmt.Sprint("nr_blocks=", space.Blocks-space.Bfree)); err != nil {
				return err
			}
			defer os.Remove(disk + "/more")
			if err := os.WriteFile(disk+"/more", make([]byte, 1<<16), 0o600); !errors.Is(err, unix.ENOSPC) {
				return errors.Join(errors.New("it has room"), err)
			}
			return nil
		})
		return func() { harness.Must(t, unix.Mount("", disk, "", unix.MS_REMOUNT, diskSize)) }
	}}
}

// compact drops all history that the ledger has, and defragments the host's member. Another fault may keep it from either.
func compact(host string) fault {
	return fault{"compaction", "compaction and defragmentation", true, func(s *site, t *testing.T) func() {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		_, err := s.truth.etcd.Compact(ctx, s.truth.revision.Load())
		if err == nil {
			_, err = s.truth.etcd.Defragment(ctx, "https://"+addresses[host]+":2379")
		}
		if err != nil {
			t.Log("etcd refused:", err)
			return nil
		}
		return func() {}
	}}
}
