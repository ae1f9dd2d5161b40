//go:build vm

package e2e

import (
	"path/filepath"
	"testing"

	"kermo.dev/test/internal/localcluster"
	"kermo.dev/test/internal/vm"
)

func TestVMLocalClusterOnCgroupV2LeavesNoCgroup(t *testing.T) {
	if !vm.Enter(t, vm.Options{Systemd: true, MemoryMiB: 4096}) {
		return
	}
	c := localcluster.Up(t, localcluster.Options{})
	c.Kubectl(t, "run", "limited", "--image="+localcluster.DemoImage, "--override-type=strategic",
		`--overrides={"spec":{"tolerations":[{"operator":"Exists"}],"containers":[{"name":"limited","resources":{"limits":{"memory":"64Mi"}}}]}}`)
	c.Kubectl(t, "wait", "pod/limited", "--for=condition=Ready", "--timeout=5m")
	if limit := c.Kubectl(t, "exec", "limited", "--", "demo", "cat", "/sys/fs/cgroup/memory.max"); limit != "67108864" {
		t.Errorf("the container's memory.max is %s", limit)
	}
	if found, _ := filepath.Glob("/sys/fs/cgroup/kermo*/*/kubepods"); len(found) != 1 {
		t.Error("the node has no cgroup of its own with its pods inside")
	}
	c.Local(t, "down")
	if left, _ := filepath.Glob("/sys/fs/cgroup/kermo*"); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
}
