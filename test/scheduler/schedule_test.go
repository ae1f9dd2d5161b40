package scheduler

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kermo.dev/test/internal/harness"
)

func TestAPodGoesToTheEmptiestNodeThatWillHaveIt(t *testing.T) {
	w := newWorld(t)
	w.node("busy", "4")
	w.node("idle", "4")
	w.node("reserved", "64", tainted)
	w.pod("tenant", "2", on("busy"))
	w.schedule()
	w.pod("web", "1")
	w.wantOn("web", "idle")
	w.wantEvent("web", "Scheduled", "Successfully assigned "+w.namespace+"/web to idle")
}

func TestAPendingPodSaysWhyAndMovesWhenSomethingHelps(t *testing.T) {
	w := newWorld(t)
	w.node("small", "2")
	w.node("reserved", "200", tainted)
	w.schedule()
	w.pod("huge", "100")
	const why = "0/2 nodes are available: 1 Insufficient cpu, 1 node(s) had untolerated taint {dedicated: db}."
	w.wantPending("huge", why)
	w.wantEvent("huge", "FailedScheduling", why)
	w.kubectl("taint", "node", "reserved", "dedicated-")
	w.wantOn("huge", "reserved")

	w.pod("next", "150")
	w.wantPending("next", "2 Insufficient cpu")
	w.remove("huge")
	w.wantOn("next", "reserved")
}

func TestGatesAndOtherSchedulersPodsAreLeftAlone(t *testing.T) {
	w := newWorld(t)
	w.node("only", "4")
	w.pod("gated", "1", func(p *corev1.Pod) { p.Spec.SchedulingGates = []corev1.PodSchedulingGate{{Name: "example.com/quota"}} })
	w.pod("foreign", "1", func(p *corev1.Pod) { p.Spec.SchedulerName = "other" })
	w.schedule()
	w.pod("plain", "4") // it fits only if neither of the older pods took room
	w.wantOn("plain", "only")
	w.remove("plain")
	w.kubectl("patch", "pod", "gated", "--type=merge", "-p", `{"spec":{"schedulingGates":null}}`)
	w.wantOn("gated", "only")
	if foreign := w.get("foreign"); foreign.Spec.NodeName != "" || len(foreign.Status.Conditions) > 0 {
		t.Errorf("another scheduler's pod was touched: %v", foreign)
	}
}

func TestAPodWithResourceClaimsStaysPendingWithThatReason(t *testing.T) {
	w := newWorld(t)
	w.node("only", "4")
	w.schedule()
	w.pod("gpu", "1", func(p *corev1.Pod) {
		p.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "gpu", ResourceClaimName: new("gpu")}}
	})
	w.wantPending("gpu", "resourceClaims")
}

func TestPreemptionSparesABudgetAndKeepsTheRoomAcrossARestart(t *testing.T) {
	w := newWorld(t)
	w.node("a", "2")
	w.node("b", "2")
	guarded := map[string]string{"guarded": "yes"}
	w.pod("guarded", "2", on("a"), ranked("low"), func(p *corev1.Pod) { p.Labels = guarded })
	w.pod("victim", "1", on("b"), ranked("middle"))
	create(t, w.client.PolicyV1().PodDisruptionBudgets(w.namespace), &policyv1.PodDisruptionBudget{
		ObjectMeta: named("guard"),
		Spec:       policyv1.PodDisruptionBudgetSpec{MinAvailable: new(intstr.FromInt32(1)), Selector: &metav1.LabelSelector{MatchLabels: guarded}},
	})
	scheduler := w.schedule()
	w.pod("urgent", "2", ranked("high"))
	harness.Eventually(t, "the victim terminates and the pod is nominated", func() error {
		if w.get("victim").DeletionTimestamp == nil || w.get("urgent").Status.NominatedNodeName != "b" {
			return errors.New("not yet")
		}
		return nil
	})
	if c := condition(w.get("victim"), corev1.DisruptionTarget); c.Reason != corev1.PodReasonPreemptionByScheduler {
		t.Errorf("the victim's DisruptionTarget condition is %v", c)
	}
	w.wantEvent("victim", "Preempted", "on node b")

	scheduler.Restart(t)
	w.pod("opportunist", "1", ranked("low"))
	w.wantPending("opportunist", "2 Insufficient cpu")
	w.remove("victim")
	w.wantOn("urgent", "b")
	if w.get("guarded").DeletionTimestamp != nil {
		t.Error("the pod under a budget was evicted too")
	}
}

