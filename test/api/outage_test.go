package api

import (
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
)

const defaultMaps = "/api/v1/namespaces/default/configmaps"

func etcdClient(t *testing.T, c *harness.Cluster) *clientv3.Client {
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{c.Etcd.URL}, TLS: c.EtcdTLS(t), Logger: zap.NewNop()})
	harness.Must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// answers returns a check that a request gets a code, and an answer that mentions some text.
func answers(t *testing.T, c *harness.Cluster, method, path, body string, code int, mentions string) func() error {
	return func() error {
		if got := send(t, c.APIServer, method, path, body); got.code != code || !strings.Contains(string(got.body), mentions) {
			return fmt.Errorf("%s %s: got %d %.400s, want %d with %q", method, path, got.code, got.body, code, mentions)
		}
		return nil
	}
}

func TestWithoutEtcdRequestsFailClearlyAndThenRecover(t *testing.T) {
	t.Parallel()
	c := harness.Start(t)
	maps := c.Client(t).CoreV1().ConfigMaps("default")
	start := put(t, maps, "before").ResourceVersion
	harness.Eventually(t, "the cache has it", answers(t, c, "GET", defaultMaps+"?resourceVersion=0", "", 200, "before"))

	c.Etcd.Signal(syscall.SIGSTOP)
	harness.Must(t, answers(t, c, "GET", defaultMaps+"/before?timeout=300ms", "", 503, "etcd is unreachable")())
	harness.Must(t, answers(t, c, "GET", defaultMaps+"?timeout=300ms", "", 503, "retryAfterSeconds")())
	harness.Must(t, answers(t, c, "POST", defaultMaps+"?timeout=300ms", `{"metadata":{"name":"unsure"}}`, 504, "may or may not")())
	harness.Must(t, answers(t, c, "GET", defaultMaps+"?resourceVersion=0", "", 200, "before")())
	harness.Must(t, answers(t, c, "GET", "/livez", "", 200, "ok")())
	harness.Must(t, answers(t, c, "GET", "/readyz?verbose&exclude=etcd", "", 500, "[-]etcd-readiness")())

	c.Etcd.Restart(t)
	harness.Eventually(t, "a write succeeds", answers(t, c, "POST", defaultMaps, `{"metadata":{"generateName":"after-"}}`, 201, "after-"))
	harness.Eventually(t, "a watch from before the outage shows it",
		answers(t, c, "GET", defaultMaps+"?watch=1&timeoutSeconds=1&resourceVersion="+start, "", 200, "after-"))
}

