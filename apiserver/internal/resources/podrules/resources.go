package podrules

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	resourcehelper "k8s.io/component-helpers/resource"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/staging/podspec"
)

// Overhead checks what a runtime costs on top of a pod's containers.
func Overhead(f check.Field, overhead corev1.ResourceList) {
	if len(overhead) > 0 {
		new(pod).requirements(f, &corev1.ResourceRequirements{Limits: overhead}, check.Field.ContainerResourceName)
	}
}

func (p *pod) requirements(f check.Field, r *corev1.ResourceRequirements, checkName func(check.Field, corev1.ResourceName)) {
	var hugePages, cpuOrMemory bool
	amounts := func(f check.Field, list corev1.ResourceList) {
		for name, amount := range list {
			f := f.Key(string(name))
			checkName(f, name)
			f.ResourceAmount(name, amount)
			cpuOrMemory = cpuOrMemory || name == corev1.ResourceCPU || name == corev1.ResourceMemory
			if podspec.IsHugePages(name) {
				hugePages = true
				wholePages(f, name, amount)
			}
		}
	}
	limits, requests := f.At("limits"), f.At("requests")
	amounts(limits, r.Limits)
	amounts(requests, r.Requests)
	for name, request := range r.Requests {
		switch limit, limited := r.Limits[name]; {
		case check.CanOvercommit(name):
			if limited && request.Cmp(limit) > 0 {
				requests.Invalidf(request.String(), "must not exceed the %s limit of %s", name, limit.String())
			}
		case !limited:
			limits.Required(string(name) + " cannot be overcommitted, so it needs a limit")
		case request.Cmp(limit) != 0:
			requests.Invalidf(request.String(), "%s cannot be overcommitted, so the request must equal the limit of %s", name, limit.String())
		}
	}
	f.ForbidIf(hugePages && !cpuOrMemory, "huge pages need a request or limit for cpu or memory beside them")
	p.claimUses(f.At("claims"), r.Claims)
}

func wholePages(f check.Field, name corev1.ResourceName, amount resource.Quantity) {
	page, err := resource.ParseQuantity(strings.TrimPrefix(string(name), corev1.ResourceHugePagesPrefix))
	if err != nil || page.Sign() <= 0 || page.MilliValue()%1000 != 0 || amount.Value()%page.Value() != 0 {
		f.Invalidf(amount.String(), "must be a whole number of %s", name)
	}
}

func (p *pod) claimUses(f check.Field, uses []corev1.ResourceClaim) {
	var seen check.Seen[corev1.ResourceClaim]
	var names check.Seen[string]
	for f, use := range check.Each(f, uses) {
		if !f.Need(use.Name) {
			continue
		}
		// A whole claim overlaps with each of its requests.
		if whole := seen.Has(corev1.ResourceClaim{Name: use.Name}); check.Count(whole, seen.Again(*use), names.Again(use.Name) && use.Request == "") > 0 {
			f.Duplicate(use.Name)
		}
		f.At("request").EmptyOr(use.Request, check.Label)
		if !slices.ContainsFunc(p.ResourceClaims, func(c corev1.PodResourceClaim) bool { return c.Name == use.Name }) {
			f.NotFound(use.Name)
		}
	}
}

func (p *pod) resizePolicy(f check.Field, policies []corev1.ContainerResizePolicy) {
	var names check.Seen[corev1.ResourceName]
	for i, policy := range policies {
		names.Unique(f.Index(i), policy.ResourceName)
		check.NeedOneOf(f, policy.ResourceName, corev1.ResourceCPU, corev1.ResourceMemory)
		check.NeedOneOf(f, policy.RestartPolicy, corev1.NotRequired, corev1.RestartContainer)
		if p.RestartPolicy == corev1.RestartPolicyNever && policy.RestartPolicy != corev1.NotRequired {
			f.Invalid(policy.RestartPolicy, "must be NotRequired in a pod that never restarts")
		}
	}
}

func (p *pod) checkPodResources(spec check.Field) {
	r := p.Resources
	if r == nil {
		return
	}
	f := spec.At("resources")
	if p.OS != nil && p.OS.Name == corev1.Windows {
		f.Forbidden("a Windows pod cannot have pod-level resources")
		return
	}
	f.At("claims").ForbidIf(len(r.Claims) > 0, "only containers can use claims")
	p.requirements(f, r, func(f check.Field, name corev1.ResourceName) {
		if f.ResourceName(name) && !resourcehelper.IsSupportedPodLevelResource(name) {
			check.Unsupported(f, name, "cpu", "hugepages-", "memory")
		}
	})

	whole, options := &corev1.Pod{Spec: *p.PodSpec}, resourcehelper.PodResourcesOptions{}
	for name, total := range resourcehelper.AggregateContainerRequests(whole, options) {
		if request, ok := r.Requests[name]; ok && total.Cmp(request) > 0 {
			f.At("requests").Key(string(name)).Invalidf(request.String(), "is less than the containers' total of %s", total.String())
		}
	}
	for name, total := range resourcehelper.AggregateContainerLimits(whole, options) {
		if limit, ok := r.Limits[name]; ok && podspec.IsHugePages(name) && total.Cmp(limit) > 0 {
			f.At("limits").Key(string(name)).Invalidf(limit.String(), "is less than the containers' total of %s", total.String())
		}
	}
	for f, c := range check.Each(f.At("containers"), p.Containers) {
		for name, own := range c.Resources.Limits {
			if limit, ok := r.Limits[name]; ok && own.Cmp(limit) > 0 {
				f.Key(string(name)).At("limits").Invalidf(own.String(), "must not exceed the pod's limit of %s", limit.String())
			}
		}
	}
}
