// Package event says what the kubelet's events are about: a pod, one of its containers, or the node.
package event

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Sink takes an event and never blocks.
type Sink func(about *corev1.ObjectReference, eventType, reason, message string)

// Subject records events about one thing.
type Subject struct {
	sink Sink
	ref  *corev1.ObjectReference
}

// Pod is the subject for a whole pod.
func (s Sink) Pod(pod *corev1.Pod) Subject {
	return Subject{s, &corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}}
}

// Container is the subject for one container of a pod.
func (s Sink) Container(pod *corev1.Pod, name string) Subject {
	list := "ephemeralContainers"
	named := func(c corev1.Container) bool { return c.Name == name }
	switch {
	case slices.ContainsFunc(pod.Spec.InitContainers, named):
		list = "initContainers"
	case len(pod.Spec.EphemeralContainers) == 0 || slices.ContainsFunc(pod.Spec.Containers, named):
		list = "containers"
	}
	subject := s.Pod(pod)
	subject.ref.FieldPath = "spec." + list + "{" + name + "}"
	return subject
}

// Node is the subject for a node. kubectl describe looks for the name in place of the UID.
func (s Sink) Node(name string) Subject {
	return Subject{s, &corev1.ObjectReference{Kind: "Node", Name: name, UID: types.UID(name)}}
}

// Normal records that something went as it should.
func (s Subject) Normal(reason, format string, args ...any) {
	s.sink(s.ref, corev1.EventTypeNormal, reason, fmt.Sprintf(format, args...))
}

// Warn records that something went wrong.
func (s Subject) Warn(reason, format string, args ...any) {
	s.sink(s.ref, corev1.EventTypeWarning, reason, fmt.Sprintf(format, args...))
}
