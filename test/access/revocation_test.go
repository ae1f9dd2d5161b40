package access

import (
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/watch"

	"kermo.dev/test/internal/harness"
)

func revoke(t *testing.T, kubeconfig, file string) (string, error) {
	output, err := exec.CommandContext(t.Context(), harness.Bin(t, "kermoadm"), "certs", "revoke", file, "--kubeconfig", kubeconfig).CombinedOutput()
	return string(output), err
}

// revocationBound is what the manual promises.
const revocationBound = 2 * time.Second

func TestARevokedCertificateIsRefusedEverywhere(t *testing.T) {
	t.Parallel()
	c := start(t, harness.Kermo)
	servers := []*harness.APIServer{c.APIServer, c.StartAPIServer(t, harness.Kermo)}
	stolen, sibling := c.CA.Client(t, "root", "system:masters"), c.CA.Client(t, "root", "system:masters")
	var watches []watch.Interface
	for _, s := range servers {
		watches = append(watches, do(harness.Clientset(t, s.ConfigWith(stolen)).CoreV1().Nodes().Watch(ctx, list)).must(t))
	}
	// The slowest way for the news to travel: the caches of ConfigMaps are stuck, and tell of nothing.
	mend := plantUnreadable(t, c, "configmaps/other/sealed")
	spared := do(harness.Clientset(t, c.ConfigWith(sibling)).CoreV1().Namespaces().Watch(ctx, list)).must(t)
	defer spared.Stop()

	output := do(revoke(t, c.AdminKubeconfig, tempFile(t, "stolen.crt", "%s", stolen.Cert))).must(t)
	if !strings.Contains(output, "upstream") || !strings.Contains(output, "snapshot") {
		t.Errorf("the warnings are missing from:\n%s", output)
	}
	// Nothing that happens after the bound may reach the holder. A test that is slow itself only asks later.
	time.Sleep(revocationBound)
	do(c.Client(t).CoreV1().Nodes().Create(ctx, &corev1.Node{ObjectMeta: named("late")}, create)).must(t)
	for i, s := range servers {
		whoIs(t, s.ConfigWith(stolen)).fails(t, 401) // on the watch's own connection
		whoIs(t, s.ConfigWith(sibling)).must(t)
		select {
		case event, open := <-watches[i].ResultChan():
			if open {
				t.Errorf("the watch goes on with %v", event)
			}
		case <-time.After(harness.Patience):
			t.Fatal("the watch stays open")
		}
	}
	mend()
	newNamespace(t, c.Client(t), "later")
	for name := ""; name != "later"; {
		namespace, ok := (<-spared.ResultChan()).Object.(*corev1.Namespace)
		if !ok {
			t.Fatal("the watch of another certificate was ended too")
		}
		name = namespace.Name
	}

	c.Restart(t)
	whoIs(t, c.ConfigWith(stolen)).fails(t, 401)
	do(nodeClient(t, c, "w1").CoreV1().ConfigMaps("kube-system").Get(ctx, "kermo-revoked-certificates", get)).must(t)

	do(revoke(t, c.AdminKubeconfig, harness.Kubeconfig(t, c.ConfigWith(sibling)))).must(t)
	harness.Eventually(t, "a kubeconfig's certificate is refused", func() error { return whoIs(t, c.ConfigWith(sibling)).is(401) })
	whoIs(t, c.ConfigWith(stolen)).fails(t, 401)
}

func TestRevokeRefusesWhatWouldLockEveryoneOut(t *testing.T) {
	c := shared(t)
	for file, want := range map[string]string{
		c.PKI("ca.crt"): "certificate authority", c.AdminKubeconfig: "another administrator", c.PKI("sa.pub"): "neither a PEM certificate",
	} {
		if output, err := revoke(t, c.AdminKubeconfig, file); err == nil || !strings.Contains(output, want) {
			t.Errorf("revoking %s: %v: %s", file, err, output)
		}
	}
}

func TestClientsWhoArriveTogetherAfterAStartShareOneReadOfTheList(t *testing.T) {
	const clients = 300
	c := start(t, harness.Kermo)
	c.Kill()
	c.Etcd.Signal(syscall.SIGSTOP)
	c.Launch(t)
	admin := c.Client(t).Discovery().RESTClient()
	harness.Eventually(t, "the port is open", func() error { return admin.Get().AbsPath("/livez").Do(t.Context()).Error() })
	var arriving errgroup.Group
	for range clients {
		arriving.Go(func() error { return admin.Get().AbsPath("/version").Do(t.Context()).Error() })
	}
	time.Sleep(time.Second) // so that they wait
	c.Etcd.Signal(syscall.SIGCONT)
	harness.Must(t, arriving.Wait())
	if reads := metric(t, c, `etcd_request_duration_seconds_count{group="",operation="get",resource="configmaps"}`); reads == 0 || reads > clients/3 {
		t.Errorf("%d clients cost %v reads", clients, reads)
	}
}
