package api

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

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
