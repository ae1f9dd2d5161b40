//go:build bench

package bench

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"kermo.dev/test/internal/harness"
)

func TestAPIServerStart(t *testing.T) {
	compare(t, []figure{{"start to ready", inSeconds, 4, 10}}, func(t *testing.T, r *run) {
		c := harness.New(t)
		c.StartEtcd(t)
		c.StartAPIServer(t, r.impl)
		r.record("start to ready", time.Since(c.Started).Seconds())
	})
}

func TestControlPlaneAtRest(t *testing.T) {
	compare(t, []figure{{"memory of the three daemons", inBytes, 3, 5}}, func(t *testing.T, r *run) {
		c := harness.New(t)
		c.StartEtcd(t)
		c.StartAPIServer(t, r.impl)
		scheduler, controllers := c.StartScheduler(t, r.impl), c.StartControllerManager(t, r.impl)
		time.Sleep(time.Until(scheduler.Started.Add(20 * time.Second)))
		_, err := c.Client(t).CoreV1().ServiceAccounts("default").Get(t.Context(), "default", metav1.GetOptions{})
		harness.Must(t, err) // the controllers are at work
		each := []float64{memory(t, c.PID()), memory(t, scheduler.PID()), memory(t, controllers.PID())}
		t.Logf("apiserver %s, scheduler %s, controller-manager %s", inBytes.format(each[0]), inBytes.format(each[1]), inBytes.format(each[2]))
		r.record("memory of the three daemons", each[0]+each[1]+each[2])
	})
}

// The steps share one server and its 20,000 pods, in this order.
func TestAPIServerPods(t *testing.T) {
	compare(t, []figure{
		{"CPU a create", inSeconds, 2, 5},
		{"creates a second", perSecond, 1.5, 2.5},
		{"CPU a status patch", inSeconds, 2.5, 8},
		{"memory afterwards", inBytes, 4, 10},
		{"CPU a JSON list", inSeconds, 5, 15},
		{"CPU a protobuf list", inSeconds, 5, 15},
		{"CPU a list by label", inSeconds, 10, 30},
		{"peak memory, 20 JSON lists", inBytes, 6, 15},
		{"CPU an event delivered", inSeconds, 2, 10},
		{"restart to first list", inSeconds, 2, 5},
	}, func(t *testing.T, r *run) {
		c := harness.New(t)
		c.StartEtcd(t)
		c.StartAPIServer(t, r.impl)
		load := podLoad{t: t, r: r, c: c, pods: scaled(t, 20000)}
		load.signIn()
		load.create()
		load.patch()
		load.list()
		load.fanOut()
		load.restart()
	})
}

type podLoad struct {
	t      *testing.T
	r      *run
	c      *harness.Cluster
	client *kubernetes.Clientset
	pods   int
}

const loadUser = "load"

// signIn makes a user with a role: a member of system:masters would skip authorization and fairness.
func (l *podLoad) signIn() {
	l.c.Kubectl(l.t, "create", "serviceaccount", "default")
	l.c.Kubectl(l.t, "create", "role", "pods", "--verb=*", "--resource=pods,pods/status")
	l.c.Kubectl(l.t, "create", "rolebinding", "load", "--role=pods", "--user="+loadUser)
	l.client = protobufClient(l.t, l.c.ConfigFor(l.t, loadUser))
	harness.Eventually(l.t, "the role applies", func() error { return l.fetch(runtime.ContentTypeProtobuf, "", 0) })
}

// cpuEach records the server's processor time for each of n things that work does.
func (l *podLoad) cpuEach(name string, n int, work func()) {
	defer l.r.profile(l.t, l.c, &l.c.Daemon, name)()
	before := cpuTime(l.t, l.c.PID())
	work()
	l.r.record(name, (cpuTime(l.t, l.c.PID())-before).Seconds()/float64(n))
}

func (l *podLoad) create() {
	start := time.Now()
	l.cpuEach("CPU a create", l.pods, func() {
		inParallel(l.t, 32, l.pods, func(i int) error {
			_, err := l.client.CoreV1().Pods("default").Create(l.t.Context(), chartPod(i), metav1.CreateOptions{})
			return err
		})
	})
	l.r.record("creates a second", float64(l.pods)/time.Since(start).Seconds())
}

// runningStatus is what a kubelet reports when a pod has started.
const runningStatus = `{"status":{"phase":"Running","hostIP":"10.0.0.1","podIP":"%[1]s","podIPs":[{"ip":"%[1]s"}],"startTime":"2026-01-01T00:00:00Z",
"conditions":[{"type":"Initialized","status":"True"},{"type":"Ready","status":"True"},{"type":"ContainersReady","status":"True"},{"type":"PodScheduled","status":"True"}],
"containerStatuses":[{"name":"app","image":"app:1.2.3","imageID":"sha256:%064[2]d","containerID":"containerd://%064[2]d","ready":true,"started":true,"restartCount":0,
"state":{"running":{"startedAt":"2026-01-01T00:00:01Z"}}}]}}`

