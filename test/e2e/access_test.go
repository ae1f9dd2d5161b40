package e2e

import (
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

func (c cluster) strangersAreRefused(t *testing.T) {
	as := func(kubeconfig string, args ...string) error {
		_, err := localcluster.Run(harness.KubectlCommand(t, kubeconfig, args...))
		return err
	}
	nobody := rest.AnonymousClientConfig(c.Config(t))
	withToken := func(token string) string {
		config := rest.CopyConfig(nobody)
		config.BearerToken = token
		return harness.Kubeconfig(t, config)
	}

	// kubectl asks for a password rather than go without credentials, so this one is plain HTTP.
	transport, err := rest.TransportFor(nobody)
	harness.Must(t, err)
	_, err = localcluster.Get(transport, nobody.Host+"/api/v1/namespaces/default/pods")
	mustContain(t, fmt.Sprint(err), "403 Forbidden", "system:anonymous")
	toKubelet := c.Transport(t, "cp1")
	toKubelet.TLSClientConfig = &tls.Config{InsecureSkipVerify: true}
	_, err = localcluster.Get(toKubelet, "https://"+nodeAddresses["w1"]+":10250/pods")
	mustContain(t, fmt.Sprint(err), "401 Unauthorized")

	mustFail(t, as(withToken("not-a-token"), "get", "pods"), "You must be logged in")
	mustFail(t, as(withToken(c.Kubectl(t, "create", "token", "default")), "get", "pods"), "Forbidden", "system:serviceaccount:default:default")

	issued := c.Exec(t, "cp1", "kermoadm", "kubeconfig", "user", "--client-name=ada", "--org=readers")
	ada := harness.WriteFile(t, filepath.Join(t.TempDir(), "ada"), strings.ReplaceAll(issued, "https://"+nodeAddresses["cp1"]+":6443", nobody.Host))
	mustFail(t, as(ada, "get", "pods"), "Forbidden", `"ada"`)
	c.Kubectl(t, "create", "role", "reader", "--verb=get,list", "--resource=pods")
	c.Kubectl(t, "create", "rolebinding", "reader", "--role=reader", "--group=readers")
	harness.Eventually(t, "the role lets ada list pods", func() error { return as(ada, "get", "pods") })
	mustFail(t, as(ada, "delete", "deployment", "web"), "Forbidden")
	mustFail(t, as(ada, "get", "pods", "-n", "kube-system"), "Forbidden")
}

func (c cluster) tokensGuardJoining(t *testing.T) {
	join := strings.Fields(c.Exec(t, "cp1", "kermoadm", "token", "create", "--description=for the test", "--print-join-command"))
	token, pin := join[4], join[6]
	mustContain(t, c.Exec(t, "cp1", "kermoadm", "token", "list"), token, "for the test", "authentication,signing")

	tryJoin := func(old, replacement string, more ...string) error {
		_, err := c.TryExec(t, "w2", append(strings.Fields(strings.Replace(strings.Join(join, " "), old, replacement, 1)), more...)...)
		return err
	}
	mustFail(t, tryJoin(pin, "sha256:"+strings.Repeat("0", 64)), "its CA is "+pin)
	mustFail(t, tryJoin(token, token[:7]+strings.Repeat("a", 16)), "was not signed with this token")
	mustFail(t, tryJoin("", "", "--dry-run", "--node-name=w1"), "has a Ready node named w1")
	mustFail(t, tryJoin("", "", "--control-plane"), "without --control-plane-endpoint")
	_, err := c.TryExec(t, "w2", "kermoadm", "init")
	mustFail(t, err, "is a worker of a cluster already")
	if _, err := os.Stat(c.OnDisk("w2", "/etc/kubernetes/bootstrap-kubelet.conf")); err == nil {
		t.Error("a token was left on w2's disk")
	}

	c.Exec(t, "cp1", "kermoadm", "token", "delete", token)
	if list := c.Exec(t, "cp1", "kermoadm", "token", "list"); strings.Contains(list, token) {
		t.Errorf("the deleted token is listed:\n%s", list)
	}
}
