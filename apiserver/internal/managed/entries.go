package managed

import (
	"cmp"
	"reflect"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/structured-merge-diff/v6/fieldpath"

	"kermo.dev/apiserver/internal/apischema"
)

const (
	fieldsType = "FieldsV1"
	// maxUpdaters is the number of Update entries beyond which the oldest are merged.
	maxUpdaters = 10
)

// unowned lists the fields that never have an owner.
var unowned = [][]string{
	{"apiVersion"}, {"kind"},
	{"metadata", "name"}, {"metadata", "namespace"}, {"metadata", "creationTimestamp"},
	{"metadata", "selfLink"}, {"metadata", "uid"}, {"metadata", "generation"},
	{"metadata", "managedFields"}, {"metadata", "resourceVersion"},
}

// updateTyped is the fast path of Update. It returns false, having changed
// nothing, in the rare cases that it leaves to the stock field manager: a client
// that edits the entries itself, entries of another version, too many of them,
// and changed lists with duplicate keys.
func (t *Tracker) updateTyped(live, updated runtime.Object, manager string) bool {
	before, ok := live.(metav1.Object)
	if !ok {
		return false
	}
	after := updated.(metav1.Object)
	entries := before.GetManagedFields()
	if sent := after.GetManagedFields(); sent != nil && t.config.Subresource == "" && !sameEntries(entries, sent, true) {
		return false
	}
	if len(entries) == 0 && before.GetUID() != "" {
		after.SetManagedFields(nil) // an object that is not tracked stays so until it is applied
		return true
	}

	var d differ
	shape := apischema.ShapeOf(reflect.TypeOf(live))
	changes := d.members(shape, reflect.ValueOf(live).Elem(), reflect.ValueOf(updated).Elem())
	if d.ambiguous {
		return false
	}
	for _, paths := range [][][]string{unowned, t.config.Ignored} {
		for _, path := range paths {
			changes = without(changes, path)
		}
	}
	if t.config.Only != nil {
		changes = within(changes, t.config.Only)
	}
	entries, ok = t.reassign(entries, changes, cmp.Or(manager, "unknown"))
	if ok {
		after.SetManagedFields(entries)
	}
	return ok
}

// reassign takes the changed fields from their owners and gives those that
// still exist to manager.
func (t *Tracker) reassign(entries []metav1.ManagedFieldsEntry, changes []change, manager string) ([]metav1.ManagedFieldsEntry, bool) {
	own := metav1.ManagedFieldsEntry{
		Manager: manager, Operation: metav1.ManagedFieldsOperationUpdate, APIVersion: t.apiVersion,
		FieldsType: fieldsType, Subresource: t.config.Subresource,
	}
	gains := setsAny(changes)
	if gains && !slices.ContainsFunc(entries, func(e metav1.ManagedFieldsEntry) bool { return sameOwner(e, own) }) {
		own.FieldsV1 = metav1.NewFieldsV1(emptySet)
		entries = append(slices.Clip(entries), own)
	}
	var result []metav1.ManagedFieldsEntry
	updaters := 0
	for _, entry := range entries {
		if entry.APIVersion != t.apiVersion || entry.FieldsType != fieldsType || entry.FieldsV1 == nil {
			return nil, false
		}
		gaining := gains && sameOwner(entry, own)
		old := entry.FieldsV1.GetRawString()
		set, ok := editSet(old, changes, gaining)
		if !ok {
			return nil, false
		}
		if set == emptySet {
			continue
		}
		if set != old {
			entry.FieldsV1 = metav1.NewFieldsV1(set)
		}
		if gaining {
			entry.Time = &metav1.Time{Time: time.Now().UTC().Truncate(time.Second)}
		}
		if entry.Operation != metav1.ManagedFieldsOperationApply {
			updaters++
		}
		result = append(result, entry)
	}
	slices.SortFunc(result, func(a, b metav1.ManagedFieldsEntry) int {
		return cmp.Or(cmp.Compare(a.Operation, b.Operation), cmp.Compare(seconds(a.Time), seconds(b.Time)),
			cmp.Compare(a.Manager, b.Manager), cmp.Compare(a.Subresource, b.Subresource))
	})
	return result, updaters <= maxUpdaters
}

// SameButForTimes reports whether two lists of entries give the same fields to
// the same owners. A write that differs from the stored object in no more than
// these times changes nothing, and should keep the stored entries.
func SameButForTimes(a, b []metav1.ManagedFieldsEntry) bool {
	return sameEntries(a, b, false)
}

func sameEntries(a, b []metav1.ManagedFieldsEntry, withTimes bool) bool {
	if len(a) != len(b) {
		return false
	}
	for _, x := range a {
		i := slices.IndexFunc(b, func(y metav1.ManagedFieldsEntry) bool { return sameOwner(x, y) })
		if i < 0 || x.FieldsType != b[i].FieldsType || !sameFields(x.FieldsV1, b[i].FieldsV1) ||
			withTimes && seconds(x.Time) != seconds(b[i].Time) {
			return false
		}
	}
	return true
}

func sameOwner(a, b metav1.ManagedFieldsEntry) bool {
	return a.Manager == b.Manager && a.Operation == b.Operation && a.APIVersion == b.APIVersion && a.Subresource == b.Subresource
}

// sameFields sees through a client's own order and spacing of the JSON.
func sameFields(a, b *metav1.FieldsV1) bool {
	if a == nil || b == nil {
		return a == b
	}
	if a.Equal(*b) {
		return true
	}
	var x, y fieldpath.Set
	return x.FromJSON(a.GetRawReader()) == nil && y.FromJSON(b.GetRawReader()) == nil && x.Equals(&y)
}

func seconds(t *metav1.Time) int64 {
	if t == nil {
		return 0
	}
	return t.Unix()
}
