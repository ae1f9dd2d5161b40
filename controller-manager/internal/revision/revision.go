// Package revision keeps the history of pod templates that StatefulSets and DaemonSets store as
// ControllerRevisions.
//
// Revisions survive a swap with upstream's controller-manager in both directions: one is found by its
// template and keeps the name and hash that it has, and a new one has the very bytes that upstream
// would write, because upstream and `kubectl rollout undo` compare bytes.
package revision

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"hash/fnv"
	"maps"
	"slices"
	"strconv"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/rand"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// Hash names some content. Collisions is the owner's status.collisionCount.
func Hash(content []byte, collisions *int32) string {
	hash := fnv.New32()
	hash.Write(content)
	if collisions != nil {
		hash.Write([]byte(strconv.Itoa(int(*collisions))))
	}
	return rand.SafeEncodeString(strconv.FormatUint(uint64(hash.Sum32()), 10))
}

// Name joins an owner's name and a hash into a name that is not too long.
func Name(owner, hash string) string { return owner[:min(len(owner), 223)] + "-" + hash }

// Collided returns a collision count raised by one.
func Collided(count *int32) *int32 {
	if count == nil {
		return new(int32(1))
	}
	return new(*count + 1)
}

// patch is the data of a revision: a strategic merge patch that puts the template back.
type patch[T any] struct {
	Spec struct {
		Template T `json:"template"`
	} `json:"spec"`
}

// Encode returns a revision's data. Going through a map sorts the keys, as upstream's does.
func Encode(template *corev1.PodTemplateSpec) ([]byte, error) {
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(template)
	if err != nil {
		return nil, err
	}
	fields["$patch"] = "replace"
	var data patch[map[string]any]
	data.Spec.Template = fields
	return json.Marshal(data)
}

// Template returns the template that a revision holds.
func Template(revision *appsv1.ControllerRevision) (*corev1.PodTemplateSpec, error) {
	var data patch[*corev1.PodTemplateSpec]
	err := json.Unmarshal(revision.Data.Raw, &data)
	if err == nil && data.Spec.Template == nil {
		err = errors.New("it has no spec.template")
	}
	if err != nil {
		return nil, fmt.Errorf("reading ControllerRevision %s: %w", revision.Name, err)
	}
	return data.Spec.Template, nil
}

// Owner is what a history needs to know of a StatefulSet or DaemonSet.
type Owner struct {
	api.Object
	Selector   *metav1.LabelSelector
	Template   *corev1.PodTemplateSpec
	Collisions *int32
	// HashLabel is the label in which a revision carries its hash.
	HashLabel string
}

// History is an owner's revisions.
type History struct {
	// All is sorted, oldest first.
	All []*appsv1.ControllerRevision
	// Latest holds the owner's template. It is nil when the plan must first write something, or failed.
	Latest *appsv1.ControllerRevision
	// Collided asks the caller to raise the owner's collision count.
	Collided bool
}

// Sync plans the writes that make the owner's template its newest revision.
func Sync(p *loop.Plan, revisions workload.Children[*appsv1.ControllerRevision], owner Owner) (h History) {
	all, settled := revisions.Claim(p, owner.Object, owner.Selector, nil)
	if !settled {
		return h
	}
	data, err := Encode(owner.Template)
	if err != nil {
		p.Fail(fmt.Errorf("encoding the pod template: %w", err))
		return h
	}
	slices.SortStableFunc(all, func(a, b *appsv1.ControllerRevision) int { return cmp.Compare(a.Revision, b.Revision) })
	h.All = all
	next := int64(1)
	if len(all) > 0 {
		next = all[len(all)-1].Revision + 1
	}
	for _, revision := range slices.Backward(all) {
		if !holds(revision, data, owner.Template) {
			continue
		}
		if revision.Revision == next-1 {
			h.Latest = revision
		} else {
			again := *revision
			again.Revision = next
			p.Update(revision, &again)
		}
		return h
	}

	hash := Hash(data, owner.Collisions)
	name := Name(owner.GetName(), hash)
	if h.Collided = revisions.Get(owner.GetNamespace(), name) != nil; h.Collided || owner.GetDeletionTimestamp() != nil {
		return h
	}
	labels := map[string]string{}
	maps.Copy(labels, owner.Template.Labels)
	labels[owner.HashLabel] = hash
	p.Create(&appsv1.ControllerRevision{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: owner.GetNamespace(), Name: name, OwnerReferences: api.ControlledBy(owner.Object),
			Labels: labels, Annotations: owner.GetAnnotations(),
		},
		Data: runtime.RawExtension{Raw: data}, Revision: next,
	})
	return h
}

func holds(revision *appsv1.ControllerRevision, data []byte, template *corev1.PodTemplateSpec) bool {
	if bytes.Equal(revision.Data.Raw, data) {
		return true
	}
	stored, err := Template(revision) // older releases spell the same template differently
	return err == nil && equality.Semantic.DeepEqual(stored, template)
}

// Prune deletes the oldest of the revisions that nothing uses, until limit of them are left.
func (h History) Prune(p *loop.Plan, limit *int32, used func(*appsv1.ControllerRevision) bool) {
	if limit == nil || *limit < 0 || len(h.All) <= int(*limit) {
		return
	}
	idle := workload.Where(h.All, func(r *appsv1.ControllerRevision) bool {
		return r != h.Latest && r.DeletionTimestamp == nil && !used(r)
	})
	for _, revision := range idle[:max(len(idle)-int(*limit), 0)] {
		p.Delete(revision, loop.Unchanged)
	}
}
