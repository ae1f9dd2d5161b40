package config

import (
	"fmt"
	"slices"

	configv1 "k8s.io/kube-scheduler/config/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/scheduler/internal/place"
)

// A selection is the plugins that are on at one extension point, with their weights. 0 is off.
type selection [place.PluginCount]int64

// defaults has every plugin, with upstream's weights.
func defaults() (s selection) {
	for p := range s {
		s[p] = 1
	}
	s[place.TaintToleration] = 3
	s[place.NodeAffinity], s[place.PodTopologySpread], s[place.InterPodAffinity] = 2, 2, 2
	return s
}

var (
	preFilters = []place.Plugin{
		place.NodeAffinity, place.NodePorts, place.NodeResourcesFit, place.VolumeRestrictions, place.NodeVolumeLimits,
		place.VolumeBinding, place.VolumeZone, place.PodTopologySpread, place.InterPodAffinity, place.DynamicResources,
	}
	filters = append([]place.Plugin{place.NodeUnschedulable, place.NodeName, place.TaintToleration}, preFilters...)
	scorers = []place.Plugin{
		place.TaintToleration, place.NodeAffinity, place.NodeResourcesFit, place.VolumeBinding, place.PodTopologySpread,
		place.InterPodAffinity, place.NodeResourcesBalancedAllocation, place.ImageLocality,
	}
	reservers = []place.Plugin{place.VolumeBinding, place.DynamicResources}
)

func pluginNamed(name string) (place.Plugin, bool) {
	for p := range place.PluginCount {
		if p.String() == name {
			return p, true
		}
	}
	return 0, false
}

func (l *loader) plugins(at string, spec *configv1.Plugins, p *place.Profile) {
	var all []place.Plugin
	for plugin := range place.PluginCount {
		all = append(all, plugin)
	}
	multi := l.selection(at+".multiPoint", spec.MultiPoint, defaults(), all)
	point := func(name string, set configv1.PluginSet, possible ...place.Plugin) selection {
		return l.selection(at+"."+name, set, multi, possible)
	}
	for plugin, weight := range point("filter", spec.Filter, filters...) {
		p.Filters[plugin] = weight > 0
	}
	p.Weights = point("score", spec.Score, scorers...)
	p.Weights[place.VolumeBinding] = 0 // upstream's scores only behind an alpha gate
	p.Preempts = point("postFilter", spec.PostFilter, place.DefaultPreemption, place.DynamicResources)[place.DefaultPreemption] > 0

	if point("queueSort", spec.QueueSort, place.PrioritySort)[place.PrioritySort] == 0 {
		l.refuse(at+".queueSort", "PrioritySort must be enabled: there is no other order")
	}
	if point("bind", spec.Bind, place.DefaultBinder)[place.DefaultBinder] == 0 {
		l.refuse(at+".bind", "DefaultBinder must be enabled: there is no other way to bind")
	}
	if point("preEnqueue", spec.PreEnqueue, place.SchedulingGates, place.DynamicResources, place.DefaultPreemption)[place.SchedulingGates] == 0 {
		l.warn(at+".preEnqueue", "SchedulingGates stays on, since the API binds no gated pod")
	}
	// A plugin's preparing steps follow its main one.
	follows := func(name string, set configv1.PluginSet, isOn func(place.Plugin) bool, possible ...place.Plugin) {
		on := point(name, set, possible...)
		for _, plugin := range possible {
			if on[plugin] == 0 && multi[plugin] > 0 && isOn(plugin) {
				l.warn(at+"."+name, fmt.Sprintf("%s stays on here while its filter or score is on", plugin))
			}
		}
	}
	filtering := func(plugin place.Plugin) bool { return p.Filters[plugin] }
	follows("preFilter", spec.PreFilter, filtering, preFilters...)
	follows("preScore", spec.PreScore, func(plugin place.Plugin) bool { return p.Weights[plugin] > 0 }, scorers...)
	follows("reserve", spec.Reserve, filtering, reservers...)
	follows("preBind", spec.PreBind, filtering, reservers...)
	point("permit", spec.Permit)
	point("postBind", spec.PostBind)
	for _, newer := range []string{"placementGenerate", "placementScore", "podGroupPostFilter"} {
		if l.doc.Has(at + "." + newer) {
			l.refuse(at+"."+newer, "unknown field")
		}
	}
}

// selection applies one extension point's lists to what it inherits.
func (l *loader) selection(at string, set configv1.PluginSet, inherited selection, possible []place.Plugin) (s selection) {
	for _, plugin := range possible {
		s[plugin] = inherited[plugin]
	}
	for i, entry := range set.Disabled {
		if plugin, known := pluginNamed(entry.Name); known {
			s[plugin] = 0
		} else if entry.Name == "*" {
			s = selection{}
		} else {
			l.warn(fmt.Sprintf("%s.disabled[%d].name", at, i), fmt.Sprintf("there is no plugin %q", entry.Name))
		}
	}
	for i, entry := range set.Enabled {
		field := fmt.Sprintf("%s.enabled[%d]", at, i)
		weight := int64(ptr.Deref(entry.Weight, 0))
		l.within(field+".weight", weight, 0, 1<<31)
		switch plugin, known := pluginNamed(entry.Name); {
		case !known:
			l.refuse(field+".name", "there is no plugin %q", entry.Name)
		case !slices.Contains(possible, plugin):
			l.refuse(field+".name", "%s has nothing to do at this extension point", plugin)
		case slices.ContainsFunc(set.Enabled[:i], func(earlier configv1.Plugin) bool { return earlier.Name == entry.Name }):
			l.refuse(field+".name", "%s is enabled twice", plugin)
		default:
			s[plugin] = max(weight, 1)
		}
	}
	return s
}
