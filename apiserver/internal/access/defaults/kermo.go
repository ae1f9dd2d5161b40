package defaults

import (
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/user"

	"kermo.dev/staging/revocation"
)

// kermoGrants are the rights that Kermo's own features need. Upstream's roles stay as they are.
var kermoGrants = []grant{
	{
		name: "kermo:revocation-reader", namespace: revocation.Namespace,
		to: rbacv1.Subject{Kind: rbacv1.GroupKind, APIGroup: rbacv1.GroupName, Name: user.NodesGroup},
		rules: []rbacv1.PolicyRule{
			{Verbs: []string{"get", "list", "watch"}, APIGroups: []string{""}, Resources: []string{"configmaps"}, ResourceNames: []string{revocation.ConfigMap}},
		},
	},
	{
		name: "kermo:apiserver-finder", namespace: metav1.NamespaceDefault,
		to: rbacv1.Subject{Kind: rbacv1.GroupKind, APIGroup: rbacv1.GroupName, Name: user.NodesGroup},
		also: []rbacv1.Subject{
			{Kind: rbacv1.UserKind, APIGroup: rbacv1.GroupName, Name: user.KubeScheduler},
			{Kind: rbacv1.GroupKind, APIGroup: rbacv1.GroupName, Name: "system:serviceaccounts:" + metav1.NamespaceSystem},
		},
		rules: []rbacv1.PolicyRule{
			{Verbs: []string{"list", "watch"}, APIGroups: []string{"discovery.k8s.io"}, Resources: []string{"endpointslices"}, ResourceNames: []string{"kubernetes"}},
		},
	},
	forController("certificate-controller", rbacv1.PolicyRule{
		Verbs: []string{"approve"}, APIGroups: []string{"certificates.k8s.io"}, Resources: []string{"signers"}, ResourceNames: []string{"kubernetes.io/kubelet-serving"},
	}),
	forController("config-restart-controller", rbacv1.PolicyRule{
		Verbs: []string{"patch"}, APIGroups: []string{"apps"}, Resources: []string{"daemonsets", "deployments", "statefulsets"},
	}),
}

// A grant is a role and a binding of one name. Without a namespace they are cluster-wide.
type grant struct {
	name, namespace string
	to              rbacv1.Subject
	also            []rbacv1.Subject
	rules           []rbacv1.PolicyRule
}

func forController(account string, rules ...rbacv1.PolicyRule) grant {
	to := rbacv1.Subject{Kind: rbacv1.ServiceAccountKind, Namespace: metav1.NamespaceSystem, Name: account}
	return grant{name: "kermo:controller:" + account, to: to, rules: rules}
}

func (g grant) addTo(s *Set) {
	meta := metav1.ObjectMeta{
		Name: g.name, Namespace: g.namespace,
		Labels:      map[string]string{"kermo.dev/bootstrapping": "rbac-defaults"},
		Annotations: map[string]string{rbacv1.AutoUpdateAnnotationKey: "true"},
	}
	ref, subjects := rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "Role", Name: g.name}, append([]rbacv1.Subject{g.to}, g.also...)
	if g.namespace != "" {
		s.Roles = append(s.Roles, &rbacv1.Role{ObjectMeta: meta, Rules: g.rules})
		s.RoleBindings = append(s.RoleBindings, &rbacv1.RoleBinding{ObjectMeta: meta, RoleRef: ref, Subjects: subjects})
		return
	}
	ref.Kind = "ClusterRole"
	s.ClusterRoles = append(s.ClusterRoles, &rbacv1.ClusterRole{ObjectMeta: meta, Rules: g.rules})
	s.ClusterRoleBindings = append(s.ClusterRoleBindings, &rbacv1.ClusterRoleBinding{ObjectMeta: meta, RoleRef: ref, Subjects: subjects})
}
