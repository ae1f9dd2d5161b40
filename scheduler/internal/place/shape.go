package place

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1helpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"kermo.dev/scheduler/internal/volumes"
	"kermo.dev/staging/podspec"
)

type digest = [sha256.Size]byte

// A Shape is all of a pod that bears on placement. The replicas of a workload share one.
type Shape struct {
	key     digest
	pod     *corev1.Pod // see essence
	profile *Profile    // nil for the pods of other schedulers

	priority int32
	requests amounts
	ports    []hostPort
	claims   []volumes.Claim
	disks    []volumes.Disk
	terms    []*term // pod affinity and anti-affinity
	invalid  error   // why a selector cannot be read

	users    int             // pods that have this shape, placed or not
	healthy  int32           // how many of them are ready and not leaving
	placed   map[*node]int32 // how many of them are on each node
	counters []*counter      // that count them

	demands   *demands // made when a pod of this shape is first tried
	refusal   *Verdict // the last one, good while the cluster's generation is refusedAt
	refusedAt uint64
}

type hostPort struct {
	ip       string
	protocol corev1.Protocol
	port     int32
}

const anyAddress = "0.0.0.0"

func (p hostPort) collides(q hostPort) bool {
	return p.port == q.port && p.protocol == q.protocol && (p.ip == q.ip || p.ip == anyAddress || q.ip == anyAddress)
}

// essence returns the part of a pod that a Shape is made from. It shares memory with the pod.
func essence(pod *corev1.Pod) *corev1.Pod {
	spec := &pod.Spec
	e := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Labels: pod.Labels},
		Spec: corev1.PodSpec{
			Containers:     containerEssence(pod, spec.Containers, pod.Status.ContainerStatuses),
			InitContainers: containerEssence(pod, spec.InitContainers, pod.Status.InitContainerStatuses),
			Overhead:       spec.Overhead, Resources: spec.Resources, ResourceClaims: spec.ResourceClaims,
			NodeSelector: spec.NodeSelector, Affinity: spec.Affinity, Tolerations: spec.Tolerations,
			TopologySpreadConstraints: spec.TopologySpreadConstraints,
			SchedulerName:             cmp.Or(spec.SchedulerName, corev1.DefaultSchedulerName), SchedulingGates: spec.SchedulingGates,
			Priority: spec.Priority, PreemptionPolicy: spec.PreemptionPolicy,
		},
	}
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
		e.OwnerReferences = []metav1.OwnerReference{{APIVersion: owner.APIVersion, Kind: owner.Kind, Name: owner.Name}}
	}
	if pod.DeletionTimestamp != nil {
		e.DeletionTimestamp = new(metav1.Unix(1, 0)) // that it is terminating matters, not since when
	}
	for _, v := range spec.Volumes {
		if v.Ephemeral != nil {
			e.Name, e.UID = pod.Name, pod.UID // its claim is named after it
		}
		if volumes.Matters(&v) {
			e.Spec.Volumes = append(e.Spec.Volumes, v)
		}
	}
	return e
}

func containerEssence(pod *corev1.Pod, containers []corev1.Container, statuses []corev1.ContainerStatus) []corev1.Container {
	out := make([]corev1.Container, len(containers))
	for i := range containers {
		c := &containers[i]
		out[i].Image, out[i].RestartPolicy = c.Image, c.RestartPolicy
		out[i].Resources.Requests = heldRequests(pod, c, statuses)
		for _, port := range c.Ports {
			if port.HostPort > 0 {
				out[i].Ports = append(out[i].Ports, port)
			}
		}
	}
	return out
}

func digestOf(message interface{ Marshal() ([]byte, error) }) digest {
	encoded, _ := message.Marshal() // generated encoders have no failing case for these types
	return sha256.Sum256(encoded)
}

// shapeOf returns the pod's shape, which the caller must give back with release.
func (c *Cluster) shapeOf(pod *corev1.Pod) *Shape {
	e := essence(pod)
	key := digestOf(e)
	s := c.shapes[key]
	if s == nil {
		s = &Shape{
			key: key, pod: e, profile: c.profiles[e.Spec.SchedulerName], priority: corev1helpers.PodPriority(e),
			requests: c.resources.requestsOf(e), ports: hostPorts(e), placed: map[*node]int32{},
		}
		s.claims, s.disks = volumes.Of(e)
		s.terms, s.invalid = c.termsOf(e)
		c.shapes[key] = s
		c.register(s)
	}
	s.users++
	return s
}

