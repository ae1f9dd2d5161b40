//go:build faults

package faults

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

const webURL = "http://10.96.0.101/"

// steady is the address of the Service of each worker's steady pod.
var steady = map[string]string{"w1": "10.96.0.111", "w2": "10.96.0.112", "w3": "10.96.0.113"}

func (s *site) deploy(t *testing.T) {
	manifest, err := os.ReadFile("testdata/workload.yaml")
	harness.Must(t, err)
	node, err := s.client.CoreV1().Nodes().Get(t.Context(), workers[0], metav1.GetOptions{})
	harness.Must(t, err)
	most := fmt.Sprint(node.Status.Allocatable.Cpu().MilliValue()*55/100, "m")
	s.Apply(t, strings.NewReplacer("IMAGE", localcluster.DemoImage, "MOST", most).Replace(string(manifest)))
	manifest, err = os.ReadFile("testdata/steady.yaml")
	harness.Must(t, err)
	for host, address := range steady {
		s.Apply(t, strings.NewReplacer("IMAGE", localcluster.DemoImage, "HOST", host, "ADDRESS", address).Replace(string(manifest)))
	}
}

// churn keeps the controllers, the scheduler, the allocators and the kubelets at work. Its requests
// may fail: the checks look at what was stored.
func (s *site) churn(crew *crew, seed uint64) {
	for i, job := range []struct {
		pause time.Duration
		step  func(context.Context, kubernetes.Interface, *rand.Rand)
	}{{3 * time.Second, disturbPods}, {time.Second, toggleService}, {time.Second, toggleService}, {time.Second, toggleFamily}} {
		random := rand.New(rand.NewPCG(seed, 200+uint64(i)))
		crew.repeat(job.pause, func(ctx context.Context) {
			ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
			defer cancel()
			job.step(ctx, s.client, random)
		})
	}
}

func disturbPods(ctx context.Context, client kubernetes.Interface, random *rand.Rand) {
	app, change := oneOf(random, "web", "db", "greedy"), random.IntN(3) == 0
	if app == "web" && change {
		patch := fmt.Appendf(nil, `{"spec":{"replicas":%d,"template":{"metadata":{"annotations":{"version":"%d"}}}}}`, 2+random.IntN(3), random.IntN(2))
		_, _ = client.AppsV1().Deployments("default").Patch(ctx, "web", types.MergePatchType, patch, metav1.PatchOptions{})
	} else if pods, err := client.CoreV1().Pods("default").List(ctx, metav1.ListOptions{LabelSelector: "app=" + app}); err == nil && len(pods.Items) > 0 {
		_ = client.CoreV1().Pods("default").Delete(ctx, oneOf(random, pods.Items...).Name, metav1.DeleteOptions{})
	}
}

// toggleService makes Services that compete for a few addresses and ports.
func toggleService(ctx context.Context, client kubernetes.Interface, random *rand.Rand) {
	services, name := client.CoreV1().Services("default"), fmt.Sprint("rival-", random.IntN(5))
	if services.Delete(ctx, name, metav1.DeleteOptions{}) == nil {
		return
	}
	_, _ = services.Create(ctx, &corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.ServiceSpec{
		Type: corev1.ServiceTypeNodePort, ClusterIP: oneOf(random, "", "10.96.0.201", "10.96.0.202", "10.96.0.203"),
		Ports: []corev1.ServicePort{{Port: 80, NodePort: oneOf[int32](random, 0, 30001, 30002, 30003)}},
	}}, metav1.CreateOptions{})
}

// toggleFamily deletes an owner, or makes it and at once a dependent. Names are used again, with new UIDs.
func toggleFamily(ctx context.Context, client kubernetes.Interface, random *rand.Rand) {
	maps, name := client.CoreV1().ConfigMaps("default"), fmt.Sprint("owner-", random.IntN(4))
	policy := oneOf(random, metav1.DeletePropagationBackground, metav1.DeletePropagationForeground)
	if maps.Delete(ctx, name, metav1.DeleteOptions{PropagationPolicy: &policy}) == nil {
		return
	}
	if owner, err := maps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{}); err == nil {
		_, _ = maps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
			GenerateName: "dependent-", Labels: map[string]string{ownedLabel: "true"},
			OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(owner, corev1.SchemeGroupVersion.WithKind("ConfigMap"))},
		}}, metav1.CreateOptions{})
	}
}

// lookForTwins notes a member of the StatefulSet that runs twice. It goes by processes, not by what the API says,
// and returns how many members it saw.
func lookForTwins(found *record[string]) int {
	members := map[string]process{}
	for _, p := range processes() {
		if !p.is("demo") {
			continue
		}
		environment := strings.Split(p.read("environ"), "\x00")
		at := slices.IndexFunc(environment, func(entry string) bool { return strings.HasPrefix(entry, "MEMBER=") })
		if at < 0 {
			continue
		}
		if twin, seen := members[environment[at]]; seen && twin.read("cmdline") != "" { // it has not ended during the scan
			found.add(fmt.Sprintf("at %v, %s runs twice", now(), environment[at]))
		}
		members[environment[at]] = p
	}
	return len(members)
}

// get asks a URL from a host, on a new connection.
func (s *site) get(host, url string) (string, error) {
	return localcluster.Get(&http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
		return s.Dial(ctx, host, address)
	}}, url)
}

// sendTraffic has each worker ask every worker's steady pod in turn, through its Service.
func (s *site) sendTraffic(crew *crew, probes *record[probe]) {
	for _, from := range workers {
		turn := 0
		crew.repeat(150*time.Millisecond, func(context.Context) {
			turn++
			p := probe{from: from, to: workers[turn%len(workers)], begin: now()}
			_, p.err = s.get(from, "http://"+steady[p.to])
			p.end = now()
			probes.add(p)
		})
	}
}
