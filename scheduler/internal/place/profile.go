package place

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	configv1 "k8s.io/kube-scheduler/config/v1"
)

// A Plugin is one of upstream's plugins, by which configuration and messages name the rules.
type Plugin uint8

// The plugins. Filters run in this order.
const (
	SchedulingGates Plugin = iota
	PrioritySort
	NodeUnschedulable
	NodeName
	TaintToleration
	NodeAffinity
	NodePorts
	NodeResourcesFit
	VolumeRestrictions
	NodeVolumeLimits
	VolumeBinding
	VolumeZone
	PodTopologySpread
	InterPodAffinity
	DynamicResources
	DefaultPreemption
	NodeResourcesBalancedAllocation
	ImageLocality
	DefaultBinder
	PluginCount
)

var pluginNames = [PluginCount]string{
	"SchedulingGates", "PrioritySort", "NodeUnschedulable", "NodeName", "TaintToleration", "NodeAffinity",
	"NodePorts", "NodeResourcesFit", "VolumeRestrictions", "NodeVolumeLimits", "VolumeBinding", "VolumeZone",
	"PodTopologySpread", "InterPodAffinity", "DynamicResources", "DefaultPreemption",
	"NodeResourcesBalancedAllocation", "ImageLocality", "DefaultBinder",
}

func (p Plugin) String() string { return pluginNames[p] }

// A Profile is the rules for the pods that give its name as their schedulerName.
type Profile struct {
	Name     string
	Filters  [PluginCount]bool
	Weights  [PluginCount]int64 // 0 for a plugin that does not score
	Preempts bool

	// NodeResourcesFit and NodeResourcesBalancedAllocation
	Strategy                        configv1.ScoringStrategyType
	Scored, Balanced                []configv1.ResourceSpec
	Curve                           []configv1.UtilizationShapePoint
	IgnoredResources, IgnoredGroups []string

	// NodeAffinity: what is added to every pod's own. Either may be nil.
	AddedRequired  *nodeaffinity.NodeSelector
	AddedPreferred *nodeaffinity.PreferredSchedulingTerms

	// PodTopologySpread: the constraints of pods that have none. The system's own also score nodes
	// that lack one of the keys.
	DefaultSpread []corev1.TopologySpreadConstraint
	SystemSpread  bool

	// InterPodAffinity
	HardAffinityWeight      int64
	IgnoreOthersPreferences bool
}
