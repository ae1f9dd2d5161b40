// Package podrules holds the rules for a pod's spec, which pods share with the templates of every workload:
// what is refused, what is dropped because Kubernetes 1.34 has it switched off, and what earns a warning.
//
// The rules expect an object that podspec has defaulted.
package podrules

import (
	"math"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/volumes"
)

// Rules carries the settings of the cluster that decide what a pod may ask for.
type Rules struct {
	// AllowPrivileged is the apiserver's --allow-privileged.
	AllowPrivileged bool
}

// pod is what a container's rules need to know about the pod around it.
type pod struct {
	Rules
	*corev1.PodSpec
	// name is empty in a template.
	name string
	// volumes holds the valid volumes by name.
	volumes map[string]*corev1.Volume
}

// Pod checks the annotations and the spec of a pod.
func (r Rules) Pod(f check.Field, p *corev1.Pod) {
	Annotations(f.At("metadata.annotations"), p.Annotations, &p.Spec)
	f = f.At("spec")
	(&pod{Rules: r, PodSpec: &p.Spec, name: p.Name}).check(f)

	// A template may leave these for admission to fill in, or was allowed to before the rule existed.
	trimmed := func(f check.Field, c *corev1.Container) {
		if c.Image != strings.TrimSpace(c.Image) {
			f.At("image").Invalid(c.Image, "must not start or end with white space")
		}
	}
	eachContainer(f, &p.Spec, trimmed)
	if p.Spec.ServiceAccountName != "" {
		return
	}
	for f, v := range check.Each(f.At("volumes"), p.Spec.Volumes) {
		if v.Projected == nil {
			continue
		}
		for f, source := range check.Each(f.At("projected.sources"), v.Projected.Sources) {
			f.At("serviceAccountToken").ForbidIf(source.ServiceAccountToken != nil, "a token needs the pod's serviceAccountName")
		}
	}
}

// Template checks a pod template.
func (r Rules) Template(f check.Field, t *corev1.PodTemplateSpec) {
	f.At("labels").Labels(t.Labels)
	f.At("annotations").Annotations(t.Annotations)
	Annotations(f.At("annotations"), t.Annotations, &t.Spec)
	(&pod{Rules: r, PodSpec: &t.Spec}).check(f.At("spec"))
	ProfilesAgree(f.At("spec"), &t.ObjectMeta, &t.Spec)
	f.At("spec.ephemeralContainers").ForbidIf(len(t.Spec.EphemeralContainers) > 0, "a template cannot have ephemeral containers")
}

func (p *pod) check(f check.Field) {
	p.checkVolumes(f.At("volumes"))
	p.checkClaims(f.At("resourceClaims"))
	p.checkContainers(f)
	p.checkPodResources(f)
	p.checkSecurity(f)
	p.checkScheduling(f)
	p.checkNetwork(f)

	check.NeedOneOf(f.At("restartPolicy"), p.RestartPolicy, corev1.RestartPolicyAlways, corev1.RestartPolicyOnFailure, corev1.RestartPolicyNever)
	check.MaybeBetween(f.At("activeDeadlineSeconds"), p.ActiveDeadlineSeconds, 1, math.MaxInt32)
	f.At("serviceAccountName").EmptyOr(p.ServiceAccountName, check.Subdomain)
	f.At("runtimeClassName").NilOr(p.RuntimeClassName, check.Subdomain)
	for f, gate := range check.Each(f.At("readinessGates"), p.ReadinessGates) {
		f.At("conditionType").Is(string(gate.ConditionType), check.QualifiedName)
	}
	Overhead(f.At("overhead"), p.Overhead)
}

func (p *pod) checkVolumes(f check.Field) {
	if len(p.Volumes) == 0 {
		return
	}
	p.volumes = make(map[string]*corev1.Volume, len(p.Volumes))
	for f, v := range check.Each(f, p.Volumes) {
		valid := f.Passes(func() {
			volumes.InPod(f, v, p.name)
			f.At("name").NeedIs(v.Name, check.Label)
			if p.volumes[v.Name] != nil {
				f.At("name").Duplicate(v.Name)
			}
		})
		if valid {
			p.volumes[v.Name] = v
		}
	}
	for f, v := range check.Each(f, p.Volumes) {
		if v.PersistentVolumeClaim == nil || p.name == "" {
			continue
		}
		name, ours := strings.CutPrefix(v.PersistentVolumeClaim.ClaimName, p.name+"-")
		if other := p.volumes[name]; ours && other != nil && other.Ephemeral != nil {
			f.At("persistentVolumeClaim.claimName").Invalidf(v.PersistentVolumeClaim.ClaimName, "is the claim of the ephemeral volume %q", name)
		}
	}
}

