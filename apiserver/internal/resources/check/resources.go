package check

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"kermo.dev/staging/podspec"
)

// countedResources are the standard resources that count objects.
var countedResources = []corev1.ResourceName{
	"pods", "resourcequotas", "services", "replicationcontrollers", "secrets", "configmaps",
	"persistentvolumeclaims", "services.nodeports", "services.loadbalancers",
}

var measuredResources = []corev1.ResourceName{
	"cpu", "memory", "ephemeral-storage", "requests.cpu", "requests.memory", "requests.ephemeral-storage",
	"requests.storage", "limits.cpu", "limits.memory", "limits.ephemeral-storage",
}

// IsQuotaResource reports whether name is one of the standard resources that a quota can limit.
func IsQuotaResource(name corev1.ResourceName) bool {
	return slices.Contains(measuredResources, name) || slices.Contains(countedResources, name) ||
		podspec.IsHugePages(name) || strings.HasPrefix(string(name), corev1.ResourceRequestsHugePagesPrefix)
}

// IsNativeResource reports whether Kubernetes itself defines a resource.
func IsNativeResource(name corev1.ResourceName) bool {
	return !strings.Contains(string(name), "/") || strings.Contains(string(name), corev1.ResourceDefaultNamespacePrefix)
}

// IsExtendedResource reports whether name is a well-formed resource of a third party.
func IsExtendedResource(name corev1.ResourceName) bool {
	const inQuotas = corev1.DefaultResourceRequestsPrefix
	return !IsNativeResource(name) && !strings.HasPrefix(string(name), inQuotas) && len(QualifiedName(inQuotas+string(name))) == 0
}

// CanOvercommit reports whether a request for a resource may be lower than its limit.
func CanOvercommit(name corev1.ResourceName) bool {
	return IsNativeResource(name) && !podspec.IsHugePages(name)
}

// ResourceName requires a standard resource, or one with a domain.
func (f Field) ResourceName(name corev1.ResourceName) bool {
	if !f.Is(string(name), QualifiedName) {
		return false
	}
	if !strings.Contains(string(name), "/") && name != corev1.ResourceStorage && !IsQuotaResource(name) {
		f.Invalid(name, "is no standard resource, so it needs a domain, as in example.com/gpu")
		return false
	}
	return true
}

// ContainerResourceName requires a resource that a container can ask for.
func (f Field) ContainerResourceName(name corev1.ResourceName) {
	switch {
	case name == corev1.ResourceCPU, name == corev1.ResourceMemory, name == corev1.ResourceEphemeralStorage:
	case !f.ResourceName(name), podspec.IsHugePages(name):
	case !strings.Contains(string(name), "/"):
		f.Invalid(name, "is not a resource that a container can ask for")
	case !IsNativeResource(name) && !IsExtendedResource(name):
		f.Invalid(name, `is no extended resource: it must not start with "requests.", and must stay a valid name behind that prefix`)
	}
}

// ResourceAmount requires an amount that is not negative, and whole where the resource cannot be divided.
func (f Field) ResourceAmount(name corev1.ResourceName, amount resource.Quantity) {
	f.NonNegativeQuantity(amount)
	if amount.MilliValue()%1000 != 0 && (slices.Contains(countedResources, name) || IsExtendedResource(name)) {
		f.Invalid(amount.String(), "must be a whole number")
	}
}
