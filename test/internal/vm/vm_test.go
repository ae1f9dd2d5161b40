//go:build vm

package vm

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestVMHasCgroupV2AndLoadsModules(t *testing.T) {
	if !Enter(t, Options{MemoryMiB: 512}) {
		return
	}
	controllers, err := os.ReadFile("/sys/fs/cgroup/cgroup.controllers")
	if err != nil || !strings.Contains(string(controllers), "memory") {
		t.Errorf("the controllers are %q: %v", controllers, err)
	}
	if out, err := exec.Command("ip", "link", "add", "probe", "type", "dummy").CombinedOutput(); err != nil {
		t.Errorf("adding a dummy link: %v: %s", err, out)
	}
}
