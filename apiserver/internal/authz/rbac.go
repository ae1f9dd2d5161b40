package authz

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"sync"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/apiserver/pkg/authentication/user"

	"kermo.dev/apiserver/internal/rest"
)

// key names a role or a binding. The cluster-wide ones have no namespace.
type key struct{ namespace, name string }

// holder is a user or a group within one namespace, or within the cluster if that is empty.
type holder struct {
	namespace, name string
	group           bool
}

// A grant gives one holder one role.
type grant struct {
	binding, role key
	reason        string
}

// rbac indexes the bindings by subject, so that a decision costs a lookup for each group of the user,
// however many bindings there are.
type rbac struct {
	mu      sync.RWMutex
	roles   map[key][]rbacv1.PolicyRule
	grants  map[holder][]grant
	holders map[key][]holder // for each binding, where grants mentions it

	// The feeds of the cluster-wide kind and of the namespaced one.
	roleFeeds, bindingFeeds [2]feed
}

// feed is the cache behind an observer.
type feed interface {
	Unreadable() error
	CatchUp(context.Context) error
}

func newRBAC() *rbac {
	return &rbac{roles: map[key][]rbacv1.PolicyRule{}, grants: map[holder][]grant{}, holders: map[key][]holder{}}
}

// observe feeds every version of the objects of kind T to set; a deleted one comes as an empty T.
func observe[T any](reg *rest.Registry, set func(k key, obj *T, exists bool)) feed {
	client := rest.ClientFor[T](reg)
	client.Observe(func(namespace, name string, obj *T) {
		if obj == nil {
			set(key{namespace, name}, new(T), false)
		} else {
			set(key{namespace, name}, obj, true)
		}
	})
	return client
}

func (r *rbac) follow(reg *rest.Registry) {
	r.roleFeeds = [2]feed{
		observe(reg, func(k key, role *rbacv1.ClusterRole, exists bool) { r.setRole(k, role.Rules, exists) }),
		observe(reg, func(k key, role *rbacv1.Role, exists bool) { r.setRole(k, role.Rules, exists) }),
	}
	r.bindingFeeds = [2]feed{
		observe(reg, func(k key, b *rbacv1.ClusterRoleBinding, _ bool) { r.setBinding(k, b.RoleRef, b.Subjects) }),
		observe(reg, func(k key, b *rbacv1.RoleBinding, _ bool) { r.setBinding(k, b.RoleRef, b.Subjects) }),
	}
}

func (r *rbac) setRole(k key, rules []rbacv1.PolicyRule, exists bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if exists {
		r.roles[k] = rules
	} else {
		delete(r.roles, k)
	}
}

func (r *rbac) setBinding(k key, ref rbacv1.RoleRef, subjects []rbacv1.Subject) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, h := range r.holders[k] {
		if r.grants[h] = slices.DeleteFunc(r.grants[h], func(g grant) bool { return g.binding == k }); len(r.grants[h]) == 0 {
			delete(r.grants, h)
		}
	}
	delete(r.holders, k)

	role, binding := key{name: ref.Name}, fmt.Sprintf("ClusterRoleBinding %q", k.name)
	if ref.Kind == "Role" {
		role.namespace = k.namespace
	}
	if k.namespace != "" {
		binding = fmt.Sprintf("RoleBinding %q", k.name+"/"+k.namespace)
	}
	for _, subject := range subjects {
		h, shown := holder{namespace: k.namespace, name: subject.Name, group: subject.Kind == rbacv1.GroupKind}, subject.Name
		if subject.Kind == rbacv1.ServiceAccountKind {
			if subject.Namespace == "" {
				subject.Namespace = k.namespace
			}
			h.name, shown = serviceaccount.MakeUsername(subject.Namespace, subject.Name), subject.Name+"/"+subject.Namespace
		}
		// Audit tools parse the reason, so it has upstream's form.
		reason := fmt.Sprintf("RBAC: allowed by %s of %s %q to %s %q", binding, ref.Kind, ref.Name, subject.Kind, shown)
		r.grants[h] = append(r.grants[h], grant{binding: k, role: role, reason: reason})
		r.holders[k] = append(r.holders[k], h)
	}
}

// grantsOf yields the grants that apply to u in a namespace. The caller holds mu.
func (r *rbac) grantsOf(u user.Info, namespace string) iter.Seq[*grant] {
	return func(yield func(*grant) bool) {
		each := func(h holder) bool {
			grants := r.grants[h]
			for i := range grants {
				if !yield(&grants[i]) {
					return false
				}
			}
			return true
		}
		within := func(namespace string) bool {
			for _, group := range u.GetGroups() {
				if !each(holder{namespace: namespace, name: group, group: true}) {
					return false
				}
			}
			return each(holder{namespace: namespace, name: u.GetName()})
		}
		if within("") && namespace != "" {
			within(namespace)
		}
	}
}

// unreadable returns an error if the grant's binding or role may have changed without our hearing of it.
// The other grants still count, so that cluster-wide administrators outlast one bad RoleBinding.
func (r *rbac) unreadable(g *grant) error {
	check := func(feeds *[2]feed, k key) error {
		if f := feeds[min(len(k.namespace), 1)]; f != nil {
			return f.Unreadable()
		}
		return nil
	}
	return cmp.Or(check(&r.bindingFeeds, g.binding), check(&r.roleFeeds, g.role))
}

func (r *rbac) authorize(_ context.Context, a *Attributes) Verdict {
	r.mu.RLock()
	defer r.mu.RUnlock()
	var missing []string
	var failure error
	for g := range r.grantsOf(a.User, a.Namespace) {
		rules, exists := r.roles[g.role]
		if err := r.unreadable(g); err != nil {
			failure = err
		} else if !exists {
			missing = append(missing, fmt.Sprintf("the binding %q names the role %q, which does not exist", g.binding.name, g.role.name))
		} else if anyAllows(rules, a) {
			return Verdict{Allowed: true, Reason: g.reason}
		}
	}
	if failure != nil {
		return Verdict{Reason: "RBAC: the apiserver cannot read some roles or bindings from etcd", Err: failure}
	}
	return Verdict{Reason: strings.Join(missing, "; ")}
}

func (r *rbac) rules(u user.Info, namespace string) (rules []rbacv1.PolicyRule, incomplete error) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	seen := map[key]bool{}
	for g := range r.grantsOf(u, namespace) {
		if err := r.unreadable(g); err != nil {
			incomplete = err
		} else if !seen[g.role] {
			seen[g.role] = true
			rules = append(rules, r.roles[g.role]...)
		}
	}
	return rules, incomplete
}

func (r *rbac) catchUp(ctx context.Context) (err error) {
	for _, f := range slices.Concat(r.roleFeeds[:], r.bindingFeeds[:]) {
		err = errors.Join(err, f.CatchUp(ctx))
	}
	return err
}

// CatchUp returns once decisions reflect every role and binding that is stored now.
func (z *Authorizer) CatchUp(ctx context.Context) error { return z.rbac.catchUp(ctx) }
