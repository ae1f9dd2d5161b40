//go:build slow || peer

package network

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

// The server exits at once on SIGTERM, and has no preStop hook.
const webManifest = `
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule, nodeTaintsPolicy: Honor,
           labelSelector: {matchLabels: {app: web}}, matchLabelKeys: [pod-template-hash]}
      containers:
        - name: web
          image: ` + localcluster.DemoImage + `
          readinessProbe: {httpGet: {path: /healthz, port: 8080}, periodSeconds: 1, timeoutSeconds: 5}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: LoadBalancer
  clusterIP: ` + webIP + `
  selector: {app: web}
  ports: [{name: http, port: 80, targetPort: 8080}]
`

const (
	webIP  = "10.96.0.80"
	webURL = "http://" + webIP
)

// A site is a local cluster with one pod of web on each of its two workers.
type site struct {
	*localcluster.Cluster
	api *kubernetes.Clientset
}

func newSite(t *testing.T, upstream ...string) site {
	c := localcluster.Up(t, localcluster.Options{Workers: 2, Upstream: upstream})
	s := site{c, c.Client(t)}
	s.Apply(t, webManifest)
	s.awaitWeb(t)
	s.answers(t, s.Transport(t, "cp1"), webURL)
	return s
}

func (s site) answers(t *testing.T, from http.RoundTripper, url string) {
	t.Helper()
	harness.Eventually(t, url+" answers", func() error { _, err := localcluster.Get(from, url); return err })
}

func (s site) webPods(t *testing.T) []corev1.Pod {
	pods, err := s.api.CoreV1().Pods("default").List(t.Context(), metav1.ListOptions{LabelSelector: "app=web"})
	harness.Must(t, err)
	return pods.Items
}

func isReady(pod corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.PodReady && c.Status == "True" })
}

func isDeleted(pod corev1.Pod) bool { return pod.DeletionTimestamp != nil }

// awaitWeb waits until web has two pods, both Ready, and none of the given ones.
func (s site) awaitWeb(t *testing.T, gone ...corev1.Pod) (pods []corev1.Pod) {
	t.Helper()
	harness.Eventually(t, "web has its two pods", func() error {
		pods = s.webPods(t)
		if len(pods) != 2 || slices.ContainsFunc(pods, func(p corev1.Pod) bool { return !isReady(p) || isDeleted(p) || among(gone, p) }) {
			return fmt.Errorf("it has %d, or one is old or not Ready", len(pods))
		}
		return nil
	})
	return pods
}

func among(pods []corev1.Pod, pod corev1.Pod) bool {
	return slices.ContainsFunc(pods, func(p corev1.Pod) bool { return p.UID == pod.UID })
}

// A tally counts requests, each on a new connection.
type tally struct {
	sent, refused, timedOut, broken int
	first                           error
}

func (c tally) lost() int { return c.refused + c.timedOut + c.broken }

func (c tally) String() string {
	return fmt.Sprintf("lost %d of %d connections: %d refused, %d timed out, %d otherwise (the first: %v)", c.lost(), c.sent, c.refused, c.timedOut, c.broken, c.first)
}

// underLoad sends 50 requests a second while during runs, whether or not the earlier ones were answered.
func underLoad(t *testing.T, from http.RoundTripper, url string, during func()) (count tally) {
	ctx, stop := context.WithTimeout(t.Context(), 10*time.Minute)
	var mu sync.Mutex
	var requests sync.WaitGroup
	defer requests.Wait()
	defer stop()
	request := func() {
		_, err := localcluster.Get(from, url)
		mu.Lock()
		defer mu.Unlock()
		switch count.sent++; {
		case err == nil:
			return
		case errors.Is(err, syscall.ECONNREFUSED):
			count.refused++
		case os.IsTimeout(err):
			count.timedOut++
		default:
			count.broken++
		}
		if count.first == nil {
			count.first = err
		}
	}
	requests.Go(func() {
		for pace := time.Tick(20 * time.Millisecond); ctx.Err() == nil; <-pace {
			requests.Go(request)
		}
	})
	during()
	stop()
	requests.Wait()
	return count
}

// pidOf returns the process of a daemon on a node, or zero.
func (s site) pidOf(t *testing.T, node, daemon string) int {
	network, err := os.Readlink(s.Proc(t, node) + "/ns/net")
	harness.Must(t, err)
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		command, _ := os.ReadFile(process + "/cmdline")
		if its, _ := os.Readlink(process + "/ns/net"); its == network && strings.HasPrefix(string(command), daemon+"\x00") {
			pid, _ := strconv.Atoi(filepath.Base(process))
			return pid
		}
	}
	return 0
}

// rollouts makes ten rolling updates under load from cp1. With pause, the proxy there is stopped for 3 seconds in each.
func (s site) rollouts(t *testing.T, pause bool) tally {
	proxy, overlaps, minReady := s.pidOf(t, "cp1", "kermo-proxy"), 0, 0
	if proxy == 0 {
		t.Fatal("cp1 has no proxy")
	}
	if pause {
		minReady = 1 // the time in which to stop the proxy, between a new pod's turning Ready and the deletion of an old one
	}
	count := underLoad(t, s.Transport(t, "cp1"), webURL, func() {
		for round := range 10 {
			old := s.awaitWeb(t)
			patch := fmt.Appendf(nil, `{"spec": {"minReadySeconds": %d, "template": {"metadata": {"labels": {"round": "%[1]d-%d"}}}}}`, minReady, round)
			_, err := s.api.AppsV1().Deployments("default").Patch(t.Context(), "web", types.MergePatchType, patch, metav1.PatchOptions{})
			harness.Must(t, err)
			if pause && s.pauseProxy(t, proxy, old) {
				overlaps++
			}
			s.awaitWeb(t, old...)
		}
	})
	t.Log(count)
	if pause {
		if t.Logf("a pod was deleted during %d of the 10 pauses", overlaps); overlaps == 0 {
			t.Error("so the pauses have tested nothing")
		}
	}
	return count
}

// pauseProxy stops the process for 3 seconds once a new pod is Ready, and reports whether an old one was deleted meanwhile.
func (s site) pauseProxy(t *testing.T, pid int, old []corev1.Pod) bool {
	harness.Eventually(t, "a new pod is Ready", func() error {
		if !slices.ContainsFunc(s.webPods(t), func(p corev1.Pod) bool { return isReady(p) && !among(old, p) }) {
			return errors.New("there is none")
		}
		return nil
	})
	staying := func() int {
		return len(slices.DeleteFunc(s.webPods(t), func(p corev1.Pod) bool { return isDeleted(p) || !among(old, p) }))
	}
	harness.Must(t, syscall.Kill(pid, syscall.SIGSTOP))
	resume := time.After(3 * time.Second)
	defer func() { <-resume; harness.Must(t, syscall.Kill(pid, syscall.SIGCONT)) }()
	before := staying()
	time.Sleep(2500 * time.Millisecond)
	return staying() < before
}
