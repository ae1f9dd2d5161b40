package api

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"kermo.dev/test/internal/harness"
)

var secondServer = harness.Shared(func(t testing.TB) *harness.APIServer { return shared(t).StartAPIServer(t, harness.Default) })

// bothServers returns the ConfigMaps of a new namespace through two apiservers, as protobuf and as JSON.
func bothServers(t *testing.T, namespace string) [2]typedcorev1.ConfigMapInterface {
	var clients [2]kubernetes.Interface
	for i, server := range []*harness.APIServer{shared(t).APIServer, secondServer(t)} {
		config := server.Config()
		config.ContentType = []string{"application/vnd.kubernetes.protobuf", "application/json"}[i]
		clients[i] = harness.Clientset(t, config)
	}
	newNamespace(t, clients[0], namespace)
	return [2]typedcorev1.ConfigMapInterface{clients[0].CoreV1().ConfigMaps(namespace), clients[1].CoreV1().ConfigMaps(namespace)}
}

func setKey(ctx context.Context, maps typedcorev1.ConfigMapInterface, name, key, value string) (*corev1.ConfigMap, error) {
	return maps.Patch(ctx, name, types.MergePatchType, fmt.Appendf(nil, `{"data":{%q:%q}}`, key, value), metav1.PatchOptions{})
}

func nextEvent(t *testing.T, w watch.Interface) watch.Event {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), harness.Patience)
	defer cancel()
	select {
	case event, open := <-w.ResultChan():
		if !open {
			t.Fatal("the watch ended")
		}
		return event
	case <-ctx.Done():
		t.Fatal("no event came")
		panic("unreachable")
	}
}

func TestEachServerSeesTheOthersWritesAtOnce(t *testing.T) {
	servers, ctx := bothServers(t, "at-once"), t.Context()
	for i := range 60 {
		writer, other, name := servers[i%2], servers[1-i%2], fmt.Sprint("m", i)
		put(t, writer, name)
		// The other's cache may lag, but neither "not found" nor "no change" may rest on it.
		if _, err := setKey(ctx, other, name, "k", "first"); err != nil {
			t.Fatalf("round %d: patching a new object: %v", i, err)
		}
		_, err := setKey(ctx, writer, name, "k", "second")
		harness.Must(t, err)
		restored, err := setKey(ctx, other, name, "k", "first")
		harness.Must(t, err)
		list, err := writer.List(ctx, metav1.ListOptions{})
		harness.Must(t, err)
		if len(list.Items) != 1 || list.Items[0].Data["k"] != "first" || list.Items[0].ResourceVersion != restored.ResourceVersion {
			t.Fatalf("round %d: after a write at revision %s the list is %v", i, restored.ResourceVersion, list.Items)
		}
		harness.Must(t, other.Delete(ctx, name, metav1.DeleteOptions{}))
		if _, err := writer.Get(ctx, name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			t.Fatalf("round %d: getting a deleted object: %v", i, err)
		}
	}
}

func TestRacingPatchesAllSucceedAndEveryWatcherSeesEachOnce(t *testing.T) {
	const writers, each = 8, 10
	servers, ctx := bothServers(t, "racing"), t.Context()
	start := put(t, servers[0], "contended").ResourceVersion
	var group errgroup.Group
	for writer := range writers {
		group.Go(func() (err error) {
			for i := 0; i < each && err == nil; i++ {
				_, err = setKey(ctx, servers[writer%2], "contended", fmt.Sprint(writer, "-", i), "v")
			}
			return err
		})
	}
	// The watch hops between the servers while the writes go on.
	for seen, version := 0, start; seen < writers*each; {
		w, err := servers[seen/5%2].Watch(ctx, metav1.ListOptions{ResourceVersion: version})
		harness.Must(t, err)
		for range 5 {
			event := nextEvent(t, w)
			seen++
			changed, ok := event.Object.(*corev1.ConfigMap)
			if !ok || len(changed.Data) != seen {
				t.Fatalf("event %d is %v", seen, event)
			}
			version = changed.ResourceVersion
		}
		w.Stop()
	}
	harness.Must(t, group.Wait())
}

