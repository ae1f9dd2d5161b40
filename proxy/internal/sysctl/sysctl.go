// Package sysctl reads and writes kernel settings, by their path under /proc/sys.
package sysctl

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
)

// Get returns a setting's value.
func Get(name string) (int, error) {
	text, err := os.ReadFile("/proc/sys/" + name)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

// Set writes a setting only if it differs, so that a read-only /proc/sys that is already right is no error.
func Set(name string, value int) error {
	if now, err := Get(name); err == nil && now == value {
		return nil
	}
	if err := os.WriteFile("/proc/sys/"+name, []byte(strconv.Itoa(value)), 0); err != nil {
		return fmt.Errorf("setting %s to %d: %w", name, value, err)
	}
	return nil
}

// StrictARP keeps a link, or "all", from answering ARP for the addresses of other links and from asking in their name.
func StrictARP(link string) error {
	return errors.Join(Set("net/ipv4/conf/"+link+"/arp_ignore", 1), Set("net/ipv4/conf/"+link+"/arp_announce", 2))
}
