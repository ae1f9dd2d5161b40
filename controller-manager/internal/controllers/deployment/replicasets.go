package deployment

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/revision"
	"kermo.dev/controller-manager/internal/workload"
)

// The annotations that kubectl and upstream's controller read.
const (
	revisionKey = "deployment.kubernetes.io/revision"
	historyKey  = "deployment.kubernetes.io/revision-history"
	desiredKey  = "deployment.kubernetes.io/desired-replicas"
	maxKey      = "deployment.kubernetes.io/max-replicas"
)

const longestHistory = 2000

// notInherited are the Deployment's annotations that its ReplicaSets do not get. `kubectl rollout undo`
// copies a ReplicaSet's annotations back, and old digests would then read as a change of configuration.
var notInherited = []string{corev1.LastAppliedConfigAnnotation, appsv1.DeprecatedRollbackTo, revisionKey, historyKey, desiredKey, maxKey, workload.ConfigDigests}

func number(obj metav1.Object, annotation string) int64 {
	n, _ := strconv.ParseInt(obj.GetAnnotations()[annotation], 10, 64)
	return n
}

func revisionOf(set *appsv1.ReplicaSet) int64 { return number(set, revisionKey) }

// currentAnnotations returns what the ReplicaSet with the Deployment's template should be annotated with.
func (r *rollout) currentAnnotations(set *appsv1.ReplicaSet) map[string]string {
	annotations := map[string]string{}
	maps.Copy(annotations, set.Annotations)
	for key, value := range r.d.Annotations {
		if !slices.Contains(notInherited, key) {
			annotations[key] = value
		}
	}
	var newest int64
	for _, old := range r.old {
		newest = max(newest, revisionOf(old))
	}
	if revisionOf(set) > newest {
		return annotations
	}
	if was := annotations[revisionKey]; was != "" { // a rollback
		history := strings.TrimPrefix(annotations[historyKey]+","+was, ",")
		for len(history) > longestHistory {
			_, history, _ = strings.Cut(history, ",")
		}
		annotations[historyKey] = history
	}
	annotations[revisionKey] = strconv.FormatInt(newest+1, 10)
	return annotations
}

// refreshCurrent makes the current ReplicaSet the newest revision, and reports whether that takes a write.
func (r *rollout) refreshCurrent() bool {
	next := *r.current
	next.Annotations, next.Spec.MinReadySeconds = r.currentAnnotations(r.current), r.d.Spec.MinReadySeconds
	r.Update(r.current, &next)
	return !maps.Equal(next.Annotations, r.current.Annotations) || next.Spec.MinReadySeconds != r.current.Spec.MinReadySeconds
}

// sized returns a copy of set with a size, and a record of the Deployment's size for proportional scaling.
func (r *rollout) sized(set *appsv1.ReplicaSet, size int32) *appsv1.ReplicaSet {
	next := *set
	next.Spec.Replicas, next.Annotations = &size, maps.Clone(set.Annotations)
	metav1.SetMetaDataAnnotation(&next.ObjectMeta, desiredKey, fmt.Sprint(r.replicas))
	metav1.SetMetaDataAnnotation(&next.ObjectMeta, maxKey, fmt.Sprint(r.replicas+r.surge))
	return &next
}

func (r *rollout) resize(set *appsv1.ReplicaSet, size int32) {
	r.Update(set, r.sized(set, size))
	r.noteScaling(set.Name, *set.Spec.Replicas, size)
}

func (r *rollout) noteScaling(name string, from, to int32) {
	if to > from {
		r.Note("ScalingReplicaSet", "Scaled up replica set %s from %d to %d", name, from, to)
	} else if to < from {
		r.Note("ScalingReplicaSet", "Scaled down replica set %s from %d to %d", name, from, to)
	}
}

func templateHash(d *appsv1.Deployment) (string, error) {
	content, err := d.Spec.Template.Marshal()
	return revision.Hash(content, d.Status.CollisionCount), err
}

// findCurrent returns the index of the ReplicaSet that was made from the Deployment's template, or -1.
// One whose template a webhook altered is known by its name. Were it taken for a collision, each
// replacement would be altered too, without end.
func findCurrent(d *appsv1.Deployment, sets []*appsv1.ReplicaSet) int {
	if i := slices.IndexFunc(sets, func(set *appsv1.ReplicaSet) bool { return sameTemplate(set.Spec.Template, d.Spec.Template) }); i >= 0 {
		return i
	}
	hash, err := templateHash(d)
	return slices.IndexFunc(sets, func(set *appsv1.ReplicaSet) bool { return err == nil && set.Name == revision.Name(d.Name, hash) })
}

func (c controller) create(r *rollout, size int32) {
	d := r.d
	hash, err := templateHash(d)
	if err != nil {
		r.Fail(fmt.Errorf("encoding the pod template: %w", err))
		return
	}
	name := revision.Name(d.Name, hash)
	if c.sets.Get(d.Namespace, name) != nil {
		next := *d
		next.Status.CollisionCount = revision.Collided(d.Status.CollisionCount)
		r.Status(d, &next)
		return
	}
	template := d.Spec.Template.DeepCopy()
	metav1.SetMetaDataLabel(&template.ObjectMeta, appsv1.DefaultDeploymentUniqueLabelKey, hash)
	set := &appsv1.ReplicaSet{
		ObjectMeta: metav1.ObjectMeta{Namespace: d.Namespace, Name: name, Labels: template.Labels, OwnerReferences: api.ControlledBy(d)},
		Spec: appsv1.ReplicaSetSpec{
			MinReadySeconds: d.Spec.MinReadySeconds, Template: *template,
			Selector: metav1.CloneSelectorAndAddLabel(d.Spec.Selector, appsv1.DefaultDeploymentUniqueLabelKey, hash),
		},
	}
	set.Annotations = r.currentAnnotations(set)
	r.Create(r.sized(set, size))
	r.noteScaling(name, 0, size)
}

// prune deletes the empty ReplicaSets beyond the history limit.
func (r *rollout) prune() {
	limit := r.d.Spec.RevisionHistoryLimit
	old := workload.Where(r.old, func(set *appsv1.ReplicaSet) bool { return set.DeletionTimestamp == nil })
	if limit == nil || len(old) <= int(*limit) {
		return
	}
	slices.SortStableFunc(old, func(a, b *appsv1.ReplicaSet) int { return cmp.Compare(revisionOf(a), revisionOf(b)) })
	for _, set := range old[:len(old)-int(*limit)] {
		if *set.Spec.Replicas == 0 && set.Status.Replicas == 0 && !busy(set) {
			r.Delete(set, loop.Unchanged)
		}
	}
}