func TestPagesShowOneSnapshotOnEitherServer(t *testing.T) {
	servers, ctx := bothServers(t, "pages"), t.Context()
	var want, got []string
	for i := range 12 {
		want = append(want, put(t, servers[0], fmt.Sprint("m", 10+i)).Name)
	}
	options := metav1.ListOptions{Limit: 3}
	for page := 0; page == 0 || options.Continue != ""; page++ {
		list, err := servers[page/2%2].List(ctx, options)
		harness.Must(t, err)
		for _, item := range list.Items {
			got = append(got, item.Name)
		}
		options.Continue = list.Continue
		harness.Must(t, servers[0].Delete(ctx, want[len(want)-1-page], metav1.DeleteOptions{}))
		put(t, servers[0], fmt.Sprint("z", page))
	}
	if !slices.Equal(got, want) {
		t.Errorf("the pages hold %v, want %v", got, want)
	}
}

func TestResumingFromAnInitialEventLosesNothing(t *testing.T) {
	maps, ctx := bothServers(t, "resume")[0], t.Context()
	for _, name := range []string{"c", "a", "d", "b"} { // key order is not the order of revisions
		put(t, maps, name)
	}
	seen, version := map[string]bool{}, ""
	for range 4 {
		w, err := maps.Watch(ctx, metav1.ListOptions{ResourceVersion: version})
		harness.Must(t, err)
		first := nextEvent(t, w).Object.(*corev1.ConfigMap)
		w.Stop()
		seen[first.Name], version = true, first.ResourceVersion
	}
	if len(seen) != 4 {
		t.Errorf("the client saw only %v", seen)
	}
}

func TestAnIdleWatchGetsABookmarkBeforeItEnds(t *testing.T) {
	t.Parallel()
	maps := bothServers(t, "bookmark")[0]
	start := put(t, maps, "quiet").ResourceVersion
	w, err := maps.Watch(t.Context(), metav1.ListOptions{
		ResourceVersion: start, FieldSelector: "metadata.name=quiet", AllowWatchBookmarks: true, TimeoutSeconds: new(int64(5)),
	})
	harness.Must(t, err)
	defer w.Stop()
	other, _ := strconv.Atoi(put(t, maps, "other").ResourceVersion)
	event := nextEvent(t, w)
	if at, _ := strconv.Atoi(event.Object.(*corev1.ConfigMap).ResourceVersion); event.Type != watch.Bookmark || at < other {
		t.Errorf("got %s at revision %d, want a bookmark at %d or later", event.Type, at, other)
	}
}

func TestAWriteThatDefaultingUndoesMakesNoRevisionAndNoEvent(t *testing.T) {
	cluster := shared(t)
	namespace := newNamespace(t, cluster.Client(t), "undone")
	templates, ctx := cluster.Client(t).CoreV1().PodTemplates(namespace), t.Context()
	bare := &corev1.PodTemplate{ObjectMeta: metav1.ObjectMeta{Name: "bare"}}
	bare.Template.Spec.Containers = []corev1.Container{{Name: "c", Image: "i"}}
	created, err := templates.Create(ctx, bare, metav1.CreateOptions{})
	harness.Must(t, err)
	w, err := templates.Watch(ctx, metav1.ListOptions{ResourceVersion: created.ResourceVersion})
	harness.Must(t, err)
	defer w.Stop()

	updated, err := templates.Update(ctx, bare, metav1.UpdateOptions{})
	harness.Must(t, err)
	patched, err := templates.Patch(ctx, "bare", types.MergePatchType, []byte(`{"template":{"spec":{"dnsPolicy":null}}}`), metav1.PatchOptions{})
	harness.Must(t, err)
	if created.Template.Spec.DNSPolicy == "" || updated.ResourceVersion != created.ResourceVersion || patched.ResourceVersion != created.ResourceVersion {
		t.Errorf("%+v went to the versions %s and %s", created, updated.ResourceVersion, patched.ResourceVersion)
	}
	harness.Must(t, templates.Delete(ctx, "bare", metav1.DeleteOptions{}))
	if event := nextEvent(t, w); event.Type != watch.Deleted {
		t.Errorf("a %s event came before the deletion", event.Type)
	}
}
