package config

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	configv1 "k8s.io/kube-scheduler/config/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/scheduler/internal/place"
	"kermo.dev/staging/configfile"
)

var (
	cpuAndMemory = []configv1.ResourceSpec{{Name: "cpu", Weight: 1}, {Name: "memory", Weight: 1}}
	systemSpread = []corev1.TopologySpreadConstraint{
		{TopologyKey: corev1.LabelHostname, MaxSkew: 3, WhenUnsatisfiable: corev1.ScheduleAnyway},
		{TopologyKey: corev1.LabelTopologyZone, MaxSkew: 5, WhenUnsatisfiable: corev1.ScheduleAnyway},
	}
)

// arguments applies a profile's pluginConfig, and returns its time limit for binding volumes.
func (l *loader) arguments(at string, list []configv1.PluginConfig, p *place.Profile) time.Duration {
	p.Strategy, p.Scored, p.Balanced = configv1.LeastAllocated, cpuAndMemory, cpuAndMemory
	p.DefaultSpread, p.SystemSpread, p.HardAffinityWeight = systemSpread, true, 1
	volumeSeconds := int64(600)
	for i, entry := range list {
		name, args := fmt.Sprintf("%s[%d].name", at, i), fmt.Sprintf("%s[%d].args", at, i)
		plugin, known := pluginNamed(entry.Name)
		if !known {
			l.refuse(name, "there is no plugin %q", entry.Name)
			continue
		}
		if slices.ContainsFunc(list[:i], func(earlier configv1.PluginConfig) bool { return earlier.Name == entry.Name }) {
			l.refuse(name, "%s is configured twice", plugin)
		}
		switch plugin {
		case place.NodeResourcesFit:
			l.fit(args, decode[configv1.NodeResourcesFitArgs](l, args, entry), p)
		case place.NodeResourcesBalancedAllocation:
			p.Balanced = l.resources(args+".resources", decode[configv1.NodeResourcesBalancedAllocationArgs](l, args, entry).Resources, 1)
		case place.NodeAffinity:
			l.addedAffinity(args+".addedAffinity", decode[configv1.NodeAffinityArgs](l, args, entry).AddedAffinity, p)
		case place.PodTopologySpread:
			l.spread(args, decode[configv1.PodTopologySpreadArgs](l, args, entry), p)
		case place.InterPodAffinity:
			a := decode[configv1.InterPodAffinityArgs](l, args, entry)
			p.HardAffinityWeight, p.IgnoreOthersPreferences = int64(ptr.Deref(a.HardPodAffinityWeight, 1)), a.IgnorePreferredTermsOfExistingPods
			l.within(args+".hardPodAffinityWeight", p.HardAffinityWeight, 0, 100)
		case place.VolumeBinding:
			a := decode[configv1.VolumeBindingArgs](l, args, entry)
			volumeSeconds = ptr.Deref(a.BindTimeoutSeconds, volumeSeconds)
			l.within(args+".bindTimeoutSeconds", volumeSeconds, 0, maxSeconds)
			if a.Shape != nil {
				l.warn(args+".shape", "nodes are not scored by storage capacity")
			}
		case place.DefaultPreemption:
			a := decode[configv1.DefaultPreemptionArgs](l, args, entry)
			l.within(args+".minCandidateNodesPercentage", int64(ptr.Deref(a.MinCandidateNodesPercentage, 0)), 0, 100)
			l.within(args+".minCandidateNodesAbsolute", int64(ptr.Deref(a.MinCandidateNodesAbsolute, 0)), 0, 1<<31)
			l.warn(args, "preemption considers every node")
		case place.DynamicResources:
			decode[configv1.DynamicResourcesArgs](l, args, entry)
			l.warn(args, "pods with resource claims stay Pending")
		default:
			if entry.Args.Raw != nil {
				l.warn(args, entry.Name+" takes no arguments")
			}
		}
	}
	return time.Duration(volumeSeconds) * time.Second
}

// decode reads a plugin's arguments, and places complaints in the enclosing file.
func decode[T any](l *loader, at string, entry configv1.PluginConfig) *T {
	args := new(T)
	docs, err := configfile.Parse(at, entry.Args.Raw)
	var complaints []error
	if len(docs) == 1 {
		if kind := entry.Name + "Args"; cmp.Or(docs[0].Kind, kind) != kind {
			l.refuse(at+".kind", "found %s, but these are the arguments of %s", docs[0].Kind, entry.Name)
		}
		complaints, err = docs[0].Decode(args)
	}
	for _, complaint := range append(complaints, err) {
		if problem, ok := errors.AsType[*configfile.Problem](complaint); ok {
			l.refuse(strings.TrimSuffix(at+"."+problem.Field, "."), "%s", problem.Cause)
		} else if complaint != nil {
			l.refuse(at, "%v", complaint)
		}
	}
	return args
}

func (l *loader) qualifiedName(field, name string) {
	if problems := validation.IsQualifiedName(name); len(problems) > 0 {
		l.refuse(field, "%q is not a valid name: %s", name, problems[0])
	}
}

