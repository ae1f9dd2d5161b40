// Package namespace runs a function inside another process's namespaces, without disturbing the
// rest of this process.
package namespace

import (
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Set is some open namespaces.
type Set []*os.File

// Of opens the namespaces of a process, by their names in /proc/PID/ns.
func Of(pid int, kinds ...string) (Set, error) {
	var set Set
	for _, kind := range kinds {
		file, err := os.Open(fmt.Sprintf("/proc/%d/ns/%s", pid, kind))
		if err != nil {
			set.Close()
			return nil, err
		}
		set = append(set, file)
	}
	return set, nil
}

// Close lets go of the namespaces.
func (s Set) Close() {
	for _, file := range s {
		file.Close()
	}
}

// Do calls work on a thread that has joined the namespaces and ends with the call. Sockets that
// work opens, and processes that it starts, belong to them; goroutines that it starts do not.
func (s Set) Do(work func() error) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == os.Getpid() {
			// The main thread cannot end, and /proc/PID shows its namespaces as the process's.
			// Holding it here forces the work onto another.
			defer runtime.UnlockOSThread()
			result <- s.Do(work)
			return
		}
		if err := s.join(); err != nil {
			result <- err
			return
		}
		result <- work()
	}()
	return <-result
}

func (s Set) join() error {
	// A thread may change its mount namespace only once its root folder is its own.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	for _, file := range s {
		if err := unix.Setns(int(file.Fd()), 0); err != nil {
			return fmt.Errorf("entering %s: %w", file.Name(), err)
		}
	}
	return nil
}
