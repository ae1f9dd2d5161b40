package plugins

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	resourcehelper "k8s.io/component-helpers/resource"

	"kermo.dev/staging/podspec"
)

const (
	storageClassQuota = ".storageclass.storage.k8s.io/"
	deviceClassQuota  = ".deviceclass.resource.k8s.io/devices"
)

var (
	one = *resource.NewQuantity(1, resource.DecimalSI)
	// The resources that a quota can count by their bare name, as well as by count/NAME.
	plainlyCounted = []string{"configmaps", "persistentvolumeclaims", "replicationcontrollers", "resourcequotas", "secrets", "services"}
)

// A charge is what one object costs, with what decides which quotas it falls under.
type charge struct {
	usage corev1.ResourceList
	// scopes are those that the object is in, with its class for the scopes that have one.
	scopes map[corev1.ResourceQuotaScope][]string
	// lapses is when a pod whose node never confirmed its end stops holding compute resources.
	lapses time.Time
}

func countName(gr schema.GroupResource) corev1.ResourceName {
	return corev1.ResourceName("count/" + gr.String())
}

func chargeOf(gr schema.GroupResource, obj runtime.Object) charge {
	c := charge{usage: corev1.ResourceList{countName(gr): one}}
	if gr.Group == "" && slices.Contains(plainlyCounted, gr.Resource) {
		c.usage[corev1.ResourceName(gr.Resource)] = one
	}
	switch obj := obj.(type) {
	case *corev1.Pod:
		c.addPod(obj)
	case *corev1.Service:
		c.addService(obj)
	case *corev1.PersistentVolumeClaim:
		c.addClaim(obj)
	case *resourcev1.ResourceClaim:
		c.addDevices(obj)
	}
	return c
}

func (c *charge) addPod(pod *corev1.Pod) {
	c.scopes = scopesOfPod(pod)
	if pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed {
		return
	}
	if pod.DeletionTimestamp != nil && pod.DeletionGracePeriodSeconds != nil {
		c.lapses = pod.DeletionTimestamp.Add(time.Duration(*pod.DeletionGracePeriodSeconds) * time.Second)
	}
	c.usage[corev1.ResourcePods] = one
	options := resourcehelper.PodResourcesOptions{UseStatusResources: true}
	for name, amount := range resourcehelper.PodRequests(pod, options) {
		c.usage["requests."+name] = amount
		if !isExtendedResource(name) {
			c.usage[name] = amount
		}
	}
	for name, amount := range resourcehelper.PodLimits(pod, options) {
		if !isExtendedResource(name) && !podspec.IsHugePages(name) {
			c.usage["limits."+name] = amount
		}
	}
}

func scopesOfPod(pod *corev1.Pod) map[corev1.ResourceQuotaScope][]string {
	lifetime, class := corev1.ResourceQuotaScopeNotTerminating, corev1.ResourceQuotaScopeNotBestEffort
	if pod.Spec.ActiveDeadlineSeconds != nil {
		lifetime = corev1.ResourceQuotaScopeTerminating
	}
	if podspec.QOSClass(pod) == corev1.PodQOSBestEffort {
		class = corev1.ResourceQuotaScopeBestEffort
	}
	scopes := map[corev1.ResourceQuotaScope][]string{lifetime: nil, class: nil}
	if name := pod.Spec.PriorityClassName; name != "" {
		scopes[corev1.ResourceQuotaScopePriorityClass] = []string{name}
	}
	if slices.ContainsFunc(affinityTerms(pod.Spec.Affinity), func(t corev1.PodAffinityTerm) bool { return len(t.Namespaces) > 0 || t.NamespaceSelector != nil }) {
		scopes[corev1.ResourceQuotaScopeCrossNamespacePodAffinity] = nil
	}
	return scopes
}

func affinityTerms(affinity *corev1.Affinity) (terms []corev1.PodAffinityTerm) {
	if affinity == nil {
		return nil
	}
	for _, rules := range []*corev1.PodAffinity{affinity.PodAffinity, (*corev1.PodAffinity)(affinity.PodAntiAffinity)} {
		if rules == nil {
			continue
		}
		terms = append(terms, rules.RequiredDuringSchedulingIgnoredDuringExecution...)
		for _, preferred := range rules.PreferredDuringSchedulingIgnoredDuringExecution {
			terms = append(terms, preferred.PodAffinityTerm)
		}
	}
	return terms
}

func (c *charge) addService(service *corev1.Service) {
	balanced := service.Spec.Type == corev1.ServiceTypeLoadBalancer
	if balanced {
		c.usage[corev1.ResourceServicesLoadBalancers] = one
	}
	allocates := service.Spec.AllocateLoadBalancerNodePorts == nil || *service.Spec.AllocateLoadBalancerNodePorts
	var nodePorts int64
	for _, port := range service.Spec.Ports {
		if service.Spec.Type == corev1.ServiceTypeNodePort || balanced && (allocates || port.NodePort != 0) {
			nodePorts++
		}
	}
	c.usage[corev1.ResourceServicesNodePorts] = *resource.NewQuantity(nodePorts, resource.DecimalSI)
}

