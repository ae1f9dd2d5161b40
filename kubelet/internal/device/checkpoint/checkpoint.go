// Package checkpoint reads and writes upstream's record of which container holds which devices, so
// that neither kubelet hands out a device that the other has granted.
//
// The record's checksum covers the names of this package, its types and their fields. Rename none.
package checkpoint

import (
	"encoding/json"
	"hash/fnv"
	"os"

	"k8s.io/utils/dump"

	"kermo.dev/kubelet/internal/layout"
)

// DevicesPerNUMA holds device IDs by NUMA node.
type DevicesPerNUMA map[int64][]string

// AnyNUMA is the node of devices whose place is not known.
const AnyNUMA = -1

// A PodDevicesEntry is one container's devices of one resource.
type PodDevicesEntry struct {
	PodUID, ContainerName, ResourceName string
	DeviceIDs                           DevicesPerNUMA
	// AllocResp is the plugin's answer for the container, in protobuf. Upstream restarts the container from it.
	AllocResp []byte
}

type checkpointData struct {
	PodDeviceEntries  []PodDevicesEntry
	RegisteredDevices map[string][]string
}

type record struct {
	Data     checkpointData
	Checksum uint32
}

// Read returns the grants, and the devices of each resource that has had a plugin. No file means none.
func Read(path string) ([]PodDevicesEntry, map[string][]string, error) {
	var r record
	text, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(text, &r)
	} else if os.IsNotExist(err) {
		err = nil
	}
	return r.Data.PodDeviceEntries, r.Data.RegisteredDevices, err
}

// Write replaces the record.
func Write(path string, grants []PodDevicesEntry, devices map[string][]string) error {
	data, sum := checkpointData{grants, devices}, fnv.New32a()
	sum.Write([]byte(dump.ForHash(data)))
	text, _ := json.Marshal(record{data, sum.Sum32()}) // strings always encode
	return layout.WriteFile(path, text, 0o600)
}