func TestAFullEtcdIsNamedAndCompactedAllTheSame(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	c.StartEtcd(t, harness.NoFsync, "--quota-backend-bytes=4000000")
	c.StartAPIServer(t, harness.Default, "--etcd-compaction-interval=500ms")
	maps := c.Client(t).CoreV1().ConfigMaps("default")
	first := put(t, maps, "first")
	big := fmt.Sprintf(`{"metadata":{"generateName":"big-"},"data":{"k":%q}}`, strings.Repeat("x", 900<<10))
	harness.Eventually(t, "writes are refused", answers(t, c, "POST", defaultMaps, big, 503, "out of space"))
	harness.Eventually(t, "old revisions are gone",
		answers(t, c, "GET", defaultMaps+"?resourceVersionMatch=Exact&resourceVersion="+first.ResourceVersion, "", 410, "Expired"))

	// Deleting needs no space. Then the operator defragments and clears the alarm.
	harness.Must(t, maps.DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	etcd := etcdClient(t, c)
	harness.Eventually(t, "writes succeed again", func() error {
		_, err := etcd.Defragment(t.Context(), c.Etcd.URL)
		harness.Must(t, err)
		_, err = etcd.AlarmDisarm(t.Context(), &clientv3.AlarmMember{})
		harness.Must(t, err)
		return answers(t, c, "POST", defaultMaps, big, 201, "big-")()
	})
}

func TestAnUnreadableObjectIsAnErrorThatNamesItsKey(t *testing.T) {
	t.Parallel()
	c := harness.Start(t)
	etcd, key := etcdClient(t, c), "/registry/configmaps/default/damaged"
	_, err := etcd.Put(t.Context(), key, "k8s\x00\xff\xff")
	harness.Must(t, err)
	harness.Must(t, answers(t, c, "GET", defaultMaps+"/damaged", "", 500, key)())
	harness.Must(t, answers(t, c, "GET", defaultMaps, "", 500, key)())
	put(t, c.Client(t).CoreV1().ConfigMaps("default"), "sound")

	_, err = etcd.Delete(t.Context(), key)
	harness.Must(t, err)
	harness.Eventually(t, "watches work again", answers(t, c, "GET", defaultMaps+"?watch=1&timeoutSeconds=1", "", 200, "sound"))
}

func TestAWatcherThatReadsNothingIsDroppedAndHoldsNobodyUp(t *testing.T) {
	t.Parallel()
	c := startCapped(t, "--watch-history-mib=4")
	maps := c.Client(t).CoreV1().ConfigMaps("default")
	start := put(t, maps, "busy").ResourceVersion
	client, err := rest.HTTPClientFor(c.Config())
	harness.Must(t, err)
	stalled, err := client.Get(c.URL + defaultMaps + "?watch=1&timeoutSeconds=80&resourceVersion=" + start)
	harness.Must(t, err)
	defer stalled.Body.Close()
	lively, err := maps.Watch(t.Context(), metav1.ListOptions{ResourceVersion: start})
	harness.Must(t, err)
	defer lively.Stop()

	for i := range 40 {
		_, err := setKey(t.Context(), maps, "busy", "k", strconv.Itoa(i)+strings.Repeat("x", 500<<10))
		harness.Must(t, err)
		if event := nextEvent(t, lively); event.Type != watch.Modified {
			t.Fatalf("change %d: the lively watcher got %s", i, event.Type)
		}
	}
	all, err := io.ReadAll(stalled.Body)
	harness.Must(t, err)
	if last := string(all[max(0, len(all)-400):]); !strings.Contains(last, `"type":"ERROR"`) || !strings.Contains(last, `"code":410`) {
		t.Errorf("the stalled watch ends in %s", last)
	}
}

func TestStoppingEndsWatchesCleanlyAndLosesNothing(t *testing.T) {
	t.Parallel()
	c := harness.Start(t, "--shutdown-delay-duration=1s")
	maps := c.Client(t).CoreV1().ConfigMaps("default")
	old := put(t, maps, "old")
	client, err := rest.HTTPClientFor(c.Config())
	harness.Must(t, err)
	watching, err := client.Get(c.URL + defaultMaps + "?watch=1")
	harness.Must(t, err)
	defer watching.Body.Close()
	put(t, maps, "new")

	c.Signal(syscall.SIGTERM)
	harness.Eventually(t, "it reports that it is stopping", answers(t, c, "GET", "/readyz", "", http.StatusInternalServerError, "[-]shutdown"))
	if events, err := io.ReadAll(watching.Body); err != nil || strings.Count(string(events), `"ADDED"`) != 2 {
		t.Errorf("the watch ended with %v after %s", err, events)
	}
	if code := c.Wait(t); code != 0 {
		t.Errorf("exit code %d", code)
	}

	c.Start(t)
	list, err := maps.List(t.Context(), metav1.ListOptions{})
	if harness.Must(t, err); len(list.Items) != 2 {
		t.Errorf("%d objects are left of 2", len(list.Items))
	}
	// The new process has no history of so small a resource, and must say so rather than skip the second create.
	w, err := maps.Watch(t.Context(), metav1.ListOptions{ResourceVersion: old.ResourceVersion})
	harness.Must(t, err)
	defer w.Stop()
	if event := nextEvent(t, w); !apierrors.IsResourceExpired(apierrors.FromObject(event.Object)) {
		t.Errorf("a watch from before the restart got %v", event)
	}
}

func TestEventsAreWatchedFromEtcdAndExpire(t *testing.T) {
	t.Parallel()
	c := harness.Start(t, "--event-ttl=2s")
	client := c.Client(t)
	w, err := client.EventsV1().Events("default").Watch(t.Context(), metav1.ListOptions{FieldSelector: "regarding.name=web"})
	harness.Must(t, err)
	defer w.Stop()
	for _, about := range []string{"other", "web"} {
		_, err := client.CoreV1().Events("default").Create(t.Context(), &corev1.Event{
			ObjectMeta: metav1.ObjectMeta{Name: about}, InvolvedObject: corev1.ObjectReference{Namespace: "default", Name: about},
		}, metav1.CreateOptions{})
		harness.Must(t, err)
	}
	for _, want := range []watch.EventType{watch.Added, watch.Deleted} {
		if event := nextEvent(t, w); event.Type != want || event.Object.(metav1.Object).GetName() != "web" {
			t.Fatalf("got %v, want web %s", event, want)
		}
	}
}