func (c *charge) addClaim(claim *corev1.PersistentVolumeClaim) {
	size := claim.Spec.Resources.Requests.Storage().DeepCopy()
	if allocated := claim.Status.AllocatedResources.Storage(); allocated.Cmp(size) > 0 {
		size = allocated.DeepCopy()
	}
	size.RoundUp(0)
	c.usage[corev1.ResourceRequestsStorage] = size
	if class, _ := classOfClaim(claim); class != "" {
		prefix := corev1.ResourceName(class + storageClassQuota)
		c.usage[prefix+corev1.ResourcePersistentVolumeClaims], c.usage[prefix+corev1.ResourceRequestsStorage] = one, size
	}
	c.scopes = map[corev1.ResourceQuotaScope][]string{}
	for _, class := range []*string{claim.Spec.VolumeAttributesClassName, claim.Status.CurrentVolumeAttributesClassName} {
		if class != nil && *class != "" {
			c.scopes[corev1.ResourceQuotaScopeVolumeAttributesClass] = append(c.scopes[corev1.ResourceQuotaScopeVolumeAttributesClass], *class)
		}
	}
}

// addDevices charges the most that a claim could be given of each class.
func (c *charge) addDevices(claim *resourcev1.ResourceClaim) {
	for _, request := range claim.Spec.Devices.Requests {
		most := corev1.ResourceList{}
		consider := func(class string, mode resourcev1.DeviceAllocationMode, count int64) {
			if mode == resourcev1.DeviceAllocationModeAll {
				count = resourcev1.AllocationResultsMaxSize
			}
			addTo(most, growth(corev1.ResourceList{corev1.ResourceName(class + deviceClassQuota): *resource.NewQuantity(count, resource.DecimalSI)}, most))
		}
		if exact := request.Exactly; exact != nil {
			consider(exact.DeviceClassName, exact.AllocationMode, exact.Count)
		}
		for _, choice := range request.FirstAvailable {
			consider(choice.DeviceClassName, choice.AllocationMode, choice.Count)
		}
		addTo(c.usage, most)
	}
}

// under returns what the object costs against the limits of one quota.
func (c charge) under(quota *corev1.ResourceQuota, now time.Time) corev1.ResourceList {
	if !c.inScope(quota) {
		return nil
	}
	lapsed := !c.lapses.IsZero() && now.After(c.lapses)
	usage := corev1.ResourceList{}
	for name := range quota.Spec.Hard {
		if amount, ok := c.usage[name]; ok && (!lapsed || strings.HasPrefix(string(name), "count/")) {
			usage[name] = amount.DeepCopy()
		}
	}
	return usage
}

func (c charge) inScope(quota *corev1.ResourceQuota) bool {
	for _, scope := range quota.Spec.Scopes {
		if _, in := c.scopes[scope]; !in {
			return false
		}
	}
	if quota.Spec.ScopeSelector == nil {
		return true
	}
	for _, rule := range quota.Spec.ScopeSelector.MatchExpressions {
		classes, in := c.scopes[rule.ScopeName]
		listed := slices.ContainsFunc(classes, func(class string) bool { return slices.Contains(rule.Values, class) })
		// A rule that an object lacks something still concerns only the kind that could have it.
		_, isPod := c.usage["count/pods"]
		applies := c.scopes != nil && isPod == (rule.ScopeName != corev1.ResourceQuotaScopeVolumeAttributesClass)
		if !applies || !map[corev1.ScopeSelectorOperator]bool{
			corev1.ScopeSelectorOpExists: in, corev1.ScopeSelectorOpDoesNotExist: !in,
			corev1.ScopeSelectorOpIn: listed, corev1.ScopeSelectorOpNotIn: !listed,
		}[rule.Operator] {
			return false
		}
	}
	return true
}

// unstated lists the limits of a quota that a pod would slip past by naming no amount.
func unstated(pod *corev1.Pod, quota *corev1.ResourceQuota) (missing []string) {
	if resourcehelper.IsPodLevelResourcesSet(pod) {
		return nil
	}
	for _, name := range sortedNames(quota.Spec.Hard) {
		bare, isLimit := strings.CutPrefix(strings.TrimPrefix(string(name), "requests."), "limits.")
		if bare != "cpu" && bare != "memory" {
			continue
		}
		var containers []string
		for _, c := range slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers) {
			stated := c.Resources.Requests
			if isLimit {
				stated = c.Resources.Limits
			}
			if _, ok := stated[corev1.ResourceName(bare)]; !ok {
				containers = append(containers, c.Name)
			}
		}
		if len(containers) > 0 {
			missing = append(missing, string(name)+" for: "+strings.Join(containers, ","))
		}
	}
	return missing
}

func addTo(total, more corev1.ResourceList) {
	for name, amount := range more {
		sum := total[name].DeepCopy()
		sum.Add(amount)
		total[name] = sum
	}
}

// growth returns by how much each amount of after exceeds that of before.
func growth(after, before corev1.ResourceList) corev1.ResourceList {
	grown := corev1.ResourceList{}
	for name, amount := range after {
		amount = amount.DeepCopy()
		if amount.Sub(before[name]); amount.Sign() > 0 {
			grown[name] = amount
		}
	}
	return grown
}
