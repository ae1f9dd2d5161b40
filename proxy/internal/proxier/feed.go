package proxier

import (
	"cmp"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"kermo.dev/proxy/internal/service"
	"kermo.dev/staging/kube"
)

// maxTriggers bounds the change times that wait to be measured.
const maxTriggers = 10000

// A feed passes the API's changes to the model and wakes the loop.
type feed struct {
	sources []kube.Source
	changed chan struct{}

	mu       sync.Mutex
	node     *corev1.Node // the last one seen: a deleted Node's addresses are still the host's
	triggers []time.Time  // when the causes of the waiting endpoint changes happened
}

func newFeed(conn *kube.Conn, nodeName string, model *service.Model, metrics *metrics) *feed {
	f := &feed{changed: make(chan struct{}, 1), node: &corev1.Node{}}
	services := kube.NewInformer(kube.For[corev1.Service](conn), kube.InformerOptions[corev1.Service]{
		LabelSelector: "!service.kubernetes.io/service-proxy-name",
		Transform: func(svc *corev1.Service) {
			svc.Labels, svc.Annotations, svc.ManagedFields, svc.Spec.Selector = nil, nil, nil, nil
		},
	})
	services.OnChange(func(old, now *corev1.Service) {
		model.UpdateService(old, now)
		metrics.serviceChanges.Inc()
		f.wake()
	})
	slices := kube.NewInformer(kube.For[discoveryv1.EndpointSlice](conn), kube.InformerOptions[discoveryv1.EndpointSlice]{
		LabelSelector: "!" + corev1.IsHeadlessService, Transform: trimSlice,
	})
	slices.OnChange(func(old, now *discoveryv1.EndpointSlice) {
		model.UpdateSlice(old, now)
		metrics.endpointChanges.Inc()
		if now != nil && slices.HasSynced() && (old == nil || trigger(old) != trigger(now)) {
			f.noteTrigger(trigger(now))
		}
		f.wake()
	})
	nodes := kube.NewInformer(kube.For[corev1.Node](conn), kube.InformerOptions[corev1.Node]{FieldSelector: "metadata.name=" + nodeName})
	nodes.OnChange(func(old, now *corev1.Node) {
		f.mu.Lock()
		f.node = cmp.Or(now, old)
		f.mu.Unlock()
		f.wake()
	})
	f.sources = []kube.Source{services, slices, nodes}
	return f
}

func trimSlice(slice *discoveryv1.EndpointSlice) {
	slice.ManagedFields, slice.OwnerReferences = nil, nil
	slice.Labels = map[string]string{discoveryv1.LabelServiceName: slice.Labels[discoveryv1.LabelServiceName]}
	for i := range slice.Endpoints {
		e := &slice.Endpoints[i]
		e.TargetRef, e.Hostname, e.Zone, e.DeprecatedTopology = nil, nil, nil, nil
	}
}

func trigger(slice *discoveryv1.EndpointSlice) string {
	return slice.Annotations[corev1.EndpointsLastChangeTriggerTime]
}

func (f *feed) noteTrigger(text string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if at, err := time.Parse(time.RFC3339Nano, text); err == nil && len(f.triggers) < maxTriggers {
		f.triggers = append(f.triggers, at)
	}
}

func (f *feed) wake() {
	select {
	case f.changed <- struct{}{}:
	default:
	}
}

func (f *feed) take() (node *corev1.Node, triggers []time.Time) {
	f.mu.Lock()
	defer f.mu.Unlock()
	triggers, f.triggers = f.triggers, nil
	return f.node, triggers
}
