package managed

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/managedfields"
)

// Replicas carries the ownership of a parent's replica count to its scale
// subresource and back. Between the two calls, track the write to the Scale with
// a Tracker for autoscaling/v1 Scale whose Subresource is "scale".
type Replicas struct {
	// Version is the parent's version at this endpoint.
	Version schema.GroupVersion
	// Paths gives the path of the count for every apiVersion of the parent. It
	// is empty for a version that has none.
	Paths map[string][]string
}

// ToScale returns the managed fields of the Scale of a parent with the given ones.
func (r Replicas) ToScale(parent []metav1.ManagedFieldsEntry) ([]metav1.ManagedFieldsEntry, error) {
	return r.handler(parent).ToSubresource()
}

// ToParent returns the parent's managed fields after a write to its Scale.
func (r Replicas) ToParent(parent, scale []metav1.ManagedFieldsEntry) ([]metav1.ManagedFieldsEntry, error) {
	return r.handler(parent).ToParent(scale)
}

func (r Replicas) handler(parent []metav1.ManagedFieldsEntry) *managedfields.ScaleHandler {
	mappings := managedfields.ResourcePathMappings{}
	for apiVersion, path := range r.Paths {
		mappings[apiVersion] = fieldPath(path)
	}
	return managedfields.NewScaleHandler(parent, r.Version, mappings)
}
