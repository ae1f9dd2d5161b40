// Package cni writes the configuration with which the container runtime attaches pods.
//
// Pods are attached with the ptp plugin and not a bridge: all their packets are then routed by the node, so
// Services and NetworkPolicy see them without br_netfilter, and no pod can answer ARP for another.
package cni

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
)

// FileName is the configuration's name in the runtime's folder.
const FileName = "10-kermo.conflist"

// Config is what differs from node to node.
type Config struct {
	PodRanges []netip.Prefix
	MTU       int
	// ReadyFile, if set, must exist for a pod to get an address.
	ReadyFile string
}

type (
	network struct {
		Version string   `json:"cniVersion"`
		Name    string   `json:"name"`
		Plugins []plugin `json:"plugins"`
	}
	plugin struct {
		Type         string          `json:"type"`
		MTU          int             `json:"mtu,omitempty"`
		IPAM         *ipam           `json:"ipam,omitempty"`
		Capabilities map[string]bool `json:"capabilities,omitempty"`
	}
	ipam struct {
		Type   string                      `json:"type"`
		Ranges [][]map[string]netip.Prefix `json:"ranges"`
		Routes []map[string]string         `json:"routes"`
		// host-local fails while this file is missing, and runtimes do not use what it reads there.
		ResolvConf string `json:"resolvConf,omitempty"`
	}
)

// Write puts the configuration into dir, unless it is there already.
func Write(dir string, config Config) error {
	addresses := &ipam{Type: "host-local", ResolvConf: config.ReadyFile}
	for _, prefix := range config.PodRanges {
		everywhere := "0.0.0.0/0"
		if prefix.Addr().Is6() {
			everywhere = "::/0"
		}
		addresses.Ranges = append(addresses.Ranges, []map[string]netip.Prefix{{"subnet": prefix}})
		addresses.Routes = append(addresses.Routes, map[string]string{"dst": everywhere})
	}
	content, err := json.MarshalIndent(network{Version: "1.0.0", Name: "kermo", Plugins: []plugin{
		{Type: "ptp", MTU: config.MTU, IPAM: addresses},
		{Type: "portmap", Capabilities: map[string]bool{"portMappings": true}},
	}}, "", "  ")
	if err == nil && config.ReadyFile != "" {
		err = writeFile(config.ReadyFile, nil)
	}
	if err == nil {
		err = writeFile(filepath.Join(dir, FileName), append(content, '\n'))
	}
	if err != nil {
		return fmt.Errorf("writing the CNI configuration: %w", err)
	}
	return nil
}

// writeFile renames a whole file into place, because the runtime reads it the moment that it appears.
func writeFile(path string, content []byte) error {
	if now, err := os.ReadFile(path); err == nil && bytes.Equal(now, content) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	draft, err := os.Create(path + ".tmp")
	if err != nil {
		return err
	}
	_, err = draft.Write(content)
	if err = errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}

// Shadowing returns the name of a configuration in dir that the runtime takes in place of ours, if there is one.
func Shadowing(dir string) string {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		ext := filepath.Ext(entry.Name())
		if entry.Name() < FileName && (ext == ".conf" || ext == ".conflist" || ext == ".json") {
			return entry.Name()
		}
	}
	return ""
}
