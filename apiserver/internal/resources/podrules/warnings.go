package podrules

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/volumes"
)

// RenamedLabels maps the node labels that are on their way out to their successors.
var RenamedLabels = map[string]string{
	"beta.kubernetes.io/arch":                  corev1.LabelArchStable,
	"beta.kubernetes.io/os":                    corev1.LabelOSStable,
	"beta.kubernetes.io/instance-type":         corev1.LabelInstanceTypeStable,
	"failure-domain.beta.kubernetes.io/region": corev1.LabelTopologyRegion,
	"failure-domain.beta.kubernetes.io/zone":   corev1.LabelTopologyZone,
	"node-role.kubernetes.io/master":           "node-role.kubernetes.io/control-plane",
}

// WarnNodeLabel warns of a deprecated label of nodes.
func WarnNodeLabel(f check.Field, key string) {
	if successor, ok := RenamedLabels[key]; ok {
		f.Warn("the node label %s is deprecated; use %s", key, successor)
	}
}

// WarnNodeTerm is WarnNodeLabel for the keys of a node selector's term.
func WarnNodeTerm(f check.Field, term *corev1.NodeSelectorTerm) {
	for f, r := range check.Each(f.At("matchExpressions"), term.MatchExpressions) {
		WarnNodeLabel(f.At("key"), r.Key)
	}
}

// WarnTemplate is Warn for a template.
func WarnTemplate(f check.Field, t *corev1.PodTemplateSpec) { Warn(f, &t.ObjectMeta, &t.Spec) }

// Warn points out what a valid pod or template has that is deprecated, or will not do what it seems to.
func Warn(f check.Field, meta *metav1.ObjectMeta, spec *corev1.PodSpec) {
	warnAnnotations(f.At("metadata.annotations"), meta.Annotations)
	f = f.At("spec")
	warnScheduling(f, spec)
	for f, v := range check.Each(f.At("volumes"), spec.Volumes) {
		volumes.WarnInPod(f, v)
	}
	var aliases, secrets check.Seen[string]
	for f, alias := range check.Each(f.At("hostAliases"), spec.HostAliases) {
		f.At("ip").WarnIP(alias.IP)
		if aliases.Again(alias.IP) {
			f.At("ip").Warn("%s is listed twice, so a patch may lose one entry", alias.IP)
		}
	}
	for f, secret := range check.Each(f.At("imagePullSecrets"), spec.ImagePullSecrets) {
		if secret.Name == "" || secrets.Again(secret.Name) {
			f.At("name").Warn("%q is empty or listed twice", secret.Name)
		}
	}
	if spec.DNSConfig != nil {
		for f, server := range check.Each(f.At("dnsConfig.nameservers"), spec.DNSConfig.Nameservers) {
			f.WarnIP(*server)
		}
	}
	if grace := spec.TerminationGracePeriodSeconds; grace != nil && *grace < 0 {
		f.At("terminationGracePeriodSeconds").Warn("a negative period counts as 1 second")
	}
	var numbers check.Seen[corev1.ContainerPort]
	var names check.Seen[string]
	eachContainer(f, spec, func(f check.Field, c *corev1.Container) {
		warnContainer(f, c)
		for f, port := range check.Each(f.At("ports"), c.Ports) {
			if port.HostIP != "" && port.HostPort == 0 {
				f.Warn("hostIP does nothing without hostPort")
			}
			unnamed := *port
			if unnamed.Name = ""; numbers.Again(unnamed) {
				f.Warn("port %d is declared twice in the pod", port.ContainerPort)
			}
			if port.Name != "" && names.Again(port.Name) {
				f.Warn("another port is called %q too; Services and probes will find only the first", port.Name)
			}
		}
	})
}

func warnAnnotations(f check.Field, annotations map[string]string) {
	for key := range annotations {
		switch {
		case key == "scheduler.alpha.kubernetes.io/critical-pod":
			f.Key(key).Warn("does nothing; set priorityClassName")
		case strings.HasPrefix(key, "security.alpha.kubernetes.io/") && strings.HasSuffix(key, "sysctls"):
			f.Key(key).Warn("does nothing; set securityContext.sysctls")
		case key == corev1.SeccompPodAnnotationKey, strings.HasPrefix(key, seccompPrefix):
			f.Key(key).Warn("does nothing; set securityContext.seccompProfile")
		case strings.HasPrefix(key, AppArmorPrefix):
			f.Key(key).Warn("is deprecated; set securityContext.appArmorProfile")
		}
	}
}

func warnScheduling(f check.Field, spec *corev1.PodSpec) {
	for key := range spec.NodeSelector {
		WarnNodeLabel(f.At("nodeSelector").Key(key), key)
	}
	warnSelector := func(f check.Field, selector *metav1.LabelSelector) {
		if selector == nil {
			f.At("labelSelector").Warn("is absent, so it matches no pod")
		}
	}
	for f, c := range check.Each(f.At("topologySpreadConstraints"), spec.TopologySpreadConstraints) {
		WarnNodeLabel(f.At("topologyKey"), c.TopologyKey)
		warnSelector(f, c.LabelSelector)
	}
	if spec.Affinity == nil {
		return
	}
	f = f.At("affinity")
	eachPodTerm(f, spec.Affinity, func(f check.Field, term *corev1.PodAffinityTerm) { warnSelector(f, term.LabelSelector) }, func(check.Field, int32) {})
	if nodes := spec.Affinity.NodeAffinity; nodes != nil {
		if selector := nodes.RequiredDuringSchedulingIgnoredDuringExecution; selector != nil {
			for f, term := range check.Each(f.At("nodeAffinity").At(required).At("nodeSelectorTerms"), selector.NodeSelectorTerms) {
				WarnNodeTerm(f, term)
			}
		}
		for f, term := range check.Each(f.At("nodeAffinity").At(preferred), nodes.PreferredDuringSchedulingIgnoredDuringExecution) {
			WarnNodeTerm(f.At("preference"), &term.Preference)
		}
	}
}

func warnContainer(f check.Field, c *corev1.Container) {
	for _, name := range [...]corev1.ResourceName{corev1.ResourceMemory, corev1.ResourceEphemeralStorage} {
		volumes.WarnFraction(f.At("resources.limits"), c.Resources.Limits, name)
		volumes.WarnFraction(f.At("resources.requests"), c.Resources.Requests, name)
	}
	var names check.Seen[string]
	for f, variable := range check.Each(f.At("env"), c.Env) {
		if names.Again(variable.Name) && !strings.Contains(variable.Value, "$("+variable.Name+")") {
			f.Warn("sets %s again, so the earlier value is lost", variable.Name)
		}
	}
}

// WarnHostname warns of a name from which the host names of pods are made, and which is not fit for that.
func WarnHostname(f check.Field, name string) {
	if len(check.Label(name)) > 0 {
		f.At("metadata.name").Warn("pods take their host names from it, so it had better be a DNS label: no dots, at most 63 characters")
	}
}

// WarnWorkload warns of a workload's name and of its spec.template.
func WarnWorkload(f check.Field, name string, t *corev1.PodTemplateSpec) {
	WarnHostname(f, name)
	WarnTemplate(f.At("spec.template"), t)
}
