//go:build slow

package network

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

// A cluster is costly, so the steps share one. The last leaves it broken.
func TestOnALocalCluster(t *testing.T) {
	s := newSite(t)
	t.Run("ten rolling updates lose no connection", func(t *testing.T) { noneLost(t, s.rollouts(t, false)) })
	t.Run("nor do ten with the proxy paused", func(t *testing.T) { noneLost(t, s.rollouts(t, true)) })
	t.Run("an idle pod stops soon", s.idlePodStopsSoon)
	t.Run("every kind of name resolves in a pod", s.namesResolve)
	t.Run("restarts of the proxy and netd lose no connection", s.restartsLoseNothing)
	t.Run("changes of mode lose none, and leave no old rule", s.modeChangesLeaveNothing)
	t.Run("the load balancer outlives the apiserver and then its own node", s.balancerOutlivesPowerCuts)
}

func noneLost(t *testing.T, count tally) {
	t.Helper()
	if count.lost() > 0 || count.sent == 0 {
		t.Error(count)
	}
}

func (s site) idlePodStopsSoon(t *testing.T) {
	var times []time.Duration
	for range 3 { // a busy host can delay any one of them
		pod := s.awaitWeb(t)[0]
		// The server's end closes this connection, on which it waits for a request.
		conn, err := s.Transport(t, "cp1").DialContext(t.Context(), "tcp", pod.Status.PodIP+":8080")
		harness.Must(t, err)
		harness.Must(t, conn.SetDeadline(time.Now().Add(harness.Patience)))
		began := time.Now()
		harness.Must(t, s.api.CoreV1().Pods("default").Delete(t.Context(), pod.Name, metav1.DeleteOptions{}))
		_, _ = conn.Read(make([]byte, 1)) // it can only fail
		times = append(times, time.Since(began))
		conn.Close()
		s.awaitWeb(t, pod)
	}
	t.Log("from deletion to exit:", times)
	if fastest := slices.Min(times); fastest < time.Second || fastest > 1500*time.Millisecond {
		t.Error("want between 1 and 1.5 seconds")
	}
}

const namesManifest = `
apiVersion: v1
kind: Service
metadata: {name: db}
spec: {clusterIP: None, selector: {app: db}, ports: [{name: sql, port: 8080}]}
---
apiVersion: v1
kind: Service
metadata: {name: alias}
spec: {type: ExternalName, externalName: web.default.svc.cluster.local}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  serviceName: db
  replicas: 2
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec: {containers: [{name: db, image: "` + localcluster.DemoImage + `"}]}
`

func (s site) namesResolve(t *testing.T) {
	s.Apply(t, namesManifest)
	s.Kubectl(t, "rollout", "status", "statefulset/db", "--timeout=90s")
	podIPs := strings.Fields(s.Kubectl(t, "get", "pods", "db-0", "db-1", "-o=jsonpath={.items[*].status.podIP}"))
	const suffix = ".default.svc.cluster.local."
	for query, want := range map[string][]string{
		"web":                             {webIP},
		"web.default":                     {webIP},
		"db":                              podIPs,
		"db-1.db":                         podIPs[1:],
		"-type=srv _http._tcp.web":        {"web" + suffix + ":80"},
		"-type=srv _sql._tcp.db" + suffix: {"db-0.db" + suffix + ":8080", "db-1.db" + suffix + ":8080"},
		"-type=cname alias":               {"web" + suffix},
		"alias":                           {webIP},
	} {
		harness.Eventually(t, fmt.Sprint(query, " gives ", want), func() error {
			out, err := localcluster.Run(s.KubectlCommand(t, append([]string{"exec", "db-0", "--", "demo", "lookup"}, strings.Fields(query)...)...))
			if err == nil && !slices.Equal(slices.Sorted(strings.FieldsSeq(out)), slices.Sorted(slices.Values(want))) {
				err = errors.New(out)
			}
			return err
		})
	}
}

// balancer returns web's address from the cluster's pool, once that answers a host that is no node.
func (s site) balancer(t *testing.T) (address string) {
	harness.Eventually(t, "web has an address", func() error {
		if address = s.Kubectl(t, "get", "service", "web", "-o=jsonpath={.status.loadBalancer.ingress[0].ip}"); address == "" {
			return errors.New("it has none")
		}
		return nil
	})
	s.answers(t, s.NeighbourTransport(t), "http://"+address)
	return address
}

