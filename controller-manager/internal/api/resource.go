package api

import (
	"reflect"

	appsv1 "k8s.io/api/apps/v1"
	autoscalingv2 "k8s.io/api/autoscaling/v2"
	batchv1 "k8s.io/api/batch/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	policyv1 "k8s.io/api/policy/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/staging/kube"
)

// Resource is one type of object in one version.
type Resource struct {
	schema.GroupVersionKind
	Plural     string
	Namespaced bool
	// goType is nil for the resources of which only metadata is read.
	goType reflect.Type
	client func(*kube.Conn) Client
}

const namespaced, clusterWide = true, false

// Builtin lists the resources that controllers read or write in full.
var Builtin = []*Resource{
	typed[corev1.ConfigMap]("v1", "configmaps", namespaced),
	typed[corev1.Endpoints]("v1", "endpoints", namespaced), //nolint:staticcheck // deprecated, but still served and read
	typed[corev1.Namespace]("v1", "namespaces", clusterWide),
	typed[corev1.Node]("v1", "nodes", clusterWide),
	typed[corev1.PersistentVolume]("v1", "persistentvolumes", clusterWide),
	typed[corev1.PersistentVolumeClaim]("v1", "persistentvolumeclaims", namespaced),
	typed[corev1.Pod]("v1", "pods", namespaced),
	typed[corev1.ReplicationController]("v1", "replicationcontrollers", namespaced),
	typed[corev1.ResourceQuota]("v1", "resourcequotas", namespaced),
	typed[corev1.Secret]("v1", "secrets", namespaced),
	typed[corev1.Service]("v1", "services", namespaced),
	typed[corev1.ServiceAccount]("v1", "serviceaccounts", namespaced),
	typed[appsv1.ControllerRevision]("apps/v1", "controllerrevisions", namespaced),
	typed[appsv1.DaemonSet]("apps/v1", "daemonsets", namespaced),
	typed[appsv1.Deployment]("apps/v1", "deployments", namespaced),
	typed[appsv1.ReplicaSet]("apps/v1", "replicasets", namespaced),
	typed[appsv1.StatefulSet]("apps/v1", "statefulsets", namespaced),
	typed[autoscalingv2.HorizontalPodAutoscaler]("autoscaling/v2", "horizontalpodautoscalers", namespaced),
	typed[batchv1.CronJob]("batch/v1", "cronjobs", namespaced),
	typed[batchv1.Job]("batch/v1", "jobs", namespaced),
	typed[certificatesv1.CertificateSigningRequest]("certificates.k8s.io/v1", "certificatesigningrequests", clusterWide),
	typed[coordinationv1.Lease]("coordination.k8s.io/v1", "leases", namespaced),
	typed[discoveryv1.EndpointSlice]("discovery.k8s.io/v1", "endpointslices", namespaced),
	typed[networkingv1.IPAddress]("networking.k8s.io/v1", "ipaddresses", clusterWide),
	typed[networkingv1.ServiceCIDR]("networking.k8s.io/v1", "servicecidrs", clusterWide),
	typed[policyv1.PodDisruptionBudget]("policy/v1", "poddisruptionbudgets", namespaced),
	typed[rbacv1.ClusterRole]("rbac.authorization.k8s.io/v1", "clusterroles", clusterWide),
	typed[storagev1.CSIDriver]("storage.k8s.io/v1", "csidrivers", clusterWide),
	typed[storagev1.StorageClass]("storage.k8s.io/v1", "storageclasses", clusterWide),
	typed[storagev1.VolumeAttachment]("storage.k8s.io/v1", "volumeattachments", clusterWide),
	typed[storagev1.VolumeAttributesClass]("storage.k8s.io/v1", "volumeattributesclasses", clusterWide),
}

var byGoType = func() map[reflect.Type]*Resource {
	index := map[reflect.Type]*Resource{}
	for _, resource := range Builtin {
		index[reflect.PointerTo(resource.goType)] = resource
	}
	return index
}()

func typed[T any](apiVersion, plural string, namespaced bool) *Resource {
	goType := reflect.TypeFor[T]()
	return &Resource{schema.FromAPIVersionAndKind(apiVersion, goType.Name()), plural, namespaced, goType, func(conn *kube.Conn) Client {
		return client[T]{kube.For[T](conn)}
	}}
}

// ResourceFor returns the entry of Builtin for the type T.
func ResourceFor[T Object]() *Resource { return byGoType[reflect.TypeFor[T]()] }

// ResourceOf returns the entry of Builtin for an object, or nil if it has none.
func ResourceOf(obj Object) *Resource { return byGoType[reflect.TypeOf(obj)] }

// Typed reports whether the resource is read in full, not only as metadata.
func (r *Resource) Typed() bool { return r.goType != nil }

// New returns an empty object to decode into.
func (r *Resource) New() Object {
	if r.goType == nil {
		return &metav1.PartialObjectMetadata{}
	}
	return reflect.New(r.goType).Interface().(Object)
}

// Ref names an object of this resource.
func (r *Resource) Ref(obj metav1.Object) Ref { return Ref{r, obj.GetNamespace(), obj.GetName()} }

// GroupResource names the resource without its version.
func (r *Resource) GroupResource() schema.GroupResource {
	return schema.GroupResource{Group: r.Group, Resource: r.Plural}
}

// Owns reports whether an owner reference points at this resource, in whatever version.
func (r *Resource) Owns(owner *metav1.OwnerReference) bool {
	return owner != nil && OwnerKind(owner) == r.GroupKind()
}

// OwnerKind is the type at which an owner reference points.
func OwnerKind(owner *metav1.OwnerReference) schema.GroupKind {
	return schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind).GroupKind()
}

// ControlledBy returns the owner references that make owner an object's controller.
func ControlledBy(owner Object) []metav1.OwnerReference {
	return []metav1.OwnerReference{*metav1.NewControllerRef(owner, ResourceOf(owner).GroupVersionKind)}
}
