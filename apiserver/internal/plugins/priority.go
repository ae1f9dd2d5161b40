package plugins

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/rest"
)

type priorities struct {
	classes *rest.Mirror[schedulingv1.PriorityClass]
}

// priority turns a pod's class into its priority, and allows only one default class.
func priority(env *environment) (admission.Plugin, error) {
	p := priorities{rest.MirrorOf[schedulingv1.PriorityClass](env.registry)}
	return admission.Plugin{Mutate: on(p.resolve), Validate: on(p.oneDefault)}, nil
}

func (p priorities) resolve(ctx context.Context, r *admission.Request, pod, old *corev1.Pod) error {
	spec := &pod.Spec
	if old != nil { // `kubectl replace` sends the pod as its author wrote it
		if spec.Priority == nil && old.Spec.Priority != nil {
			spec.Priority = new(*old.Spec.Priority)
		}
		if spec.PreemptionPolicy == nil && old.Spec.PreemptionPolicy != nil {
			spec.PreemptionPolicy = new(*old.Spec.PreemptionPolicy)
		}
		return nil
	}
	class, err := p.classOf(ctx, r, spec.PriorityClassName)
	if err != nil {
		return err
	}
	value, policy := int32(0), corev1.PreemptLowerPriority
	if class != nil {
		spec.PriorityClassName, value = class.Name, class.Value
		if class.PreemptionPolicy != nil {
			policy = *class.PreemptionPolicy
		}
	}
	if spec.Priority != nil && *spec.Priority != value {
		return forbidden(r, "spec.priority is %d, but the pod's class gives %d: leave it out", *spec.Priority, value)
	}
	if spec.PreemptionPolicy != nil && *spec.PreemptionPolicy != policy {
		return forbidden(r, "spec.preemptionPolicy is %s, but the pod's class gives %s: leave it out", *spec.PreemptionPolicy, policy)
	}
	spec.Priority, spec.PreemptionPolicy = &value, &policy
	return nil
}

// classOf returns the named class, or for no name the default one, which may be nil.
func (p priorities) classOf(ctx context.Context, r *admission.Request, name string) (*schedulingv1.PriorityClass, error) {
	if name != "" {
		class, err := find(ctx, p.classes, "", name)
		if class == nil && err == nil {
			err = forbidden(r, "no PriorityClass with name %s was found", name)
		}
		return class, err
	}
	classes, err := list(ctx, p.classes, "")
	var lowest *schedulingv1.PriorityClass // racing writes can make two defaults
	for _, class := range classes {
		if class.GlobalDefault && (lowest == nil || class.Value < lowest.Value) {
			lowest = class
		}
	}
	return lowest, err
}

func (p priorities) oneDefault(ctx context.Context, r *admission.Request, class, _ *schedulingv1.PriorityClass) error {
	if !class.GlobalDefault {
		return nil
	}
	if err := p.classes.CatchUp(ctx); err != nil {
		return err
	}
	current, err := p.classOf(ctx, r, "")
	if current != nil && current.Name != class.Name {
		return forbidden(r, "the PriorityClass %s is the default already, and there can be only one", current.Name)
	}
	return err
}
