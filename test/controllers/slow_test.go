//go:build slow || peer

package controllers_test

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"

	"kermo.dev/test/internal/harness"
)

// These scenarios need a cluster of their own, or wait for timings that no flag shortens.

func TestOrphanedAndTerminatedPodsAreCollected(t *testing.T) {
	t.Parallel()
	s := startCluster(t, harness.Default, "--terminated-pod-gc-threshold=2").scenario(t)
	s.nodes.add(t, "removed", s.ns, s.ns)
	// The finalizer keeps the pod for a look at how it was ended.
	s.create(pod("orphan", "finalizers: [example.com/hold]", "v1", "nodeName: removed"), pod("bystander", "", "v1", ""))
	s.want("pods", ".status.phase", "Running Running")
	s.nodes.silence("removed")
	s.delete("nodes/removed")
	const ending = ".status.phase .metadata.deletionGracePeriodSeconds "
	harness.Within(t, 2*harness.Patience, "the pod of the deleted node is ended", func() error {
		if got := s.get("pods/orphan", ending+condition("DisruptionTarget", "reason")); got != "Failed 0 DeletionByPodGC" {
			return fmt.Errorf("got %q", got)
		}
		return nil
	})
	s.patch("pods/orphan", `{metadata: {finalizers: null}}`)

	s.create(pod("oldest", "", "exit-0", ""))
	s.want("pods/oldest", ".status.phase", "Succeeded")
	s.awaitNextSecond()
	s.create(pod("younger", "", "exit-1", ""), pod("youngest", "", "exit-0", ""))
	s.want("pods", names, "bystander younger youngest")
}

// awaitNextSecond makes the creation times on either side of it differ.
func (s *scenario) awaitNextSecond() {
	time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second)))
}

func TestOldCertificateRequestsAreDeleted(t *testing.T) {
	var nextLook time.Duration
	if harness.Default.Resolve("controller-manager") == harness.Upstream {
		nextLook = time.Hour
	}
	if deadline, ok := t.Deadline(); ok && time.Until(deadline) < nextLook {
		t.Skip("upstream's cleaner first looks an hour after its start, which needs a longer -timeout")
	}
	t.Parallel()
	s := startCluster(t, harness.Default).scenario(t)
	for _, name := range []string{"denied-long-ago", "denied-just-now", "issued-long-ago", "pending"} {
		s.request(s.Config(), name, certificatesv1.KubeAPIServerClientSignerName, "any")
	}
	decide := func(name, verdict string, ago time.Duration) {
		s.patch("certificatesigningrequests/"+name, fmt.Sprintf(`{status: {conditions: [{type: %s, status: "True", lastUpdateTime: %q}]}}`,
			verdict, time.Now().Add(-ago).Format(time.RFC3339)), "approval")
	}
	decide("denied-long-ago", "Denied", 2*time.Hour)
	decide("denied-just-now", "Denied", -nextLook)
	decide("issued-long-ago", "Approved", 2*time.Hour)
	s.until("certificatesigningrequests/issued-long-ago", names+" .status.certificate", "is issued or gone", func(got string) bool { return got != "issued-long-ago" })
	harness.Within(t, nextLook+harness.Patience, "only the old requests are deleted", func() error {
		if got := s.get("certificatesigningrequests", names); got != "denied-just-now pending" {
			time.Sleep(nextLook / 360)
			return fmt.Errorf("got %q", got)
		}
		return nil
	})
}

