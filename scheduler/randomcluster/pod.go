package randomcluster

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

var topologyKeys = []string{corev1.LabelHostname, corev1.LabelTopologyZone, "rack"}

// Pod draws a pod without a name or a node. It may be pinned to one of the given nodes.
func (s Source) Pod(nodes []string) *corev1.Pod {
	app, class := Pick(s, apps...), Pick(s, "low", "low", "middle", "high")
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace(), Labels: map[string]string{"app": app, "version": Pick(s, "1", "2")}},
		Spec: corev1.PodSpec{
			SchedulerName:     Pick(s, "standard", "standard", "standard", "packing", "curved"),
			PriorityClassName: class, Priority: new(Priorities[class]),
			Containers: []corev1.Container{s.container("app")},
			Affinity:   &corev1.Affinity{NodeAffinity: s.nodeAffinity(nodes)},
		},
	}
	spec := &pod.Spec
	if s.Chance(50) {
		pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: app, UID: "owner", Controller: new(true)}}
	}
	if s.Chance(20) {
		spec.Containers = append(spec.Containers, s.container("second"))
	}
	if s.Chance(15) {
		sidecar := s.container("sidecar")
		sidecar.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
		spec.InitContainers = append(spec.InitContainers, sidecar)
	}
	if s.Chance(15) {
		spec.InitContainers = append(spec.InitContainers, s.container("setup"))
	}
	if s.Chance(15) {
		c := &spec.Containers[0]
		if len(spec.InitContainers) > 0 {
			c = &spec.InitContainers[0]
		}
		c.Ports = []corev1.ContainerPort{{ContainerPort: 80, HostPort: 80, HostIP: Pick(s, "", "192.0.2.1", "192.0.2.2"), Protocol: Pick(s, corev1.ProtocolTCP, corev1.ProtocolTCP, corev1.ProtocolUDP)}}
	}
	if s.Chance(10) {
		spec.NodeSelector = map[string]string{"disk": "ssd"}
	}
	if s.Chance(30) {
		spec.Tolerations = []corev1.Toleration{Pick(s,
			corev1.Toleration{Operator: corev1.TolerationOpExists},
			corev1.Toleration{Key: "spot", Operator: corev1.TolerationOpExists},
			corev1.Toleration{Key: "dedicated", Value: "yes", Effect: corev1.TaintEffectNoSchedule},
		)}
	}
	spec.Affinity.PodAffinity, spec.Affinity.PodAntiAffinity = &corev1.PodAffinity{}, &corev1.PodAntiAffinity{}
	join, avoid := spec.Affinity.PodAffinity, spec.Affinity.PodAntiAffinity
	join.RequiredDuringSchedulingIgnoredDuringExecution, join.PreferredDuringSchedulingIgnoredDuringExecution = s.podTerms(15)
	avoid.RequiredDuringSchedulingIgnoredDuringExecution, avoid.PreferredDuringSchedulingIgnoredDuringExecution = s.podTerms(15)
	for _, key := range topologyKeys {
		if s.Chance(20) {
			spec.TopologySpreadConstraints = append(spec.TopologySpreadConstraints, s.spread(key, app))
		}
	}
	return pod
}

func (s Source) container(name string) corev1.Container {
	requests := corev1.ResourceList{}
	c := corev1.Container{Name: name, Image: Pick(s, images...), Resources: corev1.ResourceRequirements{Requests: requests}}
	if s.Chance(80) {
		requests["cpu"] = s.quantity("0", "50m", "250m", "500m", "1", "2")
	}
	if s.Chance(70) {
		requests["memory"] = s.quantity("64Mi", "500M", "1Gi", "3Gi")
	}
	if s.Chance(10) {
		requests["ephemeral-storage"] = s.quantity("1Gi", "8Gi")
	}
	if s.Chance(8) {
		requests[gpu] = s.quantity("1", "2")
		c.Resources.Limits = corev1.ResourceList{gpu: requests[gpu]}
	}
	return c
}