func (c *Cluster) release(s *Shape) {
	if s.users--; s.users == 0 {
		delete(c.shapes, s.key)
		c.unregister(s)
	}
}

func (s *Shape) terminating() bool { return s.pod.DeletionTimestamp != nil }

func hostPorts(pod *corev1.Pod) (ports []hostPort) {
	sidecars := slices.DeleteFunc(slices.Clone(pod.Spec.InitContainers), func(c corev1.Container) bool { return !podspec.IsSidecar(&c) })
	for _, c := range slices.Concat(sidecars, pod.Spec.Containers) {
		for _, p := range c.Ports {
			ports = append(ports, hostPort{cmp.Or(p.HostIP, anyAddress), cmp.Or(p.Protocol, corev1.ProtocolTCP), p.HostPort})
		}
	}
	return ports
}

// demands are what a shape asks of a node by itself, whatever runs on other nodes.
type demands struct {
	key       digest // equal for shapes that ask the same
	needs     []need
	scored    []scoredResource
	balanced  []scoredResource
	required  nodeaffinity.RequiredNodeAffinity
	selective bool     // required may refuse a node
	pinned    []string // if not nil, required refuses every node but these
	preferred *nodeaffinity.PreferredSchedulingTerms
	images    []string
	partners  *matcher // see partnersOf

	spread      []spreadRule
	spreadEpoch uint64 // the cluster's selectorEpoch when spread was made
}

type need struct {
	id       resourceID
	amount   int64
	shortage string // the reason given when a node lacks it
}

func (c *Cluster) demandsOf(s *Shape) *demands {
	if s.demands != nil {
		return s.demands
	}
	spec := &s.pod.Spec
	d := &demands{required: nodeaffinity.GetRequiredNodeAffinity(s.pod), selective: len(spec.NodeSelector) > 0, needs: c.needsOf(s)}
	d.scored, d.balanced = c.scoredResources(s)
	d.partners = partnersOf(s.terms)
	own := corev1.PodSpec{NodeSelector: spec.NodeSelector, Tolerations: spec.Tolerations, SchedulerName: spec.SchedulerName}
	if spec.Affinity != nil && spec.Affinity.NodeAffinity != nil {
		affinity := spec.Affinity.NodeAffinity
		own.Affinity = &corev1.Affinity{NodeAffinity: affinity}
		if required := affinity.RequiredDuringSchedulingIgnoredDuringExecution; required != nil {
			d.selective, d.pinned = true, pinnedNames(required)
		}
		if terms := affinity.PreferredDuringSchedulingIgnoredDuringExecution; len(terms) > 0 {
			var err error
			d.preferred, err = nodeaffinity.NewPreferredSchedulingTerms(terms)
			s.invalid = cmp.Or(s.invalid, err)
		}
	}
	d.key = sha256.Sum256(fmt.Append(nil, digestOf(&own), s.requests, s.ports))
	for container := range podspec.Containers(spec) {
		image := container.Image
		if strings.LastIndex(image, ":") <= strings.LastIndex(image, "/") {
			image += ":latest"
		}
		d.images = append(d.images, image)
	}
	s.demands = d
	return d
}

func (c *Cluster) needsOf(s *Shape) (needs []need) {
	for i, amount := range s.requests {
		id, name := resourceID(i), string(c.resources[i])
		group, _, extended := strings.Cut(name, "/")
		extended = extended && !strings.HasSuffix(group, "kubernetes.io")
		switch {
		case amount == 0, id == scoredCPU, id == scoredMemory:
		case extended && (slices.Contains(s.profile.IgnoredResources, name) || slices.Contains(s.profile.IgnoredGroups, group)):
		case id == podSlots:
			needs = append(needs, need{id, amount, "Too many pods"})
		default:
			needs = append(needs, need{id, amount, "Insufficient " + name})
		}
	}
	return needs
}

// pinnedNames returns the nodes that a selector names, as a DaemonSet's pods do, or nil if a term names none.
func pinnedNames(selector *corev1.NodeSelector) (names []string) {
	for _, term := range selector.NodeSelectorTerms {
		i := slices.IndexFunc(term.MatchFields, func(r corev1.NodeSelectorRequirement) bool {
			return r.Key == metav1.ObjectNameField && r.Operator == corev1.NodeSelectorOpIn
		})
		if i < 0 {
			return nil
		}
		names = append(names, term.MatchFields[i].Values...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}
