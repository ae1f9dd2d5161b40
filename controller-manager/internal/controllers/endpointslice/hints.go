package endpointslice

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// overload is how much more than its fair share of traffic an endpoint may get before hints are withheld.
const overload = 0.2

// balanced reports whether a Service asks for its endpoints to be shared out among zones by their CPUs.
func balanced(service *corev1.Service) bool {
	mode := cmp.Or(service.Annotations[corev1.DeprecatedAnnotationTopologyAwareHints], service.Annotations[corev1.AnnotationTopologyMode])
	return strings.EqualFold(mode, "auto")
}

func zoneOf(node *corev1.Node) string { return node.Labels[corev1.LabelTopologyZone] }

// weightOf guesses how much traffic starts on a node.
func weightOf(node *corev1.Node) int64 {
	_, controlPlane := node.Labels["node-role.kubernetes.io/control-plane"]
	if controlPlane || workload.NodeReadiness(node) != corev1.ConditionTrue {
		return 0
	}
	return node.Status.Allocatable.Cpu().MilliValue()
}

// hint tells proxies which of the ready endpoints to prefer.
func (c *controller) hint(p *loop.Plan, service *corev1.Service, endpoints []discoveryv1.Endpoint) {
	var ready []*discoveryv1.Endpoint
	for i := range endpoints {
		if *endpoints[i].Conditions.Ready {
			ready = append(ready, &endpoints[i])
		}
	}
	if balanced(service) {
		if err := balance(ready, c.nodes.All()); err != nil {
			p.Warn("TopologyAwareHintsDisabled", "No hints are set: %v", err)
		}
		return
	}
	distribution := ptr.Deref(service.Spec.TrafficDistribution, "")
	for _, e := range ready {
		var hints discoveryv1.EndpointHints
		if distribution != "" && e.Zone != nil {
			hints.ForZones = []discoveryv1.ForZone{{Name: *e.Zone}}
		}
		if distribution == corev1.ServiceTrafficDistributionPreferSameNode && e.NodeName != nil {
			hints.ForNodes = []discoveryv1.ForNode{{Name: *e.NodeName}}
		}
		if hints.ForZones != nil || hints.ForNodes != nil {
			e.Hints = &hints
		}
	}
}

// balance gives each endpoint to its own zone, and lends some to the zones that have too few for their CPUs.
func balance(endpoints []*discoveryv1.Endpoint, nodes []*corev1.Node) error {
	weights, total := map[string]float64{}, 0.0
	for _, node := range nodes {
		if weight := float64(weightOf(node)); weight > 0 {
			if zoneOf(node) == "" {
				return fmt.Errorf("node %s has no label %s", node.Name, corev1.LabelTopologyZone)
			}
			weights[zoneOf(node)] += weight
			total += weight
		}
	}
	if len(weights) < 2 {
		return errors.New("the ready nodes are not in several zones")
	}
	surplus, needed := map[string]float64{}, 0
	zones := slices.Sorted(maps.Keys(weights))
	for _, zone := range zones {
		fair := weights[zone] / total * float64(len(endpoints))
		surplus[zone] = -fair
		needed += max(int(math.Ceil(fair/(1+overload))), 1)
	}
	if needed > len(endpoints) {
		return fmt.Errorf("%d ready endpoints cannot be shared evenly enough among %d zones", len(endpoints), len(zones))
	}
	for _, e := range endpoints {
		if e.Zone == nil {
			return fmt.Errorf("pod %s is in no zone", e.TargetRef.Name)
		}
		surplus[*e.Zone]++
	}
	for _, e := range endpoints {
		zone := *e.Zone
		neediest := slices.MinFunc(zones, func(a, b string) int { return cmp.Compare(surplus[a], surplus[b]) })
		if surplus[zone]-surplus[neediest] > 1 || weights[zone] == 0 {
			surplus[zone]--
			surplus[neediest]++
			zone = neediest
		}
		e.Hints = &discoveryv1.EndpointHints{ForZones: []discoveryv1.ForZone{{Name: zone}}}
	}
	return nil
}