func (s Source) nodeTerm() corev1.NodeSelectorTerm {
	return corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{Pick(s,
		corev1.NodeSelectorRequirement{Key: corev1.LabelTopologyZone, Operator: corev1.NodeSelectorOpIn, Values: zones[:2]},
		corev1.NodeSelectorRequirement{Key: corev1.LabelTopologyZone, Operator: corev1.NodeSelectorOpNotIn, Values: zones[:1]},
		corev1.NodeSelectorRequirement{Key: "disk", Operator: corev1.NodeSelectorOpDoesNotExist},
		corev1.NodeSelectorRequirement{Key: "rack", Operator: corev1.NodeSelectorOpGt, Values: []string{"1"}},
	)}}
}

func (s Source) nodeAffinity(nodes []string) *corev1.NodeAffinity {
	a := &corev1.NodeAffinity{}
	var terms []corev1.NodeSelectorTerm
	for s.Chance(20) {
		terms = append(terms, s.nodeTerm())
	}
	if s.Chance(5) && len(nodes) > 0 {
		name := corev1.NodeSelectorRequirement{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{Pick(s, nodes...)}}
		terms = append(terms, corev1.NodeSelectorTerm{MatchFields: []corev1.NodeSelectorRequirement{name}})
	}
	if terms != nil {
		a.RequiredDuringSchedulingIgnoredDuringExecution = &corev1.NodeSelector{NodeSelectorTerms: terms}
	}
	for s.Chance(25) {
		term := corev1.PreferredSchedulingTerm{Weight: 1 + s.Int32N(100), Preference: s.nodeTerm()}
		a.PreferredDuringSchedulingIgnoredDuringExecution = append(a.PreferredDuringSchedulingIgnoredDuringExecution, term)
	}
	return a
}

func (s Source) selector(app string) *metav1.LabelSelector {
	if s.Chance(70) {
		return &metav1.LabelSelector{MatchLabels: map[string]string{"app": app}}
	}
	return Pick(s, nil, &metav1.LabelSelector{},
		&metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: "app", Operator: metav1.LabelSelectorOpIn, Values: apps[:2]}}},
		&metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: "app", Operator: metav1.LabelSelectorOpNotIn, Values: apps[:1]}}},
	)
}

func (s Source) podTerm() corev1.PodAffinityTerm {
	term := corev1.PodAffinityTerm{TopologyKey: Pick(s, topologyKeys...), LabelSelector: s.selector(Pick(s, apps...))}
	if s.Chance(15) {
		term.Namespaces = []string{s.namespace()}
	}
	if s.Chance(20) {
		term.NamespaceSelector = &metav1.LabelSelector{MatchLabels: Pick(s, nil, Namespaces["one"], Namespaces["two"])}
	}
	return term
}

func (s Source) podTerms(percent int) (required []corev1.PodAffinityTerm, preferred []corev1.WeightedPodAffinityTerm) {
	for s.Chance(percent) {
		required = append(required, s.podTerm())
	}
	for s.Chance(20) {
		preferred = append(preferred, corev1.WeightedPodAffinityTerm{Weight: 1 + s.Int32N(100), PodAffinityTerm: s.podTerm()})
	}
	return required, preferred
}

func (s Source) spread(key, app string) corev1.TopologySpreadConstraint {
	c := corev1.TopologySpreadConstraint{
		TopologyKey: key, MaxSkew: Pick[int32](s, 1, 1, 2, 3), LabelSelector: s.selector(Pick(s, app, app, apps[0])),
		WhenUnsatisfiable:  Pick(s, corev1.DoNotSchedule, corev1.ScheduleAnyway),
		NodeAffinityPolicy: Pick(s, nil, new(corev1.NodeInclusionPolicyIgnore)),
		NodeTaintsPolicy:   Pick(s, nil, new(corev1.NodeInclusionPolicyHonor)),
	}
	if c.WhenUnsatisfiable == corev1.DoNotSchedule && s.Chance(25) {
		c.MinDomains = new(2 + s.Int32N(3))
	}
	if c.LabelSelector != nil && s.Chance(20) {
		c.MatchLabelKeys = []string{"version"}
	}
	return c
}
