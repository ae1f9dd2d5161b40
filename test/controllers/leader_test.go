package controllers_test

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
)

func TestLeadersHandOver(t *testing.T) {
	kermoOnly(t)
	t.Parallel()
	// The first lease outlasts the test, so only a release can pass it on.
	s := startCluster(t, harness.Kermo, "--leader-elect=true", "--leader-elect-lease-duration=1h", "--leader-elect-renew-deadline=10m").scenario(t)
	lease := s.in("kube-system")
	holder := func() string { return lease.get("leases/kube-controller-manager", ".spec.holderIdentity") }
	awaitSuccessor := func(of string) {
		lease.until("leases/kube-controller-manager", ".spec.holderIdentity", "has changed", func(got string) bool { return got != of && got != "" })
	}

	config := s.Config()
	config.CAData, config.Insecure = nil, true
	client, err := rest.HTTPClientFor(config)
	harness.Must(t, err)
	response, err := client.Get(s.manager.URL + "/metrics")
	harness.Must(t, err)
	defer response.Body.Close()
	if body, _ := io.ReadAll(response.Body); !strings.Contains(string(body), `workqueue_adds_total{name="serviceaccount"}`) {
		t.Errorf("/metrics has no work queue metrics: %s", response.Status)
	}

	first := holder()
	second := s.StartControllerManager(t, harness.Kermo, "--leader-elect-lease-duration=5s", "--leader-elect-renew-deadline=4s", "--leader-elect-retry-period=500ms")

	// A create that is under way at a clean stop is seen through, so the successor does not repeat it.
	attempts, letThrough := s.holdPods()
	s.create(workload("ReplicaSet", "held", "v1", "", ""))
	harness.Eventually(t, "the pod reaches the webhook", func() error {
		if attempts.Load() == 0 {
			return errors.New("it has not")
		}
		return nil
	})
	s.manager.Signal(syscall.SIGTERM)
	harness.Eventually(t, "the leader begins to stop", func() error {
		if s.manager.Ready() == nil {
			return errors.New("it still serves")
		}
		return nil
	})
	letThrough()
	if code := s.manager.Wait(t); code != 0 {
		t.Errorf("a clean stop ended with status %d", code)
	}
	awaitSuccessor(first)
	s.want("replicasets/held", ".status.replicas", "1")
	if count := attempts.Load(); count != 1 {
		t.Errorf("one pod took %d creates", count)
	}

	// A leader that hangs for longer than its lease must write nothing when it wakes.
	hung := holder()
	second.Signal(syscall.SIGSTOP)
	third := s.StartControllerManager(t, harness.Kermo, "--leader-elect-retry-period=500ms", "--controllers=serviceaccount")
	awaitSuccessor(hung)
	s.create(workload("ReplicaSet", "bait", "v1", "", ""))
	second.Signal(syscall.SIGCONT)
	harness.Eventually(t, "the old leader stands by", func() error {
		if !strings.Contains(second.Log(), "standing by") {
			return errors.New("its log does not say so")
		}
		return nil
	})
	s.is("pods?app=bait", names, "")

	// The same process can lead again.
	third.Stop(t)
	s.want("replicasets/bait", ".status.replicas", "1")
}

// holdPods makes the creation of every pod of the app "held" wait, and counts the attempts.
func (s *scenario) holdPods() (attempts *atomic.Int32, letThrough func()) {
	attempts = new(atomic.Int32)
	open, letThrough := context.WithCancel(s.t.Context())
	url := s.serve(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: !*review.Request.DryRun}
		if review.Response.Allowed {
			attempts.Add(1)
			<-open.Done()
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(review) // the apiserver may have hung up
	})
	s.create(fmt.Sprintf(`{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {name: hold}, webhooks: [{
		name: hold.example.com, clientConfig: {url: %q, caBundle: %s}, admissionReviewVersions: [v1], sideEffects: None, timeoutSeconds: 30,
		objectSelector: {matchLabels: {app: held}}, rules: [{operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}]}]}`,
		url, base64.StdEncoding.EncodeToString(s.CA.Cert)))
	harness.Eventually(s.t, "the webhook refuses a dry run", func() error {
		probe := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: "probe", Labels: map[string]string{"app": "held"}},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "c", Image: "v1"}}},
		}
		_, err := s.client.CoreV1().Pods(s.ns).Create(s.t.Context(), probe, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		if err == nil || !strings.Contains(err.Error(), "denied") {
			return fmt.Errorf("got %w", cmp.Or(err, errors.New("no refusal")))
		}
		return nil
	})
	return attempts, letThrough
}

func TestBadFlagsAreRefusedByName(t *testing.T) {
	for flag, want := range map[string]string{
		"--controllers=*,deploymnet":                `"deploymnet" is not a controller`,
		"--allocate-node-cidrs":                     "needs --cluster-cidr",
		"--service-cluster-ip-range=10.96.0.0":      `"10.96.0.0" is not a range`,
		"--concurrent-job-syncs=0":                  "--concurrent-job-syncs must be at least 1",
		"--root-ca-file=/dev/null":                  "--root-ca-file: /dev/null",
		"--cluster-signing-cert-file=/no/such/file": "go together",
	} {
		out, err := exec.CommandContext(t.Context(), harness.Bin(t, "kermo-controller-manager"), "--master=https://127.0.0.1:1", flag).CombinedOutput()
		if err == nil || !strings.Contains(string(out), want) {
			t.Errorf("%s: got %v, %q; want a refusal with %q", flag, err, out, want)
		}
	}
}
