package autoscaler

import (
	"errors"
	"fmt"
	"slices"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"kermo.dev/controller-manager/internal/workload"
)

var errNoTarget = errors.New("its target has no positive value of a type that fits")

// onTarget reports whether the ratio of a metric to its target is too close to 1 to act on.
func (m meter) onTarget(ratio float64) bool {
	return ratio >= 1-m.Tolerance && ratio <= 1+m.Tolerance
}

// overall sizes the target by a metric that does not belong to its pods.
func (m meter) overall(items []item, target autoscalingv2.MetricTarget, current *autoscalingv2.MetricValueStatus) (int32, error) {
	var sum int64
	for _, item := range items {
		sum += item.Value.MilliValue()
	}
	var ratio, pods float64
	switch {
	case target.AverageValue != nil && target.AverageValue.MilliValue() > 0:
		pods = float64(max(m.current, 1))
		ratio = float64(sum) / pods / float64(target.AverageValue.MilliValue())
		current.AverageValue = resource.NewMilliQuantity(sum/int64(pods), resource.DecimalSI)
		if !m.onTarget(ratio) {
			return replicas(float64(sum) / float64(target.AverageValue.MilliValue())), nil
		}
	case target.Value != nil && target.Value.MilliValue() > 0:
		pods = float64(len(workload.Where(m.targets, workload.Ready)))
		ratio = float64(sum) / float64(target.Value.MilliValue())
		if current.Value = resource.NewMilliQuantity(sum, resource.DecimalSI); pods == 0 {
			return 0, errors.New("the target has no ready pods")
		}
	default:
		return 0, errNoTarget
	}
	return m.sizeFor(ratio, pods), nil
}

// sizeFor scales a number of pods by a ratio, but never against the direction in which the ratio points.
func (m meter) sizeFor(ratio, pods float64) int32 {
	const roundingError = 1e-9
	switch size := replicas(ratio*pods - roundingError); {
	case m.onTarget(ratio):
		return m.current
	case ratio > 1:
		return max(size, m.current)
	default:
		return min(size, m.current)
	}
}

// group sums up some pods: what they use, and what they would use at the target.
type group struct{ pods, used, goal, requested float64 }

func (g *group) add(other group) {
	g.pods, g.used, g.goal, g.requested = g.pods+other.pods, g.used+other.used, g.goal+other.goal, g.requested+other.requested
}

// perPod sizes the target by the average of its pods' readings.
func (m meter) perPod(readings map[string]reading, name corev1.ResourceName, container string, target autoscalingv2.MetricTarget, current *autoscalingv2.MetricValueStatus) (int32, error) {
	var measured, missing, starting group
	for _, pod := range workload.Where(m.targets, workload.Active) {
		one := group{pods: 1}
		switch {
		case target.AverageValue != nil:
			one.goal = float64(target.AverageValue.MilliValue())
		case target.AverageUtilization != nil:
			requested, err := request(pod, name, container)
			if err != nil {
				return 0, err
			}
			one.requested, one.goal = requested, requested*float64(*target.AverageUtilization)/100
		}
		switch r, ok := readings[pod.Name]; {
		case pod.Status.Phase == corev1.PodPending || ok && name == corev1.ResourceCPU && m.warmingUp(pod, r):
			starting.add(one)
		case !ok:
			missing.add(one)
		default:
			one.used = float64(r.milli)
			measured.add(one)
		}
	}
	if measured.pods == 0 {
		return 0, errors.New("no ready pod has a reading")
	}
	if measured.goal <= 0 {
		return 0, errNoTarget
	}
	current.AverageValue = resource.NewMilliQuantity(int64(measured.used/measured.pods), resource.DecimalSI)
	if measured.requested > 0 {
		current.AverageUtilization = new(int32(min(measured.used*100/measured.requested, 1e9)))
	}

	// The pods without a good reading are taken to be idle when growing, and busy when shrinking.
	growing, all := measured.used > measured.goal, measured
	if growing {
		all.add(starting)
	} else {
		missing.used = max(missing.goal, missing.requested)
	}
	all.add(missing)
	if growing != (all.used > all.goal) {
		return m.current, nil
	}
	return m.sizeFor(all.used/all.goal, all.pods), nil
}

// warmingUp reports whether a CPU reading may be that of a pod's start, not of its work.
func (m meter) warmingUp(pod *corev1.Pod, r reading) bool {
	ready, started := workload.Condition(pod, corev1.PodReady), pod.Status.StartTime
	switch {
	case ready == nil || started == nil:
		return true
	case m.Now.Before(started.Add(m.CPUInitialization)):
		return ready.Status != corev1.ConditionTrue || r.at.Before(ready.LastTransitionTime.Add(r.window))
	}
	return ready.Status != corev1.ConditionTrue && ready.LastTransitionTime.Time.Before(started.Add(m.ReadinessDelay))
}

// request returns, in thousandths, what a pod or one of its containers requests.
func request(pod *corev1.Pod, name corev1.ResourceName, container string) (milli float64, _ error) {
	if whole := pod.Spec.Resources; whole != nil && container == "" {
		if quantity, ok := whole.Requests[name]; ok {
			return float64(quantity.MilliValue()), nil
		}
	}
	for _, c := range slices.Concat(pod.Spec.Containers, workload.Sidecars(pod)) {
		if container != "" && c.Name != container {
			continue
		}
		quantity, ok := c.Resources.Requests[name]
		if !ok {
			return 0, fmt.Errorf("container %s of pod %s requests no %s", c.Name, pod.Name, name)
		}
		milli += float64(quantity.MilliValue())
	}
	return milli, nil
}
