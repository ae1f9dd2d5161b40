package faults

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// ownedLabel marks objects that nobody may delete while their owner lives, unless they are pods that have ended.
const ownedLabel = "owned"

// state is the stored objects at one revision, by key.
type state map[string]metav1.Object

// brokenRules replays the ledger, and checks after each change what must hold at every revision.
func brokenRules(changes []change) (found []string) {
	s := state{}
	for _, c := range changes {
		old, faults := s[c.key], []string(nil)
		delete(s, c.key)
		switch object := c.object.(type) {
		case nil:
			faults = s.collectedTooSoon(old)
		case *corev1.Pod:
			before, _ := old.(*corev1.Pod)
			faults = append(s.misplaced(before, object), s.sharedPodAddress(object)...)
			if object.DeletionTimestamp != nil && before != nil && before.DeletionTimestamp == nil {
				faults = append(faults, s.collectedTooSoon(before)...)
			}
		case *corev1.Service:
			faults = s.sharedAddresses(object)
		case *corev1.Node:
			faults = s.sharedRange(object)
		}
		for _, fault := range faults {
			found = append(found, fmt.Sprintf("revision %d, %s: %s", c.revision, c.key, fault))
		}
		if c.object != nil {
			s[c.key] = c.object
		}
	}
	return found
}

func all[T metav1.Object](s state) (objects []T) {
	for _, object := range s {
		if typed, ok := object.(T); ok {
			objects = append(objects, typed)
		}
	}
	return objects
}

func (s state) collectedTooSoon(gone metav1.Object) (faults []string) {
	if pod, isPod := gone.(*corev1.Pod); gone == nil || gone.GetLabels()[ownedLabel] == "" || isPod && ended(pod) {
		return nil
	}
	for _, reference := range gone.GetOwnerReferences() {
		for key, owner := range s {
			if owner.GetUID() == reference.UID && owner.GetDeletionTimestamp() == nil {
				faults = append(faults, "collected while its owner "+key+" lives")
			}
		}
	}
	return faults
}

func ended(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

func ready(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

func (s state) misplaced(old, pod *corev1.Pod) []string {
	switch {
	case old == nil || old.Spec.NodeName == pod.Spec.NodeName:
		return nil
	case old.Spec.NodeName != "":
		return []string{fmt.Sprintf("bound twice, to %s and to %s", old.Spec.NodeName, pod.Spec.NodeName)}
	}
	node, known := s["minions/"+pod.Spec.NodeName].(*corev1.Node)
	if !known {
		return nil
	}
	var faults []string
	for name, room := range node.Status.Allocatable {
		var asked resource.Quantity
		for _, other := range append(all[*corev1.Pod](s), pod) {
			if other.Spec.NodeName == pod.Spec.NodeName && !ended(other) {
				for _, container := range other.Spec.Containers {
					asked.Add(container.Resources.Requests[name])
				}
			}
		}
		if asked.Cmp(room) > 0 {
			faults = append(faults, fmt.Sprintf("overcommits %s: its pods ask for %s of %s %s", node.Name, &asked, &room, name))
		}
	}
	return faults
}

// sharedPodAddress looks only at ready pods: another's status may name an address that it has lost.
func (s state) sharedPodAddress(pod *corev1.Pod) (faults []string) {
	for _, other := range all[*corev1.Pod](s) {
		if !pod.Spec.HostNetwork && ready(pod) && ready(other) && pod.Status.PodIP == other.Status.PodIP {
			faults = append(faults, "has the pod address of "+other.Name)
		}
	}
	return faults
}

func (s state) sharedAddresses(service *corev1.Service) (faults []string) {
	for _, other := range all[*corev1.Service](s) {
		if address := service.Spec.ClusterIP; address == other.Spec.ClusterIP && address != "" && address != corev1.ClusterIPNone {
			faults = append(faults, "has the address of "+other.Name)
		}
		for _, ours := range service.Spec.Ports {
			for _, theirs := range other.Spec.Ports {
				if ours.NodePort != 0 && ours.NodePort == theirs.NodePort {
					faults = append(faults, "has the node port of "+other.Name)
				}
			}
		}
	}
	return faults
}

func (s state) sharedRange(node *corev1.Node) (faults []string) {
	for _, other := range all[*corev1.Node](s) {
		if node.Spec.PodCIDR != "" && node.Spec.PodCIDR == other.Spec.PodCIDR {
			faults = append(faults, "has the pod range of "+other.Name)
		}
	}
	return faults
}

func TestTheRulesCatchPlantedHistories(t *testing.T) {
	cpus := func(n string) corev1.ResourceList { return corev1.ResourceList{"cpu": resource.MustParse(n)} }
	node := func(name, podRange string) change {
		return change{key: "minions/" + name, object: &corev1.Node{Spec: corev1.NodeSpec{PodCIDR: podRange}, Status: corev1.NodeStatus{Allocatable: cpus("3")}}}
	}
	pod := func(name, node string) change {
		containers := []corev1.Container{{Resources: corev1.ResourceRequirements{Requests: cpus("2")}}}
		return change{key: "pods/" + name, object: &corev1.Pod{Spec: corev1.PodSpec{NodeName: node, Containers: containers}}}
	}
	service := func(name, address string, port int32) change {
		return change{key: "services/" + name, object: &corev1.Service{Spec: corev1.ServiceSpec{ClusterIP: address, Ports: []corev1.ServicePort{{NodePort: port}}}}}
	}
	owned := func(name string, owner types.UID) change {
		return change{key: "configmaps/" + name, object: &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
			UID: types.UID(name), Labels: map[string]string{ownedLabel: "true"}, OwnerReferences: []metav1.OwnerReference{{UID: owner}},
		}}}
	}
	running := func(name, address string, deleted *metav1.Time) change {
		return change{key: "pods/" + name, object: &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{ownedLabel: "true"}, OwnerReferences: []metav1.OwnerReference{{UID: "parent"}}, DeletionTimestamp: deleted},
			Status:     corev1.PodStatus{PodIP: address, Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}},
		}}
	}
	gone := func(key string) change { return change{key: key} }
	for want, changes := range map[string][]change{
		"bound twice":       {pod("p", "n"), pod("p", "m")},
		"overcommits":       {node("n", ""), pod("p", "n"), pod("q", ""), pod("q", "n")},
		"the address":       {service("s", "10.96.0.9", 0), service("t", "10.96.0.9", 0)},
		"the node port":     {service("s", "10.96.0.8", 30001), service("t", "10.96.0.9", 30001)},
		"the pod range":     {node("n", "10.244.1.0/24"), node("m", "10.244.1.0/24")},
		"its owner":         {owned("parent", "nobody"), owned("child", "parent"), gone("configmaps/child")},
		"pod address":       {running("p", "10.244.1.2", nil), running("q", "10.244.1.2", nil)},
		"pods/p: collected": {owned("parent", "nobody"), running("p", "10.244.1.2", nil), running("p", "10.244.1.2", new(metav1.Now()))},
		"": {
			node("n", "10.244.1.0/24"), pod("p", "n"), gone("pods/p"), pod("q", ""), pod("q", "n"),
			service("s", "10.96.0.9", 30001), service("s", "10.96.0.9", 30001), gone("services/s"), service("t", "10.96.0.9", 30001),
			owned("parent", "nobody"), owned("child", "parent"), gone("configmaps/parent"), gone("configmaps/child"),
		},
	} {
		if found := strings.Join(brokenRules(changes), "\n"); !strings.Contains(found, want) || (want == "") != (found == "") {
			t.Errorf("found %q, want %q", found, want)
		}
	}
}
