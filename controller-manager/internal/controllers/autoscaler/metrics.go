package autoscaler

import (
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// meter reads the metrics of one target.
type meter struct {
	*pass
	selector labels.Selector
	targets  []*corev1.Pod
}

// reading is a value in thousandths, averaged over a window that ends at a time.
type reading struct {
	milli  int64
	at     time.Time
	window time.Duration
}

// item holds what is read here of a custom or external metric, in any version of their APIs.
type item struct {
	DescribedObject struct{ Name string }
	Value           resource.Quantity
}

// podUsage is an entry of the resource metrics API. Only there is the window a duration, and not a number.
type podUsage struct {
	Metadata   struct{ Name string }
	Timestamp  metav1.Time
	Window     metav1.Duration
	Containers []struct {
		Name  string
		Usage corev1.ResourceList
	}
}

var errNoReadings = errors.New("the metrics API has no readings")

func fetch[T any](m meter, path string, query url.Values) ([]T, error) {
	var list struct{ Items []T }
	ctx, server := m.Live()
	if err := server.Read(ctx, path+"?"+query.Encode(), &list); err != nil {
		return nil, fmt.Errorf("reading %s: %w", path, err)
	}
	if len(list.Items) == 0 {
		return nil, errNoReadings
	}
	return list.Items, nil
}

// fetchNamed reads a custom or external metric. Parameter is the one that takes the metric's own selector.
func (m meter) fetchNamed(path string, metric autoscalingv2.MetricIdentifier, parameter string, query url.Values) ([]item, error) {
	if metric.Selector != nil {
		selector, err := metav1.LabelSelectorAsSelector(metric.Selector)
		if err != nil {
			return nil, err
		}
		query.Set(parameter, selector.String())
	}
	return fetch[item](m, path+"/"+url.PathEscape(metric.Name), query)
}

// fetchCustom reads a custom metric of something in the autoscaler's namespace. Adapters differ in the versions
// that they register, so it takes the first of the group's, which come in order of preference, that it can read.
func (m meter) fetchCustom(of string, metric autoscalingv2.MetricIdentifier, query url.Values) ([]item, error) {
	const path = "/apis/custom.metrics.k8s.io"
	var group metav1.APIGroup
	ctx, server := m.Live()
	if err := server.Read(ctx, path, &group); err != nil {
		return nil, fmt.Errorf("reading %s, which a metrics adapter must serve: %w", path, err)
	}
	for _, served := range group.Versions {
		if served.Version == "v1beta1" || served.Version == "v1beta2" {
			return m.fetchNamed(path+"/"+served.Version+"/namespaces/"+m.hpa.Namespace+"/"+of, metric, "metricLabelSelector", query)
		}
	}
	return nil, errors.New(path + " has neither v1beta1 nor v1beta2")
}

// read returns the size that a metric asks for and a phrase that names it, and fills in its status.
func (m meter) read(spec autoscalingv2.MetricSpec, status *autoscalingv2.MetricStatus) (size int32, name string, err error) {
	var items []item
	switch status.Type = spec.Type; {
	case spec.Resource != nil:
		status.Resource = &autoscalingv2.ResourceMetricStatus{Name: spec.Resource.Name}
		size, err = m.readResource(spec.Resource.Name, "", spec.Resource.Target, &status.Resource.Current)
		return size, "the pods' use of " + string(spec.Resource.Name), err
	case spec.ContainerResource != nil:
		source := spec.ContainerResource
		status.ContainerResource = &autoscalingv2.ContainerResourceMetricStatus{Name: source.Name, Container: source.Container}
		size, err = m.readResource(source.Name, source.Container, source.Target, &status.ContainerResource.Current)
		return size, fmt.Sprintf("container %s's use of %s", source.Container, source.Name), err
	case spec.Pods != nil:
		status.Pods = &autoscalingv2.PodsMetricStatus{Metric: spec.Pods.Metric}
		if items, err = m.fetchCustom("pods/*", spec.Pods.Metric, url.Values{"labelSelector": {m.selector.String()}}); err == nil {
			readings := map[string]reading{}
			for _, item := range items {
				readings[item.DescribedObject.Name] = reading{milli: item.Value.MilliValue()}
			}
			size, err = m.perPod(readings, "", "", spec.Pods.Target, &status.Pods.Current)
		}
		return size, "the pods' metric " + spec.Pods.Metric.Name, err
	case spec.Object != nil:
		object := spec.Object.DescribedObject
		status.Object = &autoscalingv2.ObjectMetricStatus{Metric: spec.Object.Metric, DescribedObject: object}
		name = fmt.Sprintf("the metric %s of %s %s", spec.Object.Metric.Name, object.Kind, object.Name)
		described := m.caches.Resolve(schema.FromAPIVersionAndKind(object.APIVersion, object.Kind).GroupKind())
		if described == nil {
			return 0, name, errors.New("that kind is not served")
		}
		of := described.GroupResource().String() + "/" + url.PathEscape(object.Name)
		if described.GroupKind() == (schema.GroupKind{Kind: "Namespace"}) { // only its own
			of = "metrics"
		}
		if items, err = m.fetchCustom(of, spec.Object.Metric, url.Values{}); err == nil {
			size, err = m.overall(items, spec.Object.Target, &status.Object.Current)
		}
		return size, name, err
	case spec.External != nil:
		status.External = &autoscalingv2.ExternalMetricStatus{Metric: spec.External.Metric}
		metric := spec.External.Metric
		metric.Name = strings.ToLower(metric.Name) // as adapters get it from upstream
		if items, err = m.fetchNamed("/apis/external.metrics.k8s.io/v1beta1/namespaces/"+m.hpa.Namespace, metric, "labelSelector", url.Values{}); err == nil {
			size, err = m.overall(items, spec.External.Target, &status.External.Current)
		}
		return size, "the external metric " + spec.External.Metric.Name, err
	}
	return 0, "a metric of type " + string(spec.Type), errors.New("it has no source")
}

func (m meter) readResource(name corev1.ResourceName, container string, target autoscalingv2.MetricTarget, current *autoscalingv2.MetricValueStatus) (int32, error) {
	items, err := fetch[podUsage](m, "/apis/metrics.k8s.io/v1beta1/namespaces/"+m.hpa.Namespace+"/pods", url.Values{"labelSelector": {m.selector.String()}})
	if err != nil {
		return 0, err
	}
	readings := map[string]reading{}
	for _, item := range items {
		sum, some, all := reading{at: item.Timestamp.Time, window: item.Window.Duration}, false, true
		for _, c := range item.Containers {
			if usage, ok := c.Usage[name]; container == "" || c.Name == container {
				sum.milli, some, all = sum.milli+usage.MilliValue(), true, all && ok
			}
		}
		if some && all {
			readings[item.Metadata.Name] = sum
		}
	}
	return m.perPod(readings, name, container, target, current)
}
