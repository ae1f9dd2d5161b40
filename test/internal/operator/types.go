package operator

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/conversion"
)

// The two versions of the kind. V2 is stored.
var (
	V1 = schema.GroupVersion{Group: "operator.example.com", Version: "v1"}
	V2 = schema.GroupVersion{Group: "operator.example.com", Version: "v2"}
)

type timerStatus struct {
	Ready bool `json:"ready,omitempty"`
}

// timer is the Timer of v2, which counts seconds.
type timer struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Seconds int `json:"seconds,omitempty"`
	} `json:"spec"`
	Status timerStatus `json:"status"`
}

// oldTimer is the Timer of v1, which counts milliseconds.
type oldTimer struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Milliseconds int `json:"milliseconds,omitempty"`
	} `json:"spec"`
	Status timerStatus `json:"status"`
}

type timerList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []timer `json:"items"`
}

// AddToScheme registers both versions.
func AddToScheme(scheme *runtime.Scheme) {
	scheme.AddKnownTypeWithName(V1.WithKind("Timer"), &oldTimer{})
	scheme.AddKnownTypeWithName(V2.WithKind("Timer"), &timer{})
	scheme.AddKnownTypeWithName(V2.WithKind("TimerList"), &timerList{})
	metav1.AddToGroupVersion(scheme, V2)
}

func (*timer) Hub() {}

func (t *oldTimer) ConvertTo(hub conversion.Hub) error {
	to := hub.(*timer)
	to.ObjectMeta, to.Spec.Seconds, to.Status = t.ObjectMeta, t.Spec.Milliseconds/1000, t.Status
	return nil
}

func (t *oldTimer) ConvertFrom(hub conversion.Hub) error {
	from := hub.(*timer)
	t.ObjectMeta, t.Spec.Milliseconds, t.Status = from.ObjectMeta, from.Spec.Seconds*1000, from.Status
	return nil
}

func (t *timer) DeepCopyObject() runtime.Object {
	copied := *t
	t.DeepCopyInto(&copied.ObjectMeta)
	return &copied
}

func (t *oldTimer) DeepCopyObject() runtime.Object {
	copied := *t
	t.DeepCopyInto(&copied.ObjectMeta)
	return &copied
}

func (l *timerList) DeepCopyObject() runtime.Object {
	copied := &timerList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy()}
	for _, item := range l.Items {
		copied.Items = append(copied.Items, *item.DeepCopyObject().(*timer))
	}
	return copied
}
