package place

import (
	"cmp"
	"maps"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/scheduler/internal/volumes"
)

// A Cluster is the scheduler's picture of the cluster, its own reservations included.
type Cluster struct {
	// Storage is the picture of claims and volumes. Follow a change to it with StorageChanged.
	Storage *volumes.Catalog

	profiles  map[string]*Profile
	resources resourceNames

	nodes       []*node // by slot; those without an object are vacant or known only from their pods
	nodesByName map[string]*node
	vacant      []*node
	nodeCount   int
	images      map[string]*image
	newest      *node // the head of the list of nodes by their last change

	shapes        map[digest]*Shape
	shapesByLabel map[label]set[*Shape]
	priorities    map[int32]int                // placed pods by priority
	claimUsers    map[types.NamespacedName]int // placed pods by the claims they use
	nominated     set[*node]                   // nodes that have nominees

	topologies   map[string]*topology
	hostnames    *topology
	scopes       map[scopeKey]*scope
	counters     map[counterKey]*counter
	counterIndex matcherIndex[*counter]
	terms        map[termKey]*term
	termIndex    matcherIndex[*term]
	rankings     map[string]*ranking
	sighted      map[string]uint64 // the round in which a ranking that does not exist was last wanted

	namespaces    map[string]labels.Set
	selectors     map[string]map[workload]labels.Selector // by namespace
	selectorEpoch uint64
	budgets       map[string]map[string]*budget // by namespace and name

	generation uint64 // counts changes
	round      uint64 // counts the times that a ranking was wanted
	changes    []Change
	candidates []candidate // scratch space
	special    []*node     // scratch space
	probe      corev1.Node // scratch space
}

type set[T comparable] map[T]struct{}

func (s set[T]) has(v T) bool {
	_, ok := s[v]
	return ok
}

// count adds delta to m[key], and keeps no zeros.
func count[K comparable, N int | int32](m map[K]N, key K, delta N) {
	if sum := m[key] + delta; sum == 0 {
		delete(m, key)
	} else {
		m[key] = sum
	}
}

// put sets m[outer][inner].
func put[O, I comparable, V any, M ~map[I]V](m map[O]M, outer O, inner I, value V) {
	if m[outer] == nil {
		m[outer] = M{}
	}
	m[outer][inner] = value
}

// drop deletes m[outer][inner], and keeps no empty maps.
func drop[O, I comparable, V any, M ~map[I]V](m map[O]M, outer O, inner I) {
	delete(m[outer], inner)
	if len(m[outer]) == 0 {
		delete(m, outer)
	}
}

// NewCluster returns an empty cluster that schedules by the given profiles.
func NewCluster(profiles []*Profile) *Cluster {
	c := &Cluster{
		Storage: volumes.NewCatalog(), profiles: map[string]*Profile{}, resources: newResourceNames(),
		nodesByName: map[string]*node{}, images: map[string]*image{},
		shapes: map[digest]*Shape{}, shapesByLabel: map[label]set[*Shape]{},
		priorities: map[int32]int{}, claimUsers: map[types.NamespacedName]int{}, nominated: set[*node]{},
		topologies: map[string]*topology{}, terms: map[termKey]*term{}, termIndex: matcherIndex[*term]{},
		rankings: map[string]*ranking{}, sighted: map[string]uint64{},
		namespaces: map[string]labels.Set{}, selectors: map[string]map[workload]labels.Selector{}, selectorEpoch: 1,
		budgets: map[string]map[string]*budget{},
	}
	c.forgetCounters()
	c.hostnames = c.topology(corev1.LabelHostname)
	for _, p := range profiles {
		c.profiles[p.Name] = p
	}
	return c
}

// Schedules reports whether a pod asks for one of the cluster's profiles.
func (c *Cluster) Schedules(pod *corev1.Pod) bool {
	return c.profiles[cmp.Or(pod.Spec.SchedulerName, corev1.DefaultSchedulerName)] != nil
}

// SetNamespace records a namespace's labels, nil if it is gone.
func (c *Cluster) SetNamespace(name string, set map[string]string) {
	if maps.Equal(c.namespaces[name], set) {
		return
	}
	if set == nil {
		delete(c.namespaces, name)
	} else {
		c.namespaces[name] = set
	}
	for _, k := range c.counters {
		if k.matcher.readsNamespaceLabels() {
			c.forgetCounters()
			break
		}
	}
	c.record(Change{kind: namespaceChanged})
}

// A workload is a Service, or a controller of pods.
type workload struct{ kind, name string }

// SetSelector records the pod selector of a Service, ReplicaSet, StatefulSet or ReplicationController,
// nil if it is gone or has none. Default spread constraints count the pods that these select.
func (c *Cluster) SetSelector(kind, namespace, name string, selector labels.Selector) {
	key := workload{kind, name}
	switch old := c.selectors[namespace][key]; {
	case old == nil && selector == nil, old != nil && selector != nil && old.String() == selector.String():
		return
	case selector == nil:
		drop(c.selectors, namespace, key)
	default:
		put(c.selectors, namespace, key, selector)
	}
	c.selectorEpoch++
	c.record(Change{kind: selectorChanged, namespace: namespace})
}

// StorageChanged follows a change to Storage: of one claim, or of anything else if claim is empty.
func (c *Cluster) StorageChanged(namespace, claim string) {
	c.record(Change{kind: storageChanged, namespace: namespace, claim: claim})
}
