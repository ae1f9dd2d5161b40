package custom

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	"k8s.io/apiextensions-apiserver/pkg/apis/apiextensions"
	crdv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"kermo.dev/apiserver/internal/rest"
)

const (
	passTimeout = time.Minute
	// createGrace lets a create end that began before its apiserver learnt of the deletion.
	createGrace = 500 * time.Millisecond
	maxPause    = 5 * time.Second
)

// statusWrite has upstream's manager name, which owns the same fields there.
var statusWrite = rest.WriteOptions{Subresource: "status", Manager: "kube-apiserver"}

// Run accepts names and carries out deletions until ctx ends. Every apiserver
// does so; their writes agree.
func (ds *Definitions) Run(ctx context.Context) {
	var loops sync.WaitGroup
	loops.Go(func() { ds.loop(ctx, ds.namesChanged, ds.acceptNames) })
	firstSeen := map[types.UID]time.Time{}
	ds.loop(ctx, ds.deletionsChanged, func(ctx context.Context) (bool, error) { return ds.finalize(ctx, firstSeen) })
	loops.Wait()
}

// loop runs pass after each change, and ever less often while it is not done.
func (ds *Definitions) loop(ctx context.Context, changed <-chan struct{}, pass func(context.Context) (done bool, err error)) {
	pause := createGrace
	for ds.client.Await(ctx) {
		passCtx, cancel := context.WithTimeout(ctx, passTimeout)
		done, err := pass(passCtx)
		cancel()
		if err != nil && ctx.Err() == nil {
			ds.log.Warn("keeping the CustomResourceDefinitions failed; trying again", zap.Error(err))
		}
		var again <-chan time.Time
		if !done || err != nil {
			again = time.After(pause)
		}
		select {
		case <-ctx.Done():
			return
		case <-changed:
			pause = createGrace
		case <-again:
			pause = min(pause*3/2, maxPause)
		}
	}
}

// oldestFirst is the order in which names are handed out, the same on every apiserver.
func (ds *Definitions) oldestFirst() []definition {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	return slices.SortedFunc(maps.Values(ds.byName), func(a, b definition) int {
		return cmp.Or(a.outline.CreationTimestamp.Compare(b.outline.CreationTimestamp.Time), cmp.Compare(a.outline.Name, b.outline.Name))
	})
}

func (ds *Definitions) acceptNames(ctx context.Context) (bool, error) {
	var errs []error
	all := ds.oldestFirst()
	for i, d := range all {
		taken, decided := ds.takenFrom(d.outline, all), d.outline.DeepCopy()
		if decideStatus(decided, taken); equality.Semantic.DeepEqual(decided.Status, d.outline.Status) {
			continue
		}
		stored, err := ds.client.Update(ctx, "", decided.Name, statusWrite, func(stored *crd) error {
			decideStatus(stored, taken)
			return nil
		})
		if err == nil {
			all[i].outline = outlineOf(stored)
			err = ds.CatchUp(ctx) // or the next pass could hand the same names out again
		}
		if err != nil && !apierrors.IsNotFound(err) {
			errs = append(errs, fmt.Errorf("accepting the names of %s: %w", decided.Name, err))
		}
	}
	return true, errors.Join(errs...)
}

func (ds *Definitions) takenFrom(d *crd, all []definition) takenNames {
	taken := takenNames{sets.New[string](), sets.New[string]()}
	for _, other := range all {
		if other.outline.Spec.Group == d.Spec.Group && other.outline.Name != d.Name {
			taken.add(other.outline.Status.AcceptedNames)
		}
	}
	for _, k := range ds.builtin {
		if k.GroupVersion.Group == d.Spec.Group {
			taken.add(crdv1.CustomResourceDefinitionNames{Plural: k.Plural, Singular: k.Singular, ShortNames: k.ShortNames, Kind: k.Kind, ListKind: k.ListKind})
		}
	}
	return taken
}

// finalize deletes the objects of deleted definitions, and lets go of those that have none left.
func (ds *Definitions) finalize(ctx context.Context, firstSeen map[types.UID]time.Time) (bool, error) {
	var errs []error
	previous := maps.Clone(firstSeen)
	clear(firstSeen)
	for _, d := range ds.oldestFirst() {
		if d.outline.DeletionTimestamp == nil || !apihelpers.CRDHasFinalizer(d.outline, apiextensions.CustomResourceCleanupFinalizer) {
			continue
		}
		since := cmp.Or(previous[d.outline.UID], time.Now())
		firstSeen[d.outline.UID] = since
		settled := time.Since(since) >= createGrace
		found, err := ds.deleteObjects(ctx, d)
		if err == nil && settled {
			err = ds.reportDeletion(ctx, d.outline, found)
		}
		if err != nil && !apierrors.IsNotFound(err) {
			errs = append(errs, fmt.Errorf("deleting %s: %w", d.outline.Name, err))
		}
	}
	return len(firstSeen) == 0, errors.Join(errs...)
}

// deleteObjects returns the objects that there still were.
func (ds *Definitions) deleteObjects(ctx context.Context, d definition) ([]rest.Object, error) {
	if d.serving == nil {
		return nil, nil
	}
	kind := ds.registry.Find(d.serving.resources[0])
	if kind == nil {
		return nil, errors.New("the definition has just changed")
	}
	objects, err := kind.Client().List(ctx, "", nil)
	for _, obj := range objects {
		if obj.GetDeletionTimestamp() != nil {
			continue
		}
		options := metav1.NewPreconditionDeleteOptions(string(obj.GetUID()))
		if err := kind.Client().Delete(ctx, obj.GetNamespace(), obj.GetName(), *options); err != nil && !apierrors.IsNotFound(err) {
			return nil, err
		}
	}
	return objects, err
}

func (ds *Definitions) reportDeletion(ctx context.Context, outline *crd, remaining []rest.Object) error {
	state := condition(crdv1.Terminating, false, "InstanceDeletionCompleted", "all its objects are gone")
	if len(remaining) > 0 {
		first := remaining[0]
		state = condition(crdv1.Terminating, true, "InstanceDeletionInProgress", fmt.Sprintf("waiting for its objects, such as %q in namespace %q with the finalizers %v",
			first.GetName(), first.GetNamespace(), first.GetFinalizers()))
		if apihelpers.IsCRDConditionEquivalent(apihelpers.FindCRDCondition(outline, state.Type), &state) {
			return nil
		}
	}
	_, err := ds.client.Update(ctx, "", outline.Name, rest.WriteOptions{Unchecked: true}, func(d *crd) error {
		if d.UID == outline.UID {
			apihelpers.SetCRDCondition(d, state)
			if len(remaining) == 0 {
				apihelpers.CRDRemoveFinalizer(d, apiextensions.CustomResourceCleanupFinalizer)
			}
		}
		return nil
	})
	return err
}
