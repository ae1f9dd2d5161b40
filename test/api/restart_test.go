package api

import (
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"kermo.dev/test/internal/harness"
)

// putLarge makes ConfigMaps a resource whose watches are worth resuming, and returns the revision.
func putLarge(t *testing.T, maps typedcorev1.ConfigMapInterface, name string) string {
	large := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: map[string]string{"filler": strings.Repeat("x", 900_000)}}
	created, err := maps.Create(t.Context(), large, metav1.CreateOptions{})
	harness.Must(t, err)
	return created.ResourceVersion
}

// eventsUntil describes what a watch gives before the object "end", or returns its error.
func eventsUntil(t *testing.T, maps typedcorev1.ConfigMapInterface, after, selector string) (seen []string, err error) {
	w, err := maps.Watch(t.Context(), metav1.ListOptions{ResourceVersion: after, LabelSelector: selector})
	harness.Must(t, err)
	defer w.Stop()
	for {
		event := nextEvent(t, w)
		if event.Type == watch.Error {
			return seen, apierrors.FromObject(event.Object)
		}
		obj := event.Object.(*corev1.ConfigMap)
		if obj.Name == "end" {
			return seen, nil
		}
		seen = append(seen, fmt.Sprint(event.Type, " ", obj.Name, " ", obj.ResourceVersion, obj.Labels))
	}
}

func TestWatchesResumeAcrossARestart(t *testing.T) {
	t.Parallel()
	c := harness.Start(t)
	maps := c.Client(t).CoreV1().ConfigMaps("default")
	label := func(name, tier string) string {
		patched, err := maps.Patch(t.Context(), name, types.MergePatchType, fmt.Appendf(nil, `{"metadata":{"labels":{"tier":%q}}}`, tier), metav1.PatchOptions{})
		harness.Must(t, err)
		return patched.ResourceVersion
	}
	revisions := []string{putLarge(t, maps, "large"), put(t, maps, "a").ResourceVersion, label("a", "web"), put(t, maps, "b").ResourceVersion, label("b", "web"), label("a", "db")}
	harness.Must(t, maps.Delete(t.Context(), "b", metav1.DeleteOptions{}))
	put(t, maps, "end")
	label("end", "web")
	slices.Reverse(revisions) // so that each reaches further back than the history does
	record := func() (all [][]string) {
		for _, after := range revisions {
			for _, selector := range []string{"", "tier=web"} {
				seen, err := eventsUntil(t, maps, after, selector)
				harness.Must(t, err)
				all = append(all, seen)
			}
		}
		return all
	}
	before := record()
	if oldest := before[len(before)-2:]; len(oldest[0]) != 6 || len(oldest[1]) != 4 {
		t.Fatalf("before the restart the watches gave %q", oldest)
	}

	c.Restart(t)
	if after := record(); !slices.EqualFunc(before, after, slices.Equal) {
		t.Errorf("the watches gave\n%q\nand after the restart\n%q", before, after)
	}
	w, err := maps.Watch(t.Context(), metav1.ListOptions{ResourceVersion: revisions[0], FieldSelector: "metadata.name=b"})
	harness.Must(t, err)
	defer w.Stop()
	put(t, maps, "b")
	if first, second := nextEvent(t, w), nextEvent(t, w); first.Type != watch.Deleted || second.Type != watch.Added {
		t.Errorf("a watch across the restart gave %s and %s", first.Type, second.Type)
	}
}

func TestAWatchThatCannotResumeAcrossARestartIsTold(t *testing.T) {
	t.Parallel()
	for _, cause := range []string{"compaction", "size"} {
		t.Run(cause, func(t *testing.T) {
			t.Parallel()
			c := harness.Start(t, "--watch-history-mib=4")
			maps := c.Client(t).CoreV1().ConfigMaps("default")
			old := put(t, maps, "old").ResourceVersion
			put(t, maps, "next")
			recent := putLarge(t, maps, "large")
			if cause == "size" {
				putLarge(t, maps, "larger")
				recent = putLarge(t, maps, "largest")
			} else {
				revision, err := strconv.ParseInt(recent, 10, 64)
				harness.Must(t, err)
				_, err = etcdClient(t, c).Compact(t.Context(), revision)
				harness.Must(t, err)
			}
			put(t, maps, "last")
			put(t, maps, "end")

			c.Restart(t)
			if seen, err := eventsUntil(t, maps, old, ""); len(seen) > 0 || !apierrors.IsResourceExpired(err) {
				t.Errorf("the older watch gave %q, %v", seen, err)
			}
			if seen, err := eventsUntil(t, maps, recent, ""); len(seen) != 1 || err != nil {
				t.Errorf("the recent watch gave %q, %v", seen, err)
			}
		})
	}
}

func TestARestartLoadsAResourceOfManyPages(t *testing.T) {
	t.Parallel()
	loadsManyPages(t, harness.Start(t))
}

func loadsManyPages(t *testing.T, c *harness.Cluster) {
	const small, large = 2500, 12
	maps := c.Client(t).CoreV1().ConfigMaps("default")
	var filling errgroup.Group
	filling.SetLimit(16)
	for i := range small {
		filling.Go(func() error {
			_, err := maps.Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("small-", i)}}, metav1.CreateOptions{})
			return err
		})
	}
	harness.Must(t, filling.Wait())
	for i := range large {
		putLarge(t, maps, fmt.Sprint("very-large-", i))
	}
	before, err := maps.List(t.Context(), metav1.ListOptions{})
	harness.Must(t, err)

	c.Restart(t)
	after, err := maps.List(t.Context(), metav1.ListOptions{ResourceVersion: "0"})
	harness.Must(t, err)
	if len(after.Items) != small+large || !reflect.DeepEqual(before.Items, after.Items) {
		t.Errorf("the cache holds other objects: %d, of %d", len(after.Items), small+large)
	}
	w, err := maps.Watch(t.Context(), metav1.ListOptions{ResourceVersion: after.ResourceVersion})
	harness.Must(t, err)
	defer w.Stop()
	put(t, maps, "next")
	if event := nextEvent(t, w); event.Type != watch.Added || event.Object.(*corev1.ConfigMap).Name != "next" {
		t.Errorf("the watch from the list's revision gave %s %v", event.Type, event.Object)
	}
}