func (p *pod) checkClaims(f check.Field) {
	var names check.Seen[string]
	for f, claim := range check.Each(f, p.ResourceClaims) {
		if f.At("name").Need(claim.Name) && names.Unique(f.At("name"), claim.Name) {
			f.At("name").Is(claim.Name, check.Label)
		}
		if (claim.ResourceClaimName == nil) == (claim.ResourceClaimTemplateName == nil) {
			f.Invalid(claim, "needs exactly one of resourceClaimName and resourceClaimTemplateName")
		}
		f.At("resourceClaimName").NilOr(claim.ResourceClaimName, check.Subdomain)
		f.At("resourceClaimTemplateName").NilOr(claim.ResourceClaimTemplateName, check.Subdomain)
	}
}

func (p *pod) checkNetwork(f check.Field) {
	f.At("hostname").EmptyOr(p.Hostname, check.Label)
	f.At("subdomain").EmptyOr(p.Subdomain, check.Label)
	for f, alias := range check.Each(f.At("hostAliases"), p.HostAliases) {
		f.At("ip").IP(alias.IP)
		for f, name := range check.Each(f.At("hostnames"), alias.Hostnames) {
			f.Is(*name, check.Subdomain)
		}
	}
	if p.HostNetwork {
		for f, c := range check.Each(f.At("containers"), p.Containers) {
			for f, port := range check.Each(f.At("ports"), c.Ports) {
				if port.HostPort != port.ContainerPort && (p.name != "" || port.HostPort != 0) {
					f.At("hostPort").Invalid(port.HostPort, "must equal containerPort on the host's network")
				}
			}
		}
	}
	check.NeedOneOf(f.At("dnsPolicy"), p.DNSPolicy, corev1.DNSClusterFirstWithHostNet, corev1.DNSClusterFirst, corev1.DNSDefault, corev1.DNSNone)
	switch f := f.At("dnsConfig"); {
	case p.DNSPolicy == corev1.DNSNone && p.DNSConfig == nil:
		f.Required("dnsPolicy None needs a dnsConfig")
	case p.DNSPolicy == corev1.DNSNone && len(p.DNSConfig.Nameservers) == 0:
		f.At("nameservers").Required("dnsPolicy None needs a name server")
	case p.DNSConfig != nil:
		resolver(f, p.DNSConfig)
	}
}

// resolver keeps a DNS configuration within what the C libraries read.
func resolver(f check.Field, config *corev1.PodDNSConfig) {
	if len(config.Nameservers) > 3 {
		f.At("nameservers").Invalid(config.Nameservers, "can have at most 3 servers")
	}
	for f, server := range check.Each(f.At("nameservers"), config.Nameservers) {
		f.IP(*server)
	}
	if len(config.Searches) > 32 || len(strings.Join(config.Searches, " ")) > 2048 {
		f.At("searches").Invalid(config.Searches, "can have at most 32 domains, of 2048 characters together")
	}
	for f, domain := range check.Each(f.At("searches"), config.Searches) {
		if *domain != "." {
			f.Is(strings.TrimSuffix(*domain, "."), validation.IsDNS1123SubdomainWithUnderscore)
		}
	}
	for f, option := range check.Each(f.At("options"), config.Options) {
		if option.Name == "" {
			f.Required("an option needs a name")
		}
	}
}

// eachContainer visits the containers of all three lists of the spec at f.
func eachContainer(f check.Field, spec *corev1.PodSpec, visit func(check.Field, *corev1.Container)) {
	for f, c := range check.Each(f.At("initContainers"), spec.InitContainers) {
		visit(f, c)
	}
	for f, c := range check.Each(f.At("containers"), spec.Containers) {
		visit(f, c)
	}
	for f, c := range check.Each(f.At("ephemeralContainers"), spec.EphemeralContainers) {
		visit(f, (*corev1.Container)(&c.EphemeralContainerCommon))
	}
}

// IsMirror reports whether a pod is the API's copy of a static pod.
func IsMirror(meta *metav1.ObjectMeta) bool {
	_, ok := meta.Annotations[corev1.MirrorPodAnnotationKey]
	return ok
}
