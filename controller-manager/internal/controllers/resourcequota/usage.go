package resourcequota

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/runtime/schema"
	podresources "k8s.io/component-helpers/resource"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

const classSuffix = ".storageclass.storage.k8s.io/"

// usage is what the pods, Services and claims within a quota's scopes add up to.
type usage struct {
	*controller
	namespace string
	sums      corev1.ResourceList
}

func (u usage) add(name corev1.ResourceName, amount resource.Quantity) {
	sum := u.sums[name].DeepCopy()
	sum.Add(amount)
	u.sums[name] = sum
}

func count(n int) resource.Quantity { return *resource.NewQuantity(int64(n), resource.DecimalSI) }

// of returns the use of one resource name and the store that it comes from, which is nil if that is not known.
func (u usage) of(name corev1.ResourceName) (resource.Quantity, *cache.Store) {
	switch text := string(name); {
	case strings.HasSuffix(text, "persistentvolumeclaims") || strings.HasSuffix(text, "requests.storage"):
		return u.sums[name], u.claims.Store
	case strings.HasPrefix(text, "services."):
		return u.sums[name], u.services.Store
	case text != "count/pods" && strings.HasPrefix(text, "count/"), slices.Contains([]string{"services", "configmaps", "secrets", "resourcequotas", "replicationcontrollers"}, text):
		store := u.caches.Store(schema.ParseGroupResource(strings.TrimPrefix(text, "count/")))
		if store == nil {
			return resource.Quantity{}, nil
		}
		return count(store.Count(u.namespace)), store
	}
	return u.sums[name], u.pods.Store
}

func (c *controller) measure(p *loop.Plan, quota *corev1.ResourceQuota) usage {
	u := usage{c, quota.Namespace, corev1.ResourceList{}}
	var scopes []corev1.ScopedResourceSelectorRequirement
	for _, scope := range quota.Spec.Scopes {
		scopes = append(scopes, corev1.ScopedResourceSelectorRequirement{ScopeName: scope, Operator: corev1.ScopeSelectorOpExists})
	}
	if quota.Spec.ScopeSelector != nil {
		scopes = append(scopes, quota.Spec.ScopeSelector.MatchExpressions...)
	}
	for _, pod := range c.pods.In(quota.Namespace) {
		if !slices.ContainsFunc(scopes, func(scope corev1.ScopedResourceSelectorRequirement) bool { return !podInScope(pod, scope) }) {
			u.addPod(p, pod)
		}
	}
	for _, claim := range c.claims.In(quota.Namespace) {
		if !slices.ContainsFunc(scopes, func(scope corev1.ScopedResourceSelectorRequirement) bool { return !claimInScope(claim, scope) }) {
			u.addClaim(claim)
		}
	}
	for _, service := range c.services.In(quota.Namespace) {
		if service.Spec.Type == corev1.ServiceTypeLoadBalancer {
			u.add(corev1.ResourceServicesLoadBalancers, count(1))
		}
		u.add(corev1.ResourceServicesNodePorts, count(len(workload.Where(service.Spec.Ports, func(port corev1.ServicePort) bool { return port.NodePort != 0 }))))
	}
	return u
}

func (u usage) addPod(p *loop.Plan, pod *corev1.Pod) {
	u.add("count/pods", count(1))
	// A pod that its node never confirms as gone must not keep its replacement out for ever.
	if workload.Finished(pod) || pod.DeletionTimestamp != nil && p.Due(pod.DeletionTimestamp.Add(workload.Seconds(ptr.Deref(pod.DeletionGracePeriodSeconds, 0)))) {
		return
	}
	u.add(corev1.ResourcePods, count(1))
	options := podresources.PodResourcesOptions{UseStatusResources: true}
	for name, amount := range podresources.PodRequests(pod, options) {
		u.add(name, amount)
		u.add("requests."+name, amount)
	}
	for name, amount := range podresources.PodLimits(pod, options) {
		u.add("limits."+name, amount)
	}
}

func (u usage) addClaim(claim *corev1.PersistentVolumeClaim) {
	size := claim.Spec.Resources.Requests.Storage().DeepCopy()
	if allocated := claim.Status.AllocatedResources.Storage(); allocated.Cmp(size) > 0 {
		size = allocated.DeepCopy()
	}
	size.RoundUp(0)
	u.add("count/persistentvolumeclaims", count(1))
	for _, prefix := range []string{"", workload.ClassOf(claim, ptr.Deref(claim.Spec.StorageClassName, "")) + classSuffix} {
		u.add(corev1.ResourceName(prefix)+corev1.ResourcePersistentVolumeClaims, count(1))
		u.add(corev1.ResourceName(prefix)+corev1.ResourceRequestsStorage, size)
	}
}

func podInScope(pod *corev1.Pod, scope corev1.ScopedResourceSelectorRequirement) bool {
	switch scope.ScopeName {
	case corev1.ResourceQuotaScopeTerminating, corev1.ResourceQuotaScopeNotTerminating:
		return (pod.Spec.ActiveDeadlineSeconds != nil) == (scope.ScopeName == corev1.ResourceQuotaScopeTerminating)
	case corev1.ResourceQuotaScopeBestEffort, corev1.ResourceQuotaScopeNotBestEffort:
		return (pod.Status.QOSClass == corev1.PodQOSBestEffort) == (scope.ScopeName == corev1.ResourceQuotaScopeBestEffort)
	case corev1.ResourceQuotaScopePriorityClass:
		return selects(scope, pod.Spec.PriorityClassName)
	case corev1.ResourceQuotaScopeCrossNamespacePodAffinity:
		return crossesNamespaces(pod.Spec.Affinity)
	}
	return false
}

func claimInScope(claim *corev1.PersistentVolumeClaim, scope corev1.ScopedResourceSelectorRequirement) bool {
	classes := workload.AttributeClasses(claim)
	if len(classes) == 0 {
		classes = []string{""}
	}
	return scope.ScopeName == corev1.ResourceQuotaScopeVolumeAttributesClass && slices.ContainsFunc(classes, func(class string) bool { return selects(scope, class) })
}

func selects(scope corev1.ScopedResourceSelectorRequirement, value string) bool {
	switch scope.Operator {
	case corev1.ScopeSelectorOpIn, corev1.ScopeSelectorOpNotIn:
		return slices.Contains(scope.Values, value) == (scope.Operator == corev1.ScopeSelectorOpIn)
	}
	return (value != "") == (scope.Operator == corev1.ScopeSelectorOpExists)
}

func crossesNamespaces(affinity *corev1.Affinity) bool {
	if affinity == nil {
		return false
	}
	with, apart := ptr.Deref(affinity.PodAffinity, corev1.PodAffinity{}), ptr.Deref(affinity.PodAntiAffinity, corev1.PodAntiAffinity{})
	terms := slices.Concat(with.RequiredDuringSchedulingIgnoredDuringExecution, apart.RequiredDuringSchedulingIgnoredDuringExecution)
	for _, preferred := range slices.Concat(with.PreferredDuringSchedulingIgnoredDuringExecution, apart.PreferredDuringSchedulingIgnoredDuringExecution) {
		terms = append(terms, preferred.PodAffinityTerm)
	}
	return slices.ContainsFunc(terms, func(term corev1.PodAffinityTerm) bool {
		return len(term.Namespaces) > 0 || term.NamespaceSelector != nil
	})
}