func TestEvictionKeepsToTheRateOfEachZone(t *testing.T) {
	t.Parallel()
	s := startCluster(t, harness.Default, "--node-eviction-rate=0.1").scenario(t)
	for _, name := range []string{"east-1", "east-2", "east-3", "west-1", "west-2"} {
		zone, _, _ := strings.Cut(name, "-")
		s.nodes.add(t, name, zone, zone)
		s.want("nodes/"+name, ".spec.taints", "")
	}
	for _, name := range []string{"east-1", "east-2", "west-1"} {
		s.patch("nodes/"+name, notReady, "status")
	}
	taintTimes := func(zone string, count int) (times []time.Time) {
		const added = `.spec.taints[?(@.effect=="NoExecute")].timeAdded`
		s.until("nodes?pool="+zone, added, "are all there", func(got string) bool { return len(strings.Fields(got)) == count })
		for _, text := range strings.Fields(s.get("nodes?pool="+zone, added)) {
			at, err := time.Parse(time.RFC3339, text)
			harness.Must(t, err)
			times = append(times, at)
		}
		return times
	}
	east, west := taintTimes("east", 2), taintTimes("west", 1)
	if east[1].Sub(east[0]) < 8*time.Second {
		t.Errorf("two nodes of a zone were tainted at %v, though the rate is one in ten seconds", east)
	}
	if !west[0].Before(east[1]) {
		t.Errorf("a node waited until %s for those of another zone, tainted at %v", west[0], east)
	}
}

func TestNoEvictionWhileEveryNodeLooksLost(t *testing.T) {
	t.Parallel()
	c := startCluster(t, harness.Default, "--node-monitor-grace-period=20s")
	c.nodes.keepBeating(t)
	s := c.scenario(t)
	s.create(pod("on-a", "", "v1", "nodeName: node-a"), pod("on-b", "", "v1", "nodeName: node-b"))
	s.want("pods", ".status.phase", "Running Running")
	s.nodes.silence("node-a")
	s.want("nodes/node-a", noExecute, "node.kubernetes.io/unreachable")

	s.nodes.silence("node-b")
	s.want("nodes", condition("Ready", "status"), "Unknown Unknown")
	s.want("nodes/node-a", noExecute, "")
	// Upstream may taint the last node just before it sees that all are lost, and leaves that taint.
	// And it resumes evictions only if the node that is heard next is in a zone that it knows.
	zone := "a"
	if harness.Default.Resolve("controller-manager") == harness.Kermo {
		s.want("nodes/node-b", noExecute, "")
		zone = "c"
	}
	s.want("pods", condition("Ready", "status")+" .metadata.deletionTimestamp", "False False")

	// One node that is heard shows that the fault is not the control plane's.
	s.nodes.add(t, "node-c", "", zone)
	s.want("nodes", names+" "+noExecute, "node-a node.kubernetes.io/unreachable node-b node.kubernetes.io/unreachable node-c")
}

func TestADeadConversionWebhookBlocksOnlyItsOwnType(t *testing.T) {
	t.Parallel()
	s := startCluster(t, harness.Default).scenario(t)
	s.manager.Kill()
	url := s.serve(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) })
	const schema = "served: true, schema: {openAPIV3Schema: {type: object}}"
	s.create(fmt.Sprintf(`{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: widgets.example.com},
		spec: {group: example.com, scope: Namespaced, names: {plural: widgets, kind: Widget}, versions: [{name: v1, storage: true, %[1]s}, {name: v2, storage: false, %[1]s}],
		conversion: {strategy: Webhook, webhook: {conversionReviewVersions: [v1], clientConfig: {url: %q, caBundle: %s}}}}}`,
		schema, url, base64.StdEncoding.EncodeToString(s.CA.Cert)))
	harness.Eventually(t, "a widget is stored", func() error {
		return s.client.RESTClient().Post().AbsPath("/apis/example.com/v1/namespaces", s.ns, "widgets").
			Body([]byte(`{"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "stuck"}}`)).Do(t.Context()).Error()
	})
	s.create(configMap("owner", ""))
	s.create(configMap("dependent", "ownerReferences: ["+s.ownedBy("ConfigMap", "v1", "owner")+"]"), configMap("other", ""))
	s.manager.Start(t)

	s.delete("configmaps/owner")
	s.want("configmaps?test", names, "other")
	s.delete("namespaces/$NS")
	s.wantGone("configmaps")
	s.until("namespaces/$NS", condition("NamespaceDeletionContentFailure", "message"), "names the type", func(got string) bool {
		return slices.ContainsFunc([]string{"widgets", "Widget"}, func(name string) bool { return strings.Contains(got, name) })
	})
}
