package live

import (
	"context"
	"maps"
	"sync"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"kermo.dev/scheduler/internal/place"
	"kermo.dev/scheduler/internal/volumes"
	"kermo.dev/staging/kube"
)

// UnfinishedPods selects the pods that take up room, or want some.
var UnfinishedPods = metav1.ListOptions{FieldSelector: "status.phase!=Succeeded,status.phase!=Failed"}

// A Feed carries one resource, other than pods, into a cluster. It keeps no copy of the objects.
type Feed struct {
	Resource string
	// Load reads the resource once.
	Load func(context.Context, *place.Cluster) error
	// follow keeps it up until ctx ends, and calls synced once, after the first list.
	follow func(ctx context.Context, observe func(func(*place.Cluster)), synced func())
}

// feed makes a Feed from a function that sets an object, or removes it if it is nil.
func feed[T any, P interface {
	*T
	metav1.Object
}](conn *kube.Conn, resource string, set func(*place.Cluster, types.NamespacedName, *T)) Feed {
	client := kube.For[T](conn)
	keyOf := func(obj P) types.NamespacedName {
		obj.SetManagedFields(nil)
		return types.NamespacedName{Namespace: obj.GetNamespace(), Name: obj.GetName()}
	}
	load := func(ctx context.Context, c *place.Cluster) error {
		_, err := client.Each(ctx, metav1.ListOptions{}, func(obj *T) { set(c, keyOf(obj), obj) })
		return err
	}
	follow := func(ctx context.Context, observe func(func(*place.Cluster)), synced func()) {
		synced = sync.OnceFunc(synced)
		known := map[types.NamespacedName]bool{}
		apply := func(key types.NamespacedName, obj *T) {
			if known[key] = true; obj == nil {
				delete(known, key)
			}
			observe(func(c *place.Cluster) { set(c, key, obj) })
		}
		list := func(ctx context.Context) (string, error) {
			gone := maps.Clone(known)
			meta, err := client.Each(ctx, metav1.ListOptions{}, func(obj *T) {
				delete(gone, keyOf(obj))
				apply(keyOf(obj), obj)
			})
			if err != nil {
				return "", err
			}
			for key := range gone {
				apply(key, nil)
			}
			synced()
			return meta.ResourceVersion, nil
		}
		client.Follow(ctx, metav1.ListOptions{}, list, func(kind watch.EventType, obj *T) {
			if kind == watch.Deleted {
				apply(keyOf(obj), nil)
			} else if kind != watch.Bookmark {
				apply(keyOf(obj), obj)
			}
		})
	}
	return Feed{resource, load, follow}
}

// Feeds returns a Feed for all that scheduling reads besides pods. Nodes come first.
func Feeds(conn *kube.Conn) []Feed {
	return []Feed{
		feed(conn, "nodes", setNode),
		feed(conn, "namespaces", setNamespace),
		feed(conn, "poddisruptionbudgets", func(c *place.Cluster, key types.NamespacedName, pdb *policyv1.PodDisruptionBudget) {
			c.SetBudget(key.Namespace, key.Name, pdb)
		}),
		feed(conn, "services", selectorOf("Service", func(s *corev1.Service) *metav1.LabelSelector {
			return &metav1.LabelSelector{MatchLabels: s.Spec.Selector}
		})),
		feed(conn, "replicationcontrollers", selectorOf("ReplicationController", func(r *corev1.ReplicationController) *metav1.LabelSelector {
			return &metav1.LabelSelector{MatchLabels: r.Spec.Selector}
		})),
		feed(conn, "replicasets", selectorOf("ReplicaSet", func(r *appsv1.ReplicaSet) *metav1.LabelSelector { return r.Spec.Selector })),
		feed(conn, "statefulsets", selectorOf("StatefulSet", func(s *appsv1.StatefulSet) *metav1.LabelSelector { return s.Spec.Selector })),
		feed(conn, "persistentvolumeclaims", func(c *place.Cluster, key types.NamespacedName, claim *corev1.PersistentVolumeClaim) {
			store(c.Storage.Claims, key, claim)
			c.StorageChanged(key.Namespace, key.Name)
		}),
		feed(conn, "persistentvolumes", storage(func(s *volumes.Catalog) volumes.Objects[corev1.PersistentVolume] { return s.Volumes })),
		feed(conn, "storageclasses", storage(func(s *volumes.Catalog) volumes.Objects[storagev1.StorageClass] { return s.Classes })),
		feed(conn, "csinodes", storage(func(s *volumes.Catalog) volumes.Objects[storagev1.CSINode] { return s.CSINodes })),
		feed(conn, "csidrivers", storage(func(s *volumes.Catalog) volumes.Objects[storagev1.CSIDriver] { return s.Drivers })),
		feed(conn, "csistoragecapacities", storage(func(s *volumes.Catalog) volumes.Objects[storagev1.CSIStorageCapacity] { return s.Capacities })),
		feed(conn, "volumeattachments", func(c *place.Cluster, key types.NamespacedName, a *storagev1.VolumeAttachment) {
			if c.Storage.SetAttachment(key.Name, a); a == nil {
				c.StorageChanged("", "")
			}
		}),
	}
}

func setNode(c *place.Cluster, key types.NamespacedName, node *corev1.Node) {
	if node == nil {
		c.RemoveNode(key.Name)
	} else {
		c.SetNode(node)
	}
}

func setNamespace(c *place.Cluster, key types.NamespacedName, namespace *corev1.Namespace) {
	if namespace == nil {
		c.SetNamespace(key.Name, nil)
	} else {
		c.SetNamespace(key.Name, namespace.Labels)
	}
}

func selectorOf[T any](kind string, get func(*T) *metav1.LabelSelector) func(*place.Cluster, types.NamespacedName, *T) {
	return func(c *place.Cluster, key types.NamespacedName, obj *T) {
		var selector labels.Selector
		if obj != nil {
			if parsed, err := metav1.LabelSelectorAsSelector(get(obj)); err == nil && !parsed.Empty() {
				selector = parsed
			}
		}
		c.SetSelector(kind, key.Namespace, key.Name, selector)
	}
}

func storage[T any](objects func(*volumes.Catalog) volumes.Objects[T]) func(*place.Cluster, types.NamespacedName, *T) {
	return func(c *place.Cluster, key types.NamespacedName, obj *T) {
		store(objects(c.Storage), key, obj)
		c.StorageChanged("", "")
	}
}

func store[T any](objects volumes.Objects[T], key types.NamespacedName, obj *T) {
	if objects[key] = obj; obj == nil {
		delete(objects, key)
	}
}
