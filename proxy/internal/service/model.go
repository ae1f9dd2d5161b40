package service

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
)

// A Model holds the front ends of all Services, and resolves again only those whose inputs changed.
// Its front ends depend on the present inputs alone, never on their order of arrival.
// It is safe for concurrent use, and keeps the objects that it is given without changing them.
type Model struct {
	mu       sync.Mutex
	node     Node
	services map[types.NamespacedName]*record
	dirty    map[types.NamespacedName]bool
	claims   map[Key][]claim // the first is served
	checks   map[types.NamespacedName]HealthCheck
}

type record struct {
	service   *corev1.Service // nil while only slices are known
	slices    []*discoveryv1.EndpointSlice
	frontends []*Frontend
}

type claim struct {
	*Frontend
	created int64
}

// NewModel returns an empty model.
func NewModel() *Model {
	return &Model{
		services: map[types.NamespacedName]*record{},
		dirty:    map[types.NamespacedName]bool{},
		claims:   map[Key][]claim{},
		checks:   map[types.NamespacedName]HealthCheck{},
	}
}

// SetNode records the node's facts.
func (m *Model) SetNode(node Node) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !reflect.DeepEqual(m.node, node) {
		m.node = node
		for name := range m.services {
			m.dirty[name] = true
		}
	}
}

// UpdateService replaces old with now. Either may be nil.
func (m *Model) UpdateService(old, now *corev1.Service) {
	m.mu.Lock()
	defer m.mu.Unlock()
	svc := cmp.Or(now, old)
	m.touch(svc.Namespace, svc.Name).service = now
}

// UpdateSlice replaces old with now. Either may be nil, and they may belong to different Services.
func (m *Model) UpdateSlice(old, now *discoveryv1.EndpointSlice) {
	m.mu.Lock()
	defer m.mu.Unlock()
	find := func(slice *discoveryv1.EndpointSlice) (r *record, at int, found bool) {
		r = m.touch(slice.Namespace, slice.Labels[discoveryv1.LabelServiceName])
		at, found = slices.BinarySearchFunc(r.slices, slice, func(a, b *discoveryv1.EndpointSlice) int {
			return cmp.Compare(a.Name, b.Name)
		})
		return r, at, found
	}
	if old != nil {
		if r, at, found := find(old); found {
			r.slices = slices.Delete(r.slices, at, at+1)
		}
	}
	if now != nil {
		if r, at, found := find(now); found {
			r.slices[at] = now
		} else {
			r.slices = slices.Insert(r.slices, at, now)
		}
	}
}

func (m *Model) touch(namespace, name string) *record {
	key := types.NamespacedName{Namespace: namespace, Name: name}
	if m.services[key] == nil {
		m.services[key] = &record{}
	}
	m.dirty[key] = true
	return m.services[key]
}

// Flush returns what changed since the last Flush, with one Change for each key.
func (m *Model) Flush() (changes []Change) {
	m.mu.Lock()
	defer m.mu.Unlock()
	before := map[Key]*Frontend{}
	remember := func(key Key) {
		if _, seen := before[key]; !seen {
			before[key] = m.served(key)
		}
	}
	for name := range m.dirty {
		r := m.services[name]
		for _, f := range r.frontends {
			remember(f.Key)
			m.withdraw(f)
		}
		m.resolve(name, r)
		for _, f := range r.frontends {
			remember(f.Key)
			m.claims[f.Key] = append(m.claims[f.Key], claim{f, r.service.CreationTimestamp.Unix()})
			slices.SortStableFunc(m.claims[f.Key], byPrecedence)
		}
	}
	m.dirty = map[types.NamespacedName]bool{}
	for key, old := range before {
		if now := m.served(key); !reflect.DeepEqual(old, now) {
			changes = append(changes, Change{old, now})
		}
	}
	return changes
}

func (m *Model) resolve(name types.NamespacedName, r *record) {
	var check HealthCheck
	r.frontends = nil
	if r.service != nil {
		r.frontends, check = Resolve(r.service, r.slices, m.node)
	} else if len(r.slices) == 0 {
		delete(m.services, name)
	}
	if check.Port != 0 {
		m.checks[name] = check
	} else {
		delete(m.checks, name)
	}
}

func (m *Model) withdraw(f *Frontend) {
	m.claims[f.Key] = slices.DeleteFunc(m.claims[f.Key], func(c claim) bool { return c.Frontend == f })
	if len(m.claims[f.Key]) == 0 {
		delete(m.claims, f.Key)
	}
}

func (m *Model) served(key Key) *Frontend {
	if claims := m.claims[key]; len(claims) > 0 {
		return claims[0].Frontend
	}
	return nil
}

// byPrecedence settles a fight over one key the same way on every node. Anyone may write any external IP, so
// an allocated address goes first, and then the older Service.
func byPrecedence(a, b claim) int {
	return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.created, b.created),
		cmp.Compare(a.Service.Namespace, b.Service.Namespace), cmp.Compare(a.Service.Name, b.Service.Name))
}

// All returns the front ends as of the last Flush, as changes from nothing.
func (m *Model) All() []Change {
	m.mu.Lock()
	defer m.mu.Unlock()
	all := make([]Change, 0, len(m.claims))
	for key := range m.claims {
		all = append(all, Change{New: m.served(key)})
	}
	return all
}

// HealthChecks returns the health checks as of the last Flush.
func (m *Model) HealthChecks() map[types.NamespacedName]HealthCheck {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.checks)
}