func (l *podLoad) patch() {
	l.cpuEach("CPU a status patch", l.pods, func() {
		inParallel(l.t, 32, l.pods, func(i int) error {
			address := fmt.Sprintf("10.244.%d.%d", i/250, i%250+1)
			patch := fmt.Appendf(nil, runningStatus, address, i)
			pod, err := l.client.CoreV1().Pods("default").Patch(l.t.Context(), chartPod(i).Name, types.StrategicMergePatchType, patch,
				metav1.PatchOptions{FieldManager: "kubelet"}, "status")
			if err == nil && (pod.Status.PodIP != address || len(pod.ManagedFields) != 2) {
				err = fmt.Errorf("%s has the address %q and %d managers", pod.Name, pod.Status.PodIP, len(pod.ManagedFields))
			}
			return err
		})
	})
	l.r.record("memory afterwards", memory(l.t, l.c.PID()))
}

// fetch lists pods without decoding them, and counts the patched ones by their container ID.
func (l *podLoad) fetch(mediaType, selector string, want int) error {
	body, err := l.client.CoreV1().RESTClient().Get().Namespace("default").Resource("pods").
		Param("labelSelector", selector).SetHeader("Accept", mediaType).MaxRetries(60).Stream(l.t.Context())
	if err != nil {
		return err
	}
	defer body.Close()
	found := &counter{mark: []byte("containerd://")}
	if _, err = io.Copy(found, body); err == nil && found.count != want {
		err = fmt.Errorf("the list has %d running pods, want %d", found.count, want)
	}
	return err
}

type counter struct {
	mark, tail []byte
	count      int
}

func (c *counter) Write(data []byte) (int, error) {
	c.tail = append(c.tail, data...)
	c.count += bytes.Count(c.tail, c.mark)
	c.tail = append(c.tail[:0], c.tail[max(0, len(c.tail)-len(c.mark)+1):]...)
	return len(data), nil
}

func (l *podLoad) list() {
	repeat := func(name string, n int, mediaType, selector string, want int) {
		l.cpuEach(name, n, func() { inParallel(l.t, 1, n, func(int) error { return l.fetch(mediaType, selector, want) }) })
	}
	repeat("CPU a JSON list", 3, runtime.ContentTypeJSON, "", l.pods)
	repeat("CPU a protobuf list", 3, runtime.ContentTypeProtobuf, "", l.pods)
	repeat("CPU a list by label", 100, runtime.ContentTypeProtobuf, "app=app-0", min(l.pods, podsPerApp))
	inParallel(l.t, 20, 20, func(int) error { return l.fetch(runtime.ContentTypeJSON, "", l.pods) })
	l.r.record("peak memory, 20 JSON lists", peakMemory(l.t, l.c.PID()))
}

// fanOut makes 300 changes, one after another, under 1,000 watchers on 20 connections.
func (l *podLoad) fanOut() {
	const changes, perConnection = 300, 50
	ctx, pods, watchers := l.t.Context(), l.client.CoreV1().Pods("default"), scaled(l.t, 1000)
	page, err := pods.List(ctx, metav1.ListOptions{Limit: 1})
	harness.Must(l.t, err)
	var group errgroup.Group
	var client *kubernetes.Clientset
	for i := range watchers {
		if i%perConnection == 0 {
			config := l.c.ConfigFor(l.t, loadUser)
			config.Dial, config.Proxy = new(net.Dialer).DialContext, http.ProxyURL(nil) // so that it shares no transport
			client = protobufClient(l.t, config)
		}
		body, err := client.CoreV1().RESTClient().Get().Namespace("default").Resource("pods").
			Param("watch", "true").Param("resourceVersion", page.ResourceVersion).Param("timeoutSeconds", "300").Stream(ctx)
		harness.Must(l.t, err)
		group.Go(func() error {
			defer body.Close()
			seen, buffer := &counter{mark: []byte("MODIFIED")}, make([]byte, 16<<10)
			for seen.count < changes {
				n, err := body.Read(buffer)
				if _, _ = seen.Write(buffer[:n]); err != nil && seen.count < changes {
					return fmt.Errorf("a watch ended after %d of %d events: %w", seen.count, changes, err)
				}
			}
			return nil
		})
	}
	l.cpuEach("CPU an event delivered", watchers*changes, func() {
		for i := range changes {
			patch := fmt.Appendf(nil, `{"metadata":{"annotations":{"change":"%d"}}}`, i)
			_, err := pods.Patch(ctx, chartPod(i%l.pods).Name, types.MergePatchType, patch, metav1.PatchOptions{})
			harness.Must(l.t, err)
		}
		harness.Must(l.t, group.Wait())
	})
}

// restart times a crash until the first whole list has been read.
func (l *podLoad) restart() {
	l.c.Kill()
	l.c.Launch(l.t)
	defer l.r.profile(l.t, l.c, &l.c.Daemon, "restart")()
	harness.Eventually(l.t, "the port is open", func() error {
		return l.client.CoreV1().RESTClient().Get().AbsPath("/version").MaxRetries(0).Do(l.t.Context()).Error()
	})
	harness.Eventually(l.t, "a list succeeds", func() error { return l.fetch(runtime.ContentTypeProtobuf, "", l.pods) })
	l.r.record("restart to first list", time.Since(l.c.Started).Seconds())
}
