// Package drain holds back a pod's SIGTERM until new connections have stopped coming. Proxies learn
// of a deletion at about the time that the kubelet does, and some later.
package drain

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// Quiet is how long no connection must have come, and so also the shortest wait.
	Quiet = time.Second
	// Longest bounds the wait for a pod whose clients never stop.
	Longest = 5 * time.Second

	poll = 100 * time.Millisecond
)

// Wait returns once arrivals has not reached a new high for Quiet, after limit, or when ctx ends.
func Wait(ctx context.Context, limit time.Duration, arrivals func() int64) {
	ctx, cancel := context.WithTimeout(ctx, min(limit, Longest))
	defer cancel()
	ticker := time.NewTicker(poll)
	defer ticker.Stop()
	for high, last := arrivals(), time.Now(); time.Since(last) < Quiet; {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		if n := arrivals(); n > high {
			high, last = n, time.Now()
		}
	}
}

// Arrivals counts the TCP connections, and with udp the datagrams, that the network namespace of
// a process has accepted. A process that has ended has none.
func Arrivals(pid int, udp bool) int64 {
	table, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/snmp", pid))
	n := counter(string(table), "Tcp:", "PassiveOpens")
	if udp {
		// TCP's counters are for both families. IPv6 has its own for UDP, one to a line.
		table6, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/snmp6", pid))
		_, rest, _ := strings.Cut(string(table6), "Udp6InDatagrams")
		value, _, _ := strings.Cut(rest, "\n")
		datagrams6, _ := strconv.ParseInt(strings.TrimSpace(value), 10, 64)
		n += counter(string(table), "Udp:", "InDatagrams") + datagrams6
	}
	return n
}

// counter reads from the kernel's table, in which a line of names precedes each line of values.
func counter(table, protocol, name string) int64 {
	column := -1
	for line := range strings.Lines(table) {
		fields := strings.Fields(line)
		if len(fields) == 0 || fields[0] != protocol {
			continue
		}
		if column >= 0 && column < len(fields) {
			n, _ := strconv.ParseInt(fields[column], 10, 64)
			return n
		}
		column = slices.Index(fields, name)
	}
	return 0
}
