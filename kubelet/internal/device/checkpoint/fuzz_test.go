package checkpoint

import (
	"os"
	"path/filepath"
	"reflect"
	"testing"
)

// A record that can be read loses no grant and no device by being written again.
func FuzzRecord(f *testing.F) {
	f.Add(`{"Data":{"PodDeviceEntries":[{"PodUID":"u","ContainerName":"c","ResourceName":"a/b","DeviceIDs":{"-1":["x"],"0":null},"AllocResp":"CgA="}],` +
		`"RegisteredDevices":{"a/b":["x","y"]}},"Checksum":1}`)
	f.Add(`{"Data":{"PodDeviceEntries":[null]}}`)
	f.Add(`{"Data":{"PodDeviceEntries":[{"DeviceIDs":["x"]}`)
	path := filepath.Join(f.TempDir(), "record")
	f.Fuzz(func(t *testing.T, text string) {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		grants, devices, err := Read(path)
		if err != nil {
			return
		}
		if err := Write(path, grants, devices); err != nil {
			t.Fatal(err)
		}
		grantsNow, devicesNow, err := Read(path)
		if err != nil || !reflect.DeepEqual(grantsNow, grants) || !reflect.DeepEqual(devicesNow, devices) {
			t.Errorf("%v and %v became %v and %v (error %v)", grants, devices, grantsNow, devicesNow, err)
		}
	})
}
