package pods

import (
	"errors"
	"fmt"
	"net/http"
	"slices"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/rest"
)

var eviction = rest.Action[policyv1.Eviction]{Name: "eviction", Kind: policyv1.SchemeGroupVersion.WithKind("Eviction"), Do: evict}

// errMoved says that a pod changed after it was judged to be no loss to its budget.
var errMoved = errors.New("the pod kept changing during its eviction")

// evict deletes a pod if its disruption budget allows that.
func evict(c *rest.Call, e *policyv1.Eviction) (runtime.Object, error) {
	if e.Name != c.Name {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("the eviction is for the pod %q, but the URL names %q", e.Name, c.Name))
	}
	options := ptr.Deref(e.DeleteOptions, metav1.DeleteOptions{})
	if errs := metavalidation.ValidateDeleteOptions(&options); len(errs) > 0 {
		return nil, apierrors.NewInvalid(metav1.SchemeGroupVersion.WithKind("DeleteOptions").GroupKind(), "", errs)
	}
	if c.DryRun {
		options.DryRun = []string{metav1.DryRunAll}
	}
	const attempts = 20
	for range attempts {
		switch err := tryEviction(c, options); {
		case err == nil:
			return created(), nil
		case !errors.Is(err, errMoved):
			return nil, err
		}
	}
	return nil, apierrors.NewTooManyRequests(errMoved.Error(), 1)
}

func tryEviction(c *rest.Call, options metav1.DeleteOptions) error {
	pods := rest.ClientFor[corev1.Pod](c.Registry)
	pod, err := pods.Get(c.Context, c.Namespace, c.Name)
	if err != nil {
		return err
	}
	// Preconditions come first, so that an eviction which is bound to fail costs the budget nothing.
	if p := options.Preconditions; p != nil && (ptr.Deref(p.UID, pod.UID) != pod.UID || ptr.Deref(p.ResourceVersion, pod.ResourceVersion) != pod.ResourceVersion) {
		return apierrors.NewConflict(corev1.Resource("pods"), pod.Name, errors.New("the pod does not meet the eviction's preconditions"))
	}
	dryRun := len(options.DryRun) > 0
	free, err := chargeBudget(c, pod, dryRun)
	if err != nil {
		return err
	}

	// A pod that goes free of charge must still be as it was judged: it might have become ready since.
	marked, err := pods.Update(c.Context, pod.Namespace, pod.Name, rest.WriteOptions{DryRun: dryRun, Unchecked: true}, func(now *corev1.Pod) error {
		if now.UID != pod.UID || free && now.ResourceVersion != pod.ResourceVersion {
			return errMoved
		}
		setCondition(now, corev1.PodCondition{
			Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: "EvictionByEvictionAPI", Message: "The pod is being evicted through the API",
		})
		return nil
	})
	if err != nil {
		return err
	}
	options.Preconditions = &metav1.Preconditions{UID: &pod.UID}
	if free && !dryRun {
		options.Preconditions.ResourceVersion = &marked.ResourceVersion
	}
	if err := pods.Delete(c.Context, pod.Namespace, pod.Name, options); !apierrors.IsConflict(err) {
		return err
	}
	return errMoved
}

// chargeBudget takes one disruption from the pod's budget. It reports free if the pod's present state spares
// the budget that.
func chargeBudget(c *rest.Call, pod *corev1.Pod, dryRun bool) (free bool, err error) {
	if finished(pod) || pod.DeletionTimestamp != nil {
		return false, nil // there is no way back from these
	}
	if pod.Status.Phase == corev1.PodPending {
		return true, nil
	}
	client := rest.ClientFor[policyv1.PodDisruptionBudget](c.Registry)
	budgets, err := client.List(c.Context, pod.Namespace, nil)
	if err != nil {
		return false, err
	}
	budgets = slices.DeleteFunc(budgets, func(b *policyv1.PodDisruptionBudget) bool {
		selector, err := metav1.LabelSelectorAsSelector(b.Spec.Selector)
		return err != nil || !selector.Matches(labels.Set(pod.Labels))
	})
	switch {
	case len(budgets) == 0:
		return false, nil
	case len(budgets) > 1:
		return false, request.Error(http.StatusInternalServerError, "",
			"a pod can be evicted only if it has one disruption budget, but both %s and %s select it", budgets[0].Name, budgets[1].Name)
	case !holds(pod, corev1.PodReady) && releasesUnhealthy(budgets[0]):
		return true, nil
	}
	_, err = client.Update(c.Context, pod.Namespace, budgets[0].Name, rest.WriteOptions{DryRun: dryRun, Unchecked: true},
		func(b *policyv1.PodDisruptionBudget) error { return charge(b, pod.Name) })
	if apierrors.IsNotFound(err) {
		return false, errMoved // a 404 would tell the client that the pod is gone
	}
	return false, err
}

func releasesUnhealthy(b *policyv1.PodDisruptionBudget) bool {
	return ptr.Deref(b.Spec.UnhealthyPodEvictionPolicy, "") == policyv1.AlwaysAllow ||
		b.Status.DesiredHealthy > 0 && b.Status.CurrentHealthy >= b.Status.DesiredHealthy
}

func charge(b *policyv1.PodDisruptionBudget, pod string) error {
	const maxUnconfirmed = 2000
	s := &b.Status
	switch {
	case s.ObservedGeneration < b.Generation:
		return refusal(10, "The disruption budget %s has changed, and its controller has not yet caught up.", b.Name)
	case len(s.DisruptedPods) > maxUnconfirmed:
		return apierrors.NewForbidden(policyv1.Resource("poddisruptionbudget"), b.Name, errors.New("too many evictions wait for its controller to confirm them"))
	case s.DisruptionsAllowed <= 0:
		return refusal(0, "The disruption budget %s needs %d healthy pods and has %d currently", b.Name, s.DesiredHealthy, s.CurrentHealthy)
	}
	if s.DisruptionsAllowed--; s.DisruptionsAllowed == 0 {
		meta.SetStatusCondition(&s.Conditions, metav1.Condition{
			Type: policyv1.DisruptionAllowedCondition, Status: metav1.ConditionFalse,
			Reason: policyv1.InsufficientPodsReason, ObservedGeneration: s.ObservedGeneration,
		})
	}
	// The entry tells the controller to count the pod as gone before its cache shows that.
	if s.DisruptedPods == nil {
		s.DisruptedPods = map[string]metav1.Time{}
	}
	s.DisruptedPods[pod] = metav1.Now()
	return nil
}

// refusal is worded as upstream's, because tools that drain nodes match on the text.
func refusal(retryAfter int, format string, args ...any) error {
	err := apierrors.NewTooManyRequests("Cannot evict pod as it would violate the pod's disruption budget.", retryAfter)
	err.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: policyv1.DisruptionBudgetCause, Message: fmt.Sprintf(format, args...)}}
	return err
}
