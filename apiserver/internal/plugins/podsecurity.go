package plugins

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	podsecurityconfig "k8s.io/pod-security-admission/admission/api"
	"k8s.io/pod-security-admission/admission/api/validation"
	standard "k8s.io/pod-security-admission/api"
	"k8s.io/pod-security-admission/policy"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/apiserver/internal/serverconfig"
	"kermo.dev/staging/podspec"
	"kermo.dev/staging/version"
)

const podSecurityPrefix = "pod-security.kubernetes.io/"

// The library knows later releases too, so it is told which one "latest" means.
var podStandards = sync.OnceValues(func() (policy.Evaluator, error) {
	latest, err := standard.ParseVersion("v" + version.Major + "." + version.Minor)
	if err != nil {
		return nil, err
	}
	return policy.NewEvaluator(policy.DefaultChecks(), &latest)
})

type podPolicies struct {
	defaults   standard.Policy
	exempt     podsecurityconfig.PodSecurityExemptions
	namespaces *rest.Mirror[corev1.Namespace]
	pods       rest.Client[*corev1.Pod]
}

// podSecurity holds pods to the Pod Security Standard that their namespace's labels name.
func podSecurity(env *environment) (none admission.Plugin, _ error) {
	open := standard.LevelVersion{Level: standard.LevelPrivileged, Version: standard.LatestVersion()}
	p := &podPolicies{
		defaults:   standard.Policy{Enforce: open, Audit: open, Warn: open},
		namespaces: rest.MirrorOf[corev1.Namespace](env.registry), pods: rest.ClientFor[corev1.Pod](env.registry),
	}
	if doc := env.configs["PodSecurity"]; doc != nil {
		config, err := serverconfig.Decode[podsecurityconfig.PodSecurityConfiguration](doc)
		if err != nil {
			return none, err
		}
		if errs := validation.ValidatePodSecurityConfiguration(config); len(errs) > 0 {
			return none, doc.Problem(errs[0].Field, "%s", errs[0].ErrorBody())
		}
		if p.defaults, err = podsecurityconfig.ToPolicy(config.Defaults); err != nil {
			return none, doc.Problem("defaults", "%v", err)
		}
		p.exempt = config.Exemptions
	}
	return admission.Plugin{Validate: p.validate}, nil
}

func (p *podPolicies) validate(ctx context.Context, r *admission.Request) error {
	switch obj := r.Object.(type) {
	case *corev1.Namespace:
		return p.checkNamespace(ctx, r, obj)
	case *corev1.Pod:
		// Of what the standards look at, an update can change nothing; but a new image is a new workload.
		if old, updating := r.Old.(*corev1.Pod); updating && (r.Subresource == "status" || slices.Equal(images(obj), images(old))) {
			return nil
		}
		return p.checkPod(ctx, r, &obj.ObjectMeta, &obj.Spec, true)
	}
	if template := templateOf(r.Object); template != nil && r.Subresource == "" {
		return p.checkPod(ctx, r, &template.ObjectMeta, &template.Spec, false)
	}
	return nil
}

func images(pod *corev1.Pod) (all []string) {
	for container := range podspec.Containers(&pod.Spec) {
		all = append(all, container.Image)
	}
	return all
}

func templateOf(obj runtime.Object) *corev1.PodTemplateSpec {
	switch obj := obj.(type) {
	case *corev1.PodTemplate:
		return &obj.Template
	case *corev1.ReplicationController:
		return obj.Spec.Template
	case *appsv1.Deployment:
		return &obj.Spec.Template
	case *appsv1.ReplicaSet:
		return &obj.Spec.Template
	case *appsv1.StatefulSet:
		return &obj.Spec.Template
	case *appsv1.DaemonSet:
		return &obj.Spec.Template
	case *batchv1.Job:
		return &obj.Spec.Template
	case *batchv1.CronJob:
		return &obj.Spec.JobTemplate.Spec.Template
	}
	return nil
}

func (p *podPolicies) exemptRuntime(spec *corev1.PodSpec) bool {
	return spec.RuntimeClassName != nil && slices.Contains(p.exempt.RuntimeClasses, *spec.RuntimeClassName)
}