func (l *loader) fit(at string, args *configv1.NodeResourcesFitArgs, p *place.Profile) {
	p.IgnoredResources, p.IgnoredGroups = args.IgnoredResources, args.IgnoredResourceGroups
	for i, name := range p.IgnoredResources {
		l.qualifiedName(fmt.Sprintf("%s.ignoredResources[%d]", at, i), name)
	}
	for i, group := range p.IgnoredGroups {
		field := fmt.Sprintf("%s.ignoredResourceGroups[%d]", at, i)
		if l.qualifiedName(field, group); strings.Contains(group, "/") {
			l.refuse(field, "a group is the part of a name before its slash")
		}
	}
	strategy := args.ScoringStrategy
	if strategy == nil {
		return
	}
	at += ".scoringStrategy"
	p.Strategy, p.Scored = strategy.Type, l.resources(at+".resources", strategy.Resources, 100)
	switch strategy.Type {
	case configv1.LeastAllocated, configv1.MostAllocated:
		if strategy.RequestedToCapacityRatio != nil {
			l.warn(at+".requestedToCapacityRatio", "the type is "+string(strategy.Type))
		}
	case configv1.RequestedToCapacityRatio:
		p.Curve = ptr.Deref(strategy.RequestedToCapacityRatio, configv1.RequestedToCapacityRatioParam{}).Shape
		l.curve(at+".requestedToCapacityRatio.shape", p.Curve)
	default:
		l.refuse(at+".type", "%q is not LeastAllocated, MostAllocated or RequestedToCapacityRatio", strategy.Type)
	}
}

func (l *loader) curve(at string, points []configv1.UtilizationShapePoint) {
	if len(points) == 0 {
		l.refuse(at, "needs at least one point")
	}
	least := int64(0)
	for i, point := range points {
		l.within(fmt.Sprintf("%s[%d].utilization", at, i), int64(point.Utilization), least, 100)
		l.within(fmt.Sprintf("%s[%d].score", at, i), int64(point.Score), 0, 10)
		least = int64(point.Utilization) + 1
	}
}

func (l *loader) resources(at string, list []configv1.ResourceSpec, maxWeight int64) []configv1.ResourceSpec {
	if len(list) == 0 {
		return cpuAndMemory
	}
	for i := range list {
		field := fmt.Sprintf("%s[%d]", at, i)
		list[i].Weight = cmp.Or(list[i].Weight, 1)
		l.within(field+".weight", list[i].Weight, 1, maxWeight)
		l.qualifiedName(field+".name", list[i].Name)
		if slices.ContainsFunc(list[:i], func(earlier configv1.ResourceSpec) bool { return earlier.Name == list[i].Name }) {
			l.refuse(field+".name", "%s is listed twice", list[i].Name)
		}
	}
	return list
}

func (l *loader) addedAffinity(at string, affinity *corev1.NodeAffinity, p *place.Profile) {
	if affinity == nil {
		return
	}
	var err error
	if required := affinity.RequiredDuringSchedulingIgnoredDuringExecution; required != nil {
		if p.AddedRequired, err = nodeaffinity.NewNodeSelector(required); err != nil {
			l.refuse(at+".requiredDuringSchedulingIgnoredDuringExecution", "%v", err)
		}
	}
	if preferred := affinity.PreferredDuringSchedulingIgnoredDuringExecution; len(preferred) > 0 {
		if p.AddedPreferred, err = nodeaffinity.NewPreferredSchedulingTerms(preferred); err != nil {
			l.refuse(at+".preferredDuringSchedulingIgnoredDuringExecution", "%v", err)
		}
	}
}

func (l *loader) spread(at string, args *configv1.PodTopologySpreadArgs, p *place.Profile) {
	switch cmp.Or(args.DefaultingType, configv1.SystemDefaulting) {
	case configv1.SystemDefaulting:
		if len(args.DefaultConstraints) > 0 {
			l.refuse(at+".defaultingType", "must be List when defaultConstraints are given")
		}
		return
	case configv1.ListDefaulting:
	default:
		l.refuse(at+".defaultingType", "%q is not System or List", args.DefaultingType)
	}
	p.DefaultSpread, p.SystemSpread = args.DefaultConstraints, false
	for i, c := range p.DefaultSpread {
		field := fmt.Sprintf("%s.defaultConstraints[%d]", at, i)
		l.within(field+".maxSkew", int64(c.MaxSkew), 1, 1<<31)
		l.qualifiedName(field+".topologyKey", c.TopologyKey)
		if c.WhenUnsatisfiable != corev1.DoNotSchedule && c.WhenUnsatisfiable != corev1.ScheduleAnyway {
			l.refuse(field+".whenUnsatisfiable", "%q is not DoNotSchedule or ScheduleAnyway", c.WhenUnsatisfiable)
		}
		if c.LabelSelector != nil {
			l.refuse(field+".labelSelector", "must not be set: it is taken from each pod's Services and controller")
		}
		if len(c.MatchLabelKeys) > 0 {
			l.warn(field+".matchLabelKeys", "the selector is taken from each pod's Services and controller")
		}
		if slices.ContainsFunc(p.DefaultSpread[:i], func(earlier corev1.TopologySpreadConstraint) bool {
			return earlier.TopologyKey == c.TopologyKey && earlier.WhenUnsatisfiable == c.WhenUnsatisfiable
		}) {
			l.refuse(field, "another constraint has the same topologyKey and whenUnsatisfiable")
		}
	}
}
