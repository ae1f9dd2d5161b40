package pods

import (
	"fmt"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

var bindingKind = corev1.SchemeGroupVersion.WithKind("Binding")

var binding = rest.Action[corev1.Binding]{
	Name: "binding", Kind: bindingKind,
	Do: func(c *rest.Call, b *corev1.Binding) (runtime.Object, error) {
		if b.Name != c.Name {
			return nil, apierrors.NewBadRequest(fmt.Sprintf("the binding is for the pod %q, but the URL names %q", b.Name, c.Name))
		}
		return bind(c, b)
	},
}

// Bindings is the older way to bind a pod, which names it in the body only.
var Bindings = rest.Virtual[corev1.Binding]{Names: declare.Namespaced(corev1.SchemeGroupVersion, "bindings"), Create: bind}

func bind(c *rest.Call, b *corev1.Binding) (runtime.Object, error) {
	found := check.Run(func(f check.Field) {
		f.At("metadata.name").Need(b.Name)
		f.At("metadata.annotations").Annotations(b.Annotations)
		if b.Target.Kind != "" {
			check.OneOf(f.At("target.kind"), b.Target.Kind, "Node")
		}
		f.At("target.name").NeedIs(b.Target.Name, check.Subdomain)
	})
	if len(found.Errors) > 0 {
		return nil, apierrors.NewInvalid(bindingKind.GroupKind(), b.Name, found.Errors)
	}
	options := rest.WriteOptions{DryRun: c.DryRun, Unchecked: true}
	_, err := rest.ClientFor[corev1.Pod](c.Registry).Update(c.Context, c.Namespace, b.Name, options, func(pod *corev1.Pod) error {
		if err := bindable(pod, b); err != nil {
			return apierrors.NewConflict(corev1.Resource("pods/binding"), b.Name, err)
		}
		pod.Spec.NodeName = b.Target.Name
		for key, value := range b.Annotations {
			metav1.SetMetaDataAnnotation(&pod.ObjectMeta, key, value)
		}
		setCondition(pod, corev1.PodCondition{Type: corev1.PodScheduled, Status: corev1.ConditionTrue})
		return nil
	})
	if err != nil {
		return nil, err
	}
	return created(), nil
}

func bindable(pod *corev1.Pod, b *corev1.Binding) error {
	switch {
	case b.UID != "" && b.UID != pod.UID:
		return fmt.Errorf("the binding is for the UID %s, but the pod has %s", b.UID, pod.UID)
	case b.ResourceVersion != "" && b.ResourceVersion != pod.ResourceVersion:
		return fmt.Errorf("the binding is for version %s of the pod, which is now at %s", b.ResourceVersion, pod.ResourceVersion)
	case pod.DeletionTimestamp != nil:
		return fmt.Errorf("pod %s is being deleted", pod.Name)
	case pod.Spec.NodeName != "":
		return fmt.Errorf("pod %s is already assigned to node %q", pod.Name, pod.Spec.NodeName) // schedulers look for these words
	case len(pod.Spec.SchedulingGates) > 0:
		return fmt.Errorf("pod %s still has scheduling gates", pod.Name)
	}
	return nil
}

func created() *metav1.Status {
	return &metav1.Status{Status: metav1.StatusSuccess, Code: http.StatusCreated}
}