// bothLoaded loads the load balancer from outside, and the cluster IP from a worker.
func (s site) bothLoaded(t *testing.T, address string, during func()) {
	var inner tally
	outer := underLoad(t, s.NeighbourTransport(t), "http://"+address, func() { inner = underLoad(t, s.Transport(t, "w1"), webURL, during) })
	t.Logf("from outside, %v; from w1, %v", outer, inner)
	noneLost(t, outer)
	noneLost(t, inner)
}

func (s site) restartsLoseNothing(t *testing.T) {
	s.awaitWeb(t)
	s.bothLoaded(t, s.balancer(t), func() {
		for _, node := range []string{"w1", "w2"} {
			for daemon, port := range map[string]string{"kermo-proxy": "10256", "kermo-netd": "10247"} {
				old := s.pidOf(t, node, daemon)
				if old == 0 {
					t.Fatalf("%s has no %s", node, daemon)
				}
				harness.Must(t, syscall.Kill(old, syscall.SIGKILL))
				harness.Eventually(t, daemon+" is back on "+node, func() error {
					if pid := s.pidOf(t, node, daemon); pid == 0 || pid == old {
						return errors.New("there is no new process")
					}
					_, err := localcluster.Get(s.Transport(t, node), "http://127.0.0.1:"+port+"/readyz")
					return err
				})
			}
		}
	})
}

// The proxy runs from its image here, which must have the programs that remove another mode's rules.
func (s site) modeChangesLeaveNothing(t *testing.T) {
	const node = "w1"
	change := func(from, to string, list ...[]string) {
		maps := s.api.CoreV1().ConfigMaps("kube-system")
		config, err := maps.Get(t.Context(), "kube-proxy", metav1.GetOptions{})
		harness.Must(t, err)
		config.Data["config.conf"] = strings.Replace(config.Data["config.conf"], "mode: "+from, "mode: "+to, 1)
		_, err = maps.Update(t.Context(), config, metav1.UpdateOptions{})
		harness.Must(t, err)
		s.Kubectl(t, "delete", "pods", "-n=kube-system", "-l=k8s-app=kube-proxy", "--field-selector=spec.nodeName="+node)
		harness.Eventually(t, "only the rules of the "+to+" mode are there", func() error {
			if mode, err := localcluster.Get(s.Transport(t, node), "http://127.0.0.1:10249/proxyMode"); mode != to {
				return errors.Join(fmt.Errorf("the mode is %q", mode), err)
			}
			for _, command := range list {
				if rules := s.Exec(t, node, command...); strings.Contains(rules, "KUBE-SERVICES") || strings.Contains(rules, "kube-proxy") {
					return fmt.Errorf("%s shows:\n%s", command[0], rules)
				}
			}
			return nil
		})
	}
	s.Exec(t, node, "iptables-legacy", "-t", "nat", "-N", "KUBE-SERVICES")
	s.bothLoaded(t, s.balancer(t), func() {
		change("nftables", "iptables", []string{"nft", "list", "tables"}, []string{"iptables-legacy-save"})
		change("iptables", "nftables", []string{"iptables-nft-save"})
	})
}

func (s site) balancerOutlivesPowerCuts(t *testing.T) {
	address := s.balancer(t)
	s.bothLoaded(t, address, func() {
		s.Local(t, "stop", "cp1")
		time.Sleep(15 * time.Second) // the daemons give up on a silent apiserver after 10
	})
	holders := slices.DeleteFunc([]string{"w1", "w2"}, func(node string) bool {
		return !strings.Contains(s.Exec(t, node, "ip", "addr", "show", "dev", "eth0"), address+"/")
	})
	if len(holders) != 1 {
		t.Fatalf("the address is on %v", holders)
	}
	// One of the two endpoints goes with the node, so an attempt must not wait long.
	client := &http.Client{Transport: s.NeighbourTransport(t), Timeout: 200 * time.Millisecond}
	began := time.Now()
	s.Local(t, "stop", holders[0])
	harness.Eventually(t, "the address answers again", func() error {
		response, err := client.Get("http://" + address)
		if err == nil {
			err = response.Body.Close()
		}
		return err
	})
	took := time.Since(began)
	if t.Logf("it answered %v after the power cut of %s began", took, holders[0]); took > 10*time.Second {
		t.Error("want 10 seconds at most")
	}
}
