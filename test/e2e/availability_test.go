//go:build slow

package e2e

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

const (
	floatingAddress = "10.199.0.10"
	// promisedRecovery is a promise of the product, and no measure of speed: timers decide it.
	promisedRecovery = 10 * time.Second
)

var controlPlanes = []string{"cp1", "cp2", "cp3"}

// holder waits until just one of the running nodes has the floating address.
func (c cluster) holder(t *testing.T) string {
	t.Helper()
	var holders []string
	harness.Eventually(t, "one node holds the floating address", func() error {
		holders = slices.DeleteFunc(slices.Clone(controlPlanes), func(node string) bool {
			addresses, _ := c.TryExec(t, node, "ip", "-o", "address") // a stopped node has none
			return !strings.Contains(addresses, floatingAddress+"/")
		})
		if len(holders) != 1 {
			return fmt.Errorf("it is on %v", holders)
		}
		return nil
	})
	return holders[0]
}

func (c cluster) etcdLeader(t *testing.T) string {
	var status struct {
		Members []struct {
			Name   string
			Leader bool
		}
	}
	harness.Must(t, json.Unmarshal([]byte(c.Exec(t, "cp1", "kermo-etcd-ops", "status", "--top=0", "-o=json")), &status))
	for _, member := range status.Members {
		if member.Leader {
			return member.Name
		}
	}
	t.Fatal("etcd has no leader")
	return ""
}

func (c cluster) awaitWholeControlPlane(t *testing.T) {
	t.Helper()
	harness.Eventually(t, "three apiservers are listed, on a healthy etcd", func() error {
		listed, err := localcluster.Run(c.KubectlCommand(t, "get", "endpointslice", "kubernetes", "-o=jsonpath={..addresses[0]}", "--request-timeout=5s"))
		if err != nil || len(strings.Fields(listed)) != 3 {
			return errors.Join(err, fmt.Errorf("listed are %q", listed))
		}
		_, err = c.TryExec(t, "cp1", "kermo-etcd-ops", "status", "--top=0")
		return err
	})
}

var written atomic.Int64

// writer makes ConfigMaps, and gives up on an attempt as an impatient client would. Changes to a single one would
// take turns, and those that an outage had queued would hide its end.
func writer(transport http.RoundTripper, server, token, prefix string) func() error {
	client := &http.Client{Transport: transport, Timeout: 8 * time.Second}
	return func() error {
		object := fmt.Sprintf(`{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "%s-%d"}}`, prefix, written.Add(1))
		request, err := http.NewRequest(http.MethodPost, server+"/api/v1/namespaces/default/configmaps", strings.NewReader(object))
		if err != nil {
			return err
		}
		request.Header.Set("Content-Type", "application/json")
		if token != "" {
			request.Header.Set("Authorization", "Bearer "+token)
		}
		response, err := client.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if body, _ := io.ReadAll(response.Body); response.StatusCode != http.StatusCreated {
			return fmt.Errorf("%s: %s", response.Status, body)
		}
		return nil
	}
}

// adminWriter uses the kubeconfig: on one connection, as a controller would, or on a new one each time, as kubectl does.
func (c cluster) adminWriter(t *testing.T, keepsConnection bool) func() error {
	security, err := rest.TLSConfigFor(c.Config(t))
	harness.Must(t, err)
	return writer(&http.Transport{TLSClientConfig: security, ForceAttemptHTTP2: keepsConnection, DisableKeepAlives: !keepsConnection}, c.Config(t).Host, "", "by-admin")
}

// podWriter writes from a pod's network with its service account, on a new connection each time.
func (c cluster) podWriter(t *testing.T) func() error {
	c.Kubectl(t, "create", "role", "writer", "--verb=create", "--resource=configmaps")
	c.Kubectl(t, "create", "rolebinding", "writer", "--role=writer", "--serviceaccount=default:default")
	c.Kubectl(t, "run", "writer", "--image", localcluster.DemoImage, "--", "sleep", "77h")
	c.Kubectl(t, "wait", "pod/writer", "--for=condition=Ready", "--timeout=90s")
	commands, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	i := slices.IndexFunc(commands, func(path string) bool {
		command, _ := os.ReadFile(path)
		return strings.HasSuffix(string(command), "sleep\x0077h\x00")
	})
	if i < 0 {
		t.Fatal("the pod has no process")
	}
	process := filepath.Dir(commands[i])
	account := process + "/root/run/secrets/kubernetes.io/serviceaccount/"
	token, err := os.ReadFile(account + "token")
	harness.Must(t, err)
	transport := localcluster.TransportOf(process)
	transport.TLSClientConfig, err = rest.TLSConfigFor(&rest.Config{TLSClientConfig: rest.TLSClientConfig{CAFile: account + "ca.crt"}})
	harness.Must(t, err)
	return writer(transport, "https://10.96.0.1", string(token), "by-pod")
}