func (p *podPolicies) exemption(r *admission.Request, spec *corev1.PodSpec) string {
	switch {
	case slices.Contains(p.exempt.Namespaces, r.Namespace):
		return "namespace"
	case slices.Contains(p.exempt.Usernames, r.User.GetName()):
		return "user"
	case p.exemptRuntime(spec):
		return "runtimeClass"
	}
	return ""
}

// checkPod warns and audits. It enforces only on a real pod, not on a template.
func (p *podPolicies) checkPod(ctx context.Context, r *admission.Request, meta *metav1.ObjectMeta, spec *corev1.PodSpec, enforce bool) error {
	if reason := p.exemption(r, spec); reason != "" {
		request.Annotate(ctx, podSecurityPrefix+"exempt", reason)
		return nil
	}
	namespace, err := namespaceOf(ctx, p.namespaces, r)
	if err != nil {
		return err
	}
	levels, _ := standard.PolicyToEvaluate(namespace.Labels, p.defaults) // a bad enforce label counts as restricted
	if levels.FullyPrivileged() {
		return nil
	}
	evaluator, err := podStandards()
	if err != nil {
		return err
	}
	// Tools and people search for these messages, so they have upstream's form.
	violations := func(level standard.LevelVersion) string {
		if result := policy.AggregateCheckResults(evaluator.EvaluatePod(level, meta, spec)); !result.Allowed {
			return fmt.Sprintf("PodSecurity %q: %s", level, result.ForbiddenDetail())
		}
		return ""
	}
	if found := violations(levels.Audit); found != "" {
		request.Annotate(ctx, podSecurityPrefix+"audit-violations", "would violate "+found)
	}
	if enforce {
		request.Annotate(ctx, podSecurityPrefix+"enforce-policy", levels.Enforce.String())
		if found := violations(levels.Enforce); found != "" {
			return forbidden(r, "violates %s", found)
		}
	}
	if found := violations(levels.Warn); found != "" {
		request.Warn(ctx, "would violate "+found)
	}
	return nil
}

// checkNamespace refuses bad labels, and warns of the pods that a new level would not have admitted.
func (p *podPolicies) checkNamespace(ctx context.Context, r *admission.Request, namespace *corev1.Namespace) error {
	levels, errs := standard.PolicyToEvaluate(namespace.Labels, p.defaults)
	old, updating := r.Old.(*corev1.Namespace)
	if updating && maps.Equal(old.Labels, namespace.Labels) {
		return nil
	}
	if len(errs) > 0 {
		return apierrors.NewInvalid(r.Kind.GroupKind(), namespace.Name, errs)
	}
	if slices.Contains(p.exempt.Namespaces, namespace.Name) {
		if !levels.FullyPrivileged() && !levels.Equivalent(&p.defaults) {
			request.Warn(ctx, fmt.Sprintf("the namespace %q is exempt from Pod Security, so its labels have no effect", namespace.Name))
		}
		return nil
	}
	if !updating || levels.Enforce.Level == standard.LevelPrivileged {
		return nil
	}
	if before, _ := standard.PolicyToEvaluate(old.Labels, p.defaults); before.Enforce == levels.Enforce {
		return nil
	}
	return p.warnOfPods(ctx, namespace.Name, levels.Enforce)
}

func (p *podPolicies) warnOfPods(ctx context.Context, namespace string, level standard.LevelVersion) error {
	evaluator, err := podStandards()
	if err != nil {
		return err
	}
	pods, err := p.pods.List(ctx, namespace, nil)
	if err != nil {
		return err
	}
	offenders := map[string][]string{}
	for _, pod := range pods {
		if result := policy.AggregateCheckResults(evaluator.EvaluatePod(level, &pod.ObjectMeta, &pod.Spec)); !result.Allowed && !p.exemptRuntime(&pod.Spec) {
			offenders[result.ForbiddenReason()] = append(offenders[result.ForbiddenReason()], pod.Name)
		}
	}
	if len(offenders) > 0 {
		request.Warn(ctx, fmt.Sprintf("existing pods in namespace %q violate the new PodSecurity enforce level %q", namespace, level))
	}
	for _, reason := range slices.Sorted(maps.Keys(offenders)) {
		names := offenders[reason]
		if len(names) > 1 {
			names = []string{names[0], fmt.Sprintf("(and %d more)", len(names)-1)}
		}
		request.Warn(ctx, strings.Join(names, " ")+": "+reason)
	}
	return nil
}