func TestEachProfileHasItsOwnRules(t *testing.T) {
	w := newWorld(t)
	w.node("busy", "8")
	w.node("idle", "8")
	w.pod("tenant", "3", on("busy"))
	w.schedule("--config=" + writeFile(t, `
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection: {kubeconfig: `+w.AdminKubeconfig+`}
profiles:
- schedulerName: default-scheduler
- schedulerName: packer
  plugins: {score: {enabled: [{name: NodeResourcesFit, weight: 5}]}}
  pluginConfig:
  - {name: NodeResourcesFit, args: {scoringStrategy: {type: MostAllocated}}}
`))
	w.pod("packed", "1", func(p *corev1.Pod) { p.Spec.SchedulerName = "packer" })
	w.wantOn("packed", "busy")
	w.pod("spread", "1")
	w.wantOn("spread", "idle")
}

func TestAnUnknownPluginStopsStartUp(t *testing.T) {
	path := writeFile(t, "apiVersion: kubescheduler.config.k8s.io/v1\nkind: KubeSchedulerConfiguration\nprofiles:\n- plugins:\n    score:\n      enabled:\n      - name: Magic\n")
	p := harness.NewProcess(t, harness.Bin(t, "kermo-scheduler"), "--config="+path)
	p.Launch(t)
	if code := p.Wait(t); code != 1 {
		t.Errorf("it exited with %d", code)
	}
	wantText(t, p.Log(), path+`:7: profiles[0].plugins.score.enabled[0].name: there is no plugin "Magic"`)
}

func TestMetricsAreOnlyForThoseWithTheRight(t *testing.T) {
	w := newWorld(t)
	w.node("only", "4")
	scheduler := w.schedule()
	w.pod("web", "1")
	w.wantEvent("web", "Scheduled", "")
	w.kubectl("create", "serviceaccount", "prometheus")
	w.kubectl("create", "clusterrolebinding", w.namespace, "--clusterrole=system:monitoring", "--serviceaccount="+w.namespace+":prometheus")
	token := strings.TrimSpace(w.kubectl("create", "token", "prometheus"))

	for _, c := range []struct {
		who, token string
		certs      []tls.Certificate
		code       int
	}{
		{who: "nobody", code: 403},
		{who: "a bad token", token: "bad", code: 401},
		{who: "a service account with the role", token: token, code: 200},
		{who: "a certificate with the role", certs: []tls.Certificate{w.CA.Client(t, "ann", "system:monitoring").TLS(t)}, code: 200},
		{who: "a certificate without it", certs: []tls.Certificate{w.CA.Client(t, "bob").TLS(t)}, code: 403},
		{who: "another CA's certificate", certs: []tls.Certificate{w.EtcdCA.Client(t, "eve", "system:masters").TLS(t)}, code: 401},
	} {
		client := http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true, Certificates: c.certs}}}
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, scheduler.URL+"/metrics", nil)
		harness.Must(t, err)
		if c.token != "" {
			request.Header.Set("Authorization", "Bearer "+c.token)
		}
		harness.Eventually(t, fmt.Sprintf("%s gets %d", c.who, c.code), func() error {
			response, err := client.Do(request)
			harness.Must(t, err)
			defer response.Body.Close()
			body, err := io.ReadAll(response.Body)
			if response.StatusCode != c.code {
				return fmt.Errorf("it got %s", response.Status)
			}
			if c.code == http.StatusOK {
				wantText(t, string(body), `scheduler_schedule_attempts_total{profile="default-scheduler",result="scheduled"} 1`,
					`scheduler_pending_pods{queue="active"} 0`, "rest_client_requests_total")
			}
			return err
		})
	}
}