func (c cluster) workersReadySince(t *testing.T) string {
	return c.Kubectl(t, "get", "nodes", "w1", "w2", `-o=jsonpath={range ..conditions[?(@.type=="Ready")]}{.status} {.lastTransitionTime} {end}`)
}

func (c cluster) anyOneMayBeLost(t *testing.T) {
	writers := map[string]func() error{
		"writes through the kubeconfig": c.adminWriter(t, false), "writes on a kept connection": c.adminWriter(t, true), "writes from a pod": c.podWriter(t),
	}
	readySince := c.workersReadySince(t)
	service := startTraffic(t, "requests to the Service", 250*time.Millisecond, getter(c.Transport(t, "w1"), c.clusterURL(t)))
	spared := slices.Clone(controlPlanes)
	for round, fault := range []struct {
		verb, mend string
		victim     func(*testing.T) string
	}{
		{"stop", "start", c.holder},
		{"cut", "heal", c.holder},
		{"cut", "heal", c.etcdLeader},
		{"stop", "start", func(*testing.T) string { return cmp.Or(append(spared, "cp1")...) }},
	} {
		c.awaitWholeControlPlane(t)
		victim := fault.victim(t)
		spared = slices.DeleteFunc(spared, func(node string) bool { return node == victim })
		var loads []*traffic
		for name, write := range writers {
			harness.Eventually(t, name+" succeed", write)
			loads = append(loads, startTraffic(t, name, 200*time.Millisecond, write))
		}
		c.Local(t, fault.verb, victim)
		struck := time.Now()
		for _, load := range loads {
			took := load.recovery(t, struck)
			if t.Logf("%s %s: %s resumed after %v", fault.verb, victim, load.name, took.Round(100*time.Millisecond)); took > promisedRecovery {
				t.Errorf("that is more than %v", promisedRecovery)
			}
		}
		for _, load := range loads {
			load.stop()
		}
		c.Kubectl(t, "scale", "deployment", "web", fmt.Sprint("--replicas=", 4+round))
		c.awaitWeb(t, 4+round)
		for _, worker := range []string{"w1", "w2"} {
			harness.Eventually(t, worker+" renews its lease", func() error {
				lease, err := get[coordinationv1.Lease](t, c, "lease", "-n", corev1.NamespaceNodeLease, worker)
				if err == nil && lease.Spec.RenewTime.Time.Before(struck) {
					err = fmt.Errorf("it last did at %v", lease.Spec.RenewTime)
				}
				return err
			})
		}
		c.Local(t, fault.mend, victim)
	}
	c.awaitWholeControlPlane(t)
	c.holder(t)
	service.mustNeverFail(t)
	if now := c.workersReadySince(t); now != readySince || strings.Count(now, "True") != 2 {
		t.Errorf("the workers' readiness went from %q to %q", readySince, now)
	}
	c.Kubectl(t, "delete", "pod", "writer", "--now")
	c.Kubectl(t, "scale", "deployment", "web", "--replicas=3")
}

// Its host is well, and its agent can learn of the next holder only from the wire.
func (c cluster) holdersAPIServerHangs(t *testing.T) {
	holder := c.holder(t)
	pod := mustGet[corev1.Pod](t, c, "pod", "-n", "kube-system", "kube-apiserver-"+holder)
	c.signalContainer(t, pod, "SIGSTOP")
	harness.Eventually(t, "another node holds the floating address", func() error {
		if c.holder(t) == holder {
			return errors.New(holder + " does")
		}
		return nil
	})
	c.awaitWrite(t, "while-it-hangs")
	c.signalContainer(t, pod, "SIGCONT")
	c.awaitWholeControlPlane(t)
}

func (c cluster) twoAreLost(t *testing.T) {
	pods, url := c.awaitWeb(t, 3), c.clusterURL(t)
	c.awaitReach(t, "w1", url, pods)
	service := startTraffic(t, "requests to the Service", 250*time.Millisecond, getter(c.Transport(t, "w1"), url))
	c.Kubectl(t, "create", "configmap", "last-words")
	last := c.holder(t)
	lost := slices.DeleteFunc(slices.Clone(controlPlanes), func(node string) bool { return node == last })
	for _, node := range lost {
		c.Local(t, "stop", node)
	}
	_, err := c.TryExec(t, last, "kermo-etcd-ops", "status", "--top=0")
	mustFail(t, err, "Too few members are healthy")
	_, err = localcluster.Run(c.KubectlCommand(t, "create", "configmap", "refused", "--request-timeout=60s"))
	t.Log(err)
	mustFail(t, err, "etcd")

	for _, node := range lost {
		c.Local(t, "start", node)
	}
	c.awaitWholeControlPlane(t)
	c.awaitWrite(t, "afterwards")
	c.Kubectl(t, "get", "configmaps", "first", "last-words")
	if now := names(c.awaitWeb(t, 3)); !slices.Equal(now, names(pods)) {
		t.Errorf("the pods were %v, and are %v", names(pods), now)
	}
	service.mustNeverFail(t)
}
