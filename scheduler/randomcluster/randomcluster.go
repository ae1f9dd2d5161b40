// Package randomcluster draws valid nodes, pods and storage from a small vocabulary, so that the
// scheduling rules meet often. It is for tests: those against the plain reference, and those against
// upstream's scheduler. No program links it.
package randomcluster

import (
	"fmt"
	"math/rand/v2"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Namespaces are the namespaces of the pods, with their labels.
var Namespaces = map[string]map[string]string{"one": {"team": "red"}, "two": {"team": "blue"}}

// Priorities are the priority classes of the pods.
var Priorities = map[string]int32{"low": 10, "middle": 100, "high": 1000}

var (
	apps   = []string{"web", "db", "cache"}
	zones  = []string{"a", "b", "c"}
	images = []string{"example.com/small:1", "example.com/large:1", "example.com/plain"}
)

const gpu = "example.com/gpu"

// Configuration returns a KubeSchedulerConfiguration with the profiles that pods ask for, their
// names behind a prefix.
func Configuration(prefix string) string {
	return strings.ReplaceAll(`
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
profiles:
- schedulerName: PREFIXstandard
- schedulerName: PREFIXpacking
  plugins:
    score: {enabled: [{name: NodeResourcesFit, weight: 4}], disabled: [{name: ImageLocality}]}
  pluginConfig:
  - name: NodeResourcesFit
    args:
      scoringStrategy:
        type: MostAllocated
        resources: [{name: cpu, weight: 3}, {name: memory}, {name: example.com/gpu, weight: 2}]
  - name: NodeResourcesBalancedAllocation
    args: {resources: [{name: cpu}, {name: memory}, {name: example.com/gpu}]}
  - name: InterPodAffinity
    args: {hardPodAffinityWeight: 30, ignorePreferredTermsOfExistingPods: true}
- schedulerName: PREFIXcurved
  plugins:
    filter: {disabled: [{name: TaintToleration}]}
  pluginConfig:
  - name: NodeResourcesFit
    args:
      ignoredResourceGroups: [example.com]
      scoringStrategy:
        type: RequestedToCapacityRatio
        requestedToCapacityRatio:
          shape: [{utilization: 10, score: 0}, {utilization: 60, score: 10}, {utilization: 90, score: 3}]
  - name: PodTopologySpread
    args:
      defaultingType: List
      defaultConstraints:
      - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: DoNotSchedule}
      - {maxSkew: 2, topologyKey: rack, whenUnsatisfiable: ScheduleAnyway}
  - name: NodeAffinity
    args:
      addedAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms: [{matchExpressions: [{key: rack, operator: NotIn, values: ["4"]}]}]
        preferredDuringSchedulingIgnoredDuringExecution:
        - {weight: 20, preference: {matchExpressions: [{key: disk, operator: Exists}]}}
`, "PREFIX", prefix)
}

// A Source draws objects. The same seed gives the same ones.
type Source struct{ *rand.Rand }

// New returns the source for a seed.
func New(seed uint64) Source { return Source{rand.New(rand.NewPCG(seed, 0))} }

// Chance is true in about the given percentage of calls.
func (s Source) Chance(percent int) bool { return s.IntN(100) < percent }

// Pick returns one of the choices.
func Pick[T any](s Source, choices ...T) T { return choices[s.IntN(len(choices))] }

func (s Source) quantity(choices ...string) resource.Quantity {
	return resource.MustParse(Pick(s, choices...))
}

// Node draws a node.
func (s Source) Node(name string) *corev1.Node {
	n := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{}}}
	label := func(percent int, key, value string) {
		if s.Chance(percent) {
			n.Labels[key] = value
		}
	}
	label(95, corev1.LabelHostname, name)
	label(5, corev1.LabelHostname, "shared")
	label(90, corev1.LabelTopologyZone, Pick(s, zones...))
	label(85, "rack", fmt.Sprint(1+s.IntN(4)))
	label(50, "disk", Pick(s, "ssd", "hdd"))
	for _, effect := range []corev1.TaintEffect{corev1.TaintEffectNoSchedule, corev1.TaintEffectNoExecute, corev1.TaintEffectPreferNoSchedule} {
		if s.Chance(8) {
			n.Spec.Taints = append(n.Spec.Taints, corev1.Taint{Key: Pick(s, "dedicated", "spot"), Value: "yes", Effect: effect})
		}
	}
	n.Spec.Unschedulable = s.Chance(5)
	n.Status.Allocatable = corev1.ResourceList{
		"cpu": s.quantity("2", "4", "8", "3500m"), "memory": s.quantity("4Gi", "8Gi", "16Gi"),
		"pods": s.quantity("3", "10", "110"), "ephemeral-storage": s.quantity("10Gi", "100Gi"),
	}
	if s.Chance(40) {
		n.Status.Allocatable[gpu] = s.quantity("1", "4")
	}
	n.Status.Capacity = n.Status.Allocatable
	for i, name := range []string{images[0], images[1], images[2] + ":latest"} {
		if s.Chance(25) {
			n.Status.Images = append(n.Status.Images, corev1.ContainerImage{Names: []string{name}, SizeBytes: []int64{90 << 20, 2 << 30, 500 << 20}[i]})
		}
	}
	return n
}

// Service draws a Service that selects some pods.
func (s Source) Service(name string) *corev1.Service {
	return &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace(), Name: name},
		Spec: corev1.ServiceSpec{
			ClusterIP: corev1.ClusterIPNone,
			Selector:  Pick(s, map[string]string{"app": Pick(s, apps...)}, map[string]string{"version": "1"}),
		},
	}
}

// ReplicaSets returns the controllers that pods name as their owners.
func ReplicaSets() (sets []*appsv1.ReplicaSet) {
	for _, app := range apps {
		labels := map[string]string{"app": app}
		sets = append(sets, &appsv1.ReplicaSet{
			ObjectMeta: metav1.ObjectMeta{Namespace: "one", Name: app},
			Spec: appsv1.ReplicaSetSpec{Selector: &metav1.LabelSelector{MatchLabels: labels}, Template: corev1.PodTemplateSpec{
				ObjectMeta: metav1.ObjectMeta{Labels: labels},
				Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "app", Image: images[0]}}},
			}},
		})
	}
	return sets
}

func (s Source) namespace() string { return Pick(s, "one", "one", "one", "two") }
