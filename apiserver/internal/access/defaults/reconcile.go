package defaults

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"
	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coverage "k8s.io/component-helpers/auth/rbac/validation"

	"kermo.dev/apiserver/internal/rest"
)

// Concurrent writes share etcd's disk syncs.
const concurrency = 32

// errReplace says that an object differs in what cannot be updated.
var errReplace = errors.New("it must be made anew")

// Reconcile makes the objects that are missing, and gives back to the others what they have lost. It
// takes nothing away, and leaves alone those whose auto-update annotation is "false".
func (s *Set) Reconcile(ctx context.Context, reg *rest.Registry) error {
	var group errgroup.Group
	group.SetLimit(concurrency)
	const rbacKey, flowKey = rbacv1.AutoUpdateAnnotationKey, flowcontrolv1.AutoUpdateAnnotationKey
	each(ctx, &group, reg, s.ClusterRoles, rbacKey, func(have, want *rbacv1.ClusterRole) error {
		have.Rules = withRules(have.Rules, want.Rules)
		if want.AggregationRule == nil || have.AggregationRule == nil {
			have.AggregationRule = want.AggregationRule
		} else {
			have.AggregationRule.ClusterRoleSelectors = union(have.AggregationRule.ClusterRoleSelectors, want.AggregationRule.ClusterRoleSelectors)
		}
		return nil
	})
	each(ctx, &group, reg, s.Roles, rbacKey, func(have, want *rbacv1.Role) error {
		have.Rules = withRules(have.Rules, want.Rules)
		return nil
	})
	each(ctx, &group, reg, s.ClusterRoleBindings, rbacKey, func(have, want *rbacv1.ClusterRoleBinding) error {
		have.Subjects = union(have.Subjects, want.Subjects)
		return sameRole(have.RoleRef, want.RoleRef)
	})
	each(ctx, &group, reg, s.RoleBindings, rbacKey, func(have, want *rbacv1.RoleBinding) error {
		have.Subjects = union(have.Subjects, want.Subjects)
		return sameRole(have.RoleRef, want.RoleRef)
	})
	each(ctx, &group, reg, s.PriorityLevels, flowKey, func(have, want *flowcontrolv1.PriorityLevelConfiguration) error {
		if have.Name != flowcontrolv1.PriorityLevelConfigurationNameExempt { // whose shares are the operator's
			have.Spec = want.Spec
		}
		return nil
	})
	each(ctx, &group, reg, s.FlowSchemas, flowKey, func(have, want *flowcontrolv1.FlowSchema) error {
		have.Spec = want.Spec
		return nil
	})
	return group.Wait()
}

func each[T any](ctx context.Context, group *errgroup.Group, reg *rest.Registry, wanted []*T, optOut string, mend func(have, want *T) error) {
	client := rest.ClientFor[T](reg)
	for _, want := range wanted {
		meta := any(want).(metav1.Object)
		group.Go(func() error {
			err := ensure(ctx, client, want, func(have *T) error {
				existing := any(have).(metav1.Object)
				if existing.GetAnnotations()[optOut] == "false" {
					return nil
				}
				existing.SetLabels(withDefaults(existing.GetLabels(), meta.GetLabels()))
				existing.SetAnnotations(withDefaults(existing.GetAnnotations(), meta.GetAnnotations()))
				return mend(have, want)
			})
			if err != nil {
				return fmt.Errorf("%T %s: %w", want, meta.GetName(), err)
			}
			return nil
		})
	}
}

// ensure writes nothing, and does not ask etcd, if the cache shows that all is well.
func ensure[T any](ctx context.Context, client rest.Client[*T], want *T, mend func(have *T) error) error {
	meta := any(want).(metav1.Object)
	namespace, name := meta.GetNamespace(), meta.GetName()
	if err := client.Loaded(ctx); err != nil {
		return err
	}
	have, err := client.Cached(ctx, namespace, name)
	if err == nil {
		mended := any(have).(rest.Object).DeepCopyObject()
		if mend(any(mended).(*T)) == nil && equality.Semantic.DeepEqual(mended, have) {
			return nil
		}
		_, err = client.Update(ctx, namespace, name, rest.WriteOptions{}, mend)
	}
	if errors.Is(err, errReplace) {
		err = client.Delete(ctx, namespace, name, *metav1.NewPreconditionDeleteOptions(string(any(have).(metav1.Object).GetUID())))
	} else if !apierrors.IsNotFound(err) {
		return err
	}
	if err == nil || apierrors.IsNotFound(err) {
		_, err = client.Create(ctx, want, rest.WriteOptions{})
	}
	if apierrors.IsAlreadyExists(err) { // another apiserver was faster
		return nil
	}
	return err
}

func sameRole(have, want rbacv1.RoleRef) error {
	if have != want {
		return errReplace
	}
	return nil
}

func withRules(have, want []rbacv1.PolicyRule) []rbacv1.PolicyRule {
	if equality.Semantic.DeepEqual(have, want) {
		return have
	}
	_, missing := coverage.Covers(have, want)
	return append(have, missing...)
}

func union[T any](have, want []T) []T {
	for _, item := range want {
		if !slices.ContainsFunc(have, func(other T) bool { return equality.Semantic.DeepEqual(item, other) }) {
			have = append(have, item)
		}
	}
	return have
}

func withDefaults(have, defaults map[string]string) map[string]string {
	for key, value := range defaults {
		if have == nil {
			have = map[string]string{}
		}
		if _, ok := have[key]; !ok {
			have[key] = value
		}
	}
	return have
}
