package etcdops

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

func TestStatusTellsHealthAndSpace(t *testing.T) {
	c := start(t)
	c.fill(t, "/registry/pods/default/p%d", 70, 100)
	c.fill(t, "/registry/example.com/widgets/default/w%d", 3, 50000)
	if got := fmt.Sprint(c.awaitHealth(t).Usage); got != "[{widgets.example.com 3} {pods 70}]" {
		t.Errorf("the types are %s", got)
	}

	tool := harness.Bin(t, "kermo-etcd-ops")
	fails(t, exec.Command(tool, "status", "--kubernetes-dir="+c.Dir+"/none"), "--endpoints")
	fails(t, c.command(t, "status", "--cacert="+c.PKI("ca.crt")), "certificate signed by unknown authority")
	fails(t, c.command(t, "member", "lst"), "lst")
	harness.WriteFile(t, filepath.Join(c.Dir, "manifests", "kube-apiserver.yaml"), fmt.Sprintf(
		"kind: Pod\nspec:\n  containers:\n  - command: [kube-apiserver, --allow-privileged, --etcd-servers=%s, --etcd-cafile, %s]\n    args: [--etcd-certfile=%s, --etcd-keyfile=%s]\n",
		c.members[1].url, c.PKI("etcd/ca.crt"), c.PKI("apiserver-etcd-client.crt"), c.PKI("apiserver-etcd-client.key")))
	said, err := exec.Command(tool, "status", "--kubernetes-dir="+c.Dir).CombinedOutput()
	if err != nil || strings.Count(string(said), "healthy") != 3 {
		t.Errorf("with the host's files alone: %v\n%s", err, said)
	}
	t.Logf("%s", said)

	members := c.roles(t)
	members[1].Kill()
	fails(t, c.command(t, "status"), "connection refused", "can still survive: 0")
	fails(t, c.command(t, "defrag"), "not defragmenting", members[1].name)
	fails(t, c.command(t, "member", "remove", members[2].name), "would lose the quorum")
	fails(t, c.command(t, "member", "remove", "nobody"), "nobody", "m1 m2 m3")
	fails(t, c.command(t, "member", "add", members[1].name, "--peer-urls="+members[1].peerURL), "member replace")
	fails(t, c.command(t, "member", "replace", members[1].name, "--peer-urls="+members[2].peerURL), members[2].name)
	fails(t, c.command(t, "recover-quorum", "--data-dir="+t.TempDir(), "--confirm="+members[0].name), "has a quorum")
	says(t, c.succeeds(t, "member", "remove", members[1].name), "Removed")
	says(t, c.succeeds(t, "status"), "an even number")
}
