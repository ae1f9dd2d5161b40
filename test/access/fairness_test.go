package access

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
)

// metric sums the series of the apiserver's metrics that match a pattern.
func metric(t *testing.T, c *harness.Cluster, pattern string) (sum float64) {
	for _, match := range regexp.MustCompile(`(?m)^`+pattern+`\S* (\S+)$`).FindAllStringSubmatch(send(t, c.Config(), "GET", "/metrics", "").body, -1) {
		sum += do(strconv.ParseFloat(match[1], 64)).must(t)
	}
	return sum
}

func peakMemory(t *testing.T, p *harness.Process) int {
	status := do(os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))).must(t)
	return do(strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s+(\d+) kB`).FindSubmatch(status)[1]))).must(t) << 10
}

func TestAFloodOfLargeListsStarvesNobodyElse(t *testing.T) {
	const objects, objectSize, flooders, rounds = 1000, 4 << 10, 200, 5
	c := start(t, harness.Kermo)
	admin := c.Client(t)
	var filling errgroup.Group
	filling.SetLimit(16)
	for i := range objects {
		filling.Go(func() error {
			large := &corev1.ConfigMap{ObjectMeta: named(fmt.Sprint("c", i)), Data: map[string]string{"k": strings.Repeat("x", objectSize)}}
			return do(admin.CoreV1().ConfigMaps("default").Create(ctx, large, create)).err
		})
	}
	bind(t, admin, "", "flooder", "system:aggregate-to-view")
	bind(t, admin, "", "administrator", "cluster-admin") // as kubeadm's: at the flooder's own priority level
	harness.Must(t, filling.Wait())
	before := peakMemory(t, c.Process)

	config := c.ConfigFor(t, "flooder")
	config.DisableCompression = true
	client := do(rest.HTTPClientFor(config)).must(t)
	flooding, stop := context.WithTimeout(ctx, harness.Patience)
	var flood sync.WaitGroup
	var served atomic.Int32
	defer flood.Wait()
	defer stop()
	for range flooders {
		flood.Go(func() {
			for flooding.Err() == nil {
				r, _ := http.NewRequestWithContext(flooding, "GET", c.URL+"/api/v1/configmaps", nil)
				if response, err := client.Do(r); err == nil {
					if size, _ := io.Copy(io.Discard, response.Body); size > objects*objectSize {
						served.Add(1)
					}
					response.Body.Close()
				}
			}
		})
	}
	harness.Eventually(t, "the flood queues up", func() error {
		queued := metric(t, c, `apiserver_flowcontrol_current_inqueue_requests{flow_schema="global-default"`)
		return holds(queued > flooders/2 && served.Load() > 0, "%v wait, %d were served", queued, served.Load())
	})

	// Bare requests, because the typed clients would hide a 429 by trying again.
	node, scheduler, administrator := c.ConfigFor(t, "system:node:w1", "system:nodes"), c.ConfigFor(t, "system:kube-scheduler"), c.ConfigFor(t, "administrator")
	for _, lease := range [][2]string{{"kube-node-lease", "w1"}, {"kube-system", "kube-scheduler"}} {
		do(admin.CoordinationV1().Leases(lease[0]).Create(ctx, &coordinationv1.Lease{ObjectMeta: named(lease[1])}, create)).must(t)
	}
	for round := range rounds {
		for path, holder := range map[string]*rest.Config{"kube-node-lease/leases/w1": node, "kube-system/leases/kube-scheduler": scheduler} {
			path = "/apis/coordination.k8s.io/v1/namespaces/" + path
			lease := send(t, holder, "GET", path, "").body
			renewed := regexp.MustCompile(`"spec":{.*?}`).ReplaceAllString(lease, fmt.Sprintf(`"spec":{"leaseTransitions":%d}`, round+1))
			equal(t, "status of renewing "+path, send(t, holder, "PUT", path, renewed).code, http.StatusOK)
		}
		equal(t, "status of an administrator's request", send(t, administrator, "GET", "/api/v1/namespaces", "").code, http.StatusOK)
	}
	equal(t, "requests refused", metric(t, c, `apiserver_flowcontrol_rejected_requests_total`), 0)
	if grown, allAtOnce := peakMemory(t, c.Process)-before, flooders*objects*objectSize; grown > allAtOnce/8 {
		t.Errorf("memory grew by %d MB; the lists together are %d MB", grown>>20, allAtOnce>>20)
	}
}

func TestListsAndTheStartOfWatchesAreChargedByTheirBytes(t *testing.T) {
	t.Parallel()
	c := start(t, harness.Kermo, "--max-requests-inflight=20000") // so that the level's limit on one request is out of the way
	admin := c.Client(t)
	for i := range 12 {
		large := &corev1.ConfigMap{ObjectMeta: named(fmt.Sprint("c", i)), Data: map[string]string{"k": strings.Repeat("x", 500_000)}}
		large.Labels = map[string]string{"half": fmt.Sprint(i % 2)}
		do(admin.CoreV1().ConfigMaps("default").Create(ctx, large, create)).must(t)
	}
	do(admin.CoreV1().ConfigMaps("default").List(ctx, list)).must(t) // brings the cache up to date
	bind(t, admin, "", "reader", "system:aggregate-to-view")
	harness.Eventually(t, "the role works", func() error { return do(clientFor(t, c, "reader").CoreV1().Pods("").List(ctx, list)).err })
	seatsAre := func(what string, want float64) {
		t.Helper()
		harness.Eventually(t, what, func() error {
			seats := metric(t, c, `apiserver_flowcontrol_current_executing_seats{flow_schema="global-default"`)
			return holds(seats == want, "%v seats are in use, not %v", seats, want)
		})
	}

	// With a small window, an answer that is not read stays under way.
	client := &http.Client{Transport: &http.Transport{
		TLSClientConfig: do(rest.TLSConfigFor(c.ConfigFor(t, "reader"))).must(t), DisableCompression: true,
		ForceAttemptHTTP2: true, HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: 64 << 10},
	}}
	for query, want := range map[string]float64{"": 61, "limit=2": 11, "labelSelector=half%3D0": 31, "watch=true": 61} {
		response, err := client.Get(c.URL + "/api/v1/namespaces/default/configmaps?" + query)
		harness.Must(t, err)
		seatsAre("the request with ?"+query+" holds its seats", want)
		go io.Copy(io.Discard, response.Body) //nolint:errcheck // the watch ends with an error
		seatsAre("they come back once it is read", 0)
		response.Body.Close()
	}
	held := metric(t, c, `apiserver_flowcontrol_request_execution_seconds_count{flow_schema="global-default"`)
	brief := metric(t, c, `apiserver_flowcontrol_request_execution_seconds_bucket{flow_schema="global-default",[^}]*le="10"`)
	equal(t, "requests that kept their seats for as long as a stalled watch", held-brief, 0)
}

func TestAFlowSchemaCanShutAUserOut(t *testing.T) {
	c := shared(t)
	flow := c.Client(t).FlowcontrolV1()
	schema := do(flow.FlowSchemas().Create(ctx, parse[flowcontrolv1.FlowSchema](t, `
metadata: {name: jail}
spec:
  matchingPrecedence: 50
  priorityLevelConfiguration: {name: jail}
  rules: [{subjects: [{kind: User, user: {name: noisy}}], nonResourceRules: [{verbs: [get], nonResourceURLs: [/version]}]}]`), create)).must(t)
	harness.Eventually(t, "the schema is reported as dangling", func() error {
		conditions := do(flow.FlowSchemas().Get(ctx, "jail", get)).must(t).Status.Conditions
		return holds(len(conditions) == 1 && conditions[0].Status == flowcontrolv1.ConditionTrue, "%v", conditions)
	})
	noisy := c.ConfigFor(t, "noisy")
	equal(t, "status while it dangles", send(t, noisy, "GET", "/version", "").code, http.StatusOK)

	do(flow.PriorityLevelConfigurations().Create(ctx, parse[flowcontrolv1.PriorityLevelConfiguration](t, `
metadata: {name: jail}
spec: {type: Limited, limited: {nominalConcurrencyShares: 0, borrowingLimitPercent: 0, limitResponse: {type: Reject}}}`), create)).must(t)
	var refusal answer
	harness.Eventually(t, "the user is turned away", func() error {
		refusal = send(t, noisy, "GET", "/version", "")
		return holds(refusal.code == http.StatusTooManyRequests, "status %d", refusal.code)
	})
	equal(t, "Retry-After", refusal.header.Get("Retry-After"), "1")
	equal(t, "matched schema", refusal.header.Get(flowcontrolv1.ResponseHeaderMatchedFlowSchemaUID), string(schema.UID))
	equal(t, "status of another path", send(t, noisy, "GET", "/api", "").code, http.StatusOK)
	equal(t, "refusals counted", metric(t, c, `apiserver_flowcontrol_rejected_requests_total{flow_schema="jail"`), 1)
}
