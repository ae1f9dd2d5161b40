package authz

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	coverage "k8s.io/component-helpers/auth/rbac/validation"
	"pgregory.net/rapid"

	"kermo.dev/apiserver/internal/podrefs"
)

func oneOf(t *rapid.T, values ...string) string { return rapid.SampledFrom(values).Draw(t, "value") }

func someOf(t *rapid.T, values ...string) []string {
	return rapid.SliceOfN(rapid.SampledFrom(values), 0, 2).Draw(t, "values")
}

// The check against escalation uses the library's idea of a rule, so the two must agree.
func TestARuleAllowsExactlyWhatItCovers(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rule := rbacv1.PolicyRule{
			Verbs: someOf(t, "get", "list", "*"), APIGroups: someOf(t, "", "apps", "*"), ResourceNames: someOf(t, "a", "*"),
			Resources: someOf(t, "pods", "pods/log", "pods/*", "*/log", "*"),
		}
		a := &Attributes{ResourceRequest: true, Verb: "get", APIGroup: oneOf(t, "", "apps"), Resource: oneOf(t, "pods", "nodes"), Subresource: oneOf(t, "", "log"), Name: "a"}
		asked := rbacv1.PolicyRule{Verbs: []string{a.Verb}, APIGroups: []string{a.APIGroup}, Resources: []string{fullResource(a)}, ResourceNames: []string{a.Name}}
		if covered, _ := coverage.Covers([]rbacv1.PolicyRule{rule}, []rbacv1.PolicyRule{asked}); allows(&rule, a) != covered {
			t.Fatalf("%v covers %v: %v, but allows says the opposite", rule, asked, covered)
		}
	})
}

func TestTheBindingIndexEqualsAScanOfTheBindings(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		index, bindings := newRBAC(), map[key][]rbacv1.Subject{}
		index.setRole(key{name: "all"}, everything, true)
		for range rapid.IntRange(1, 12).Draw(t, "changes") {
			k := key{oneOf(t, "", "red", "blue"), oneOf(t, "x", "y")}
			bindings[k] = nil
			for _, name := range someOf(t, "ann", "dev") {
				bindings[k] = append(bindings[k], rbacv1.Subject{Kind: oneOf(t, rbacv1.UserKind, rbacv1.GroupKind), Name: name})
			}
			index.setBinding(k, rbacv1.RoleRef{Kind: "ClusterRole", Name: "all"}, bindings[k])
		}
		a := &Attributes{User: &user.DefaultInfo{Name: "ann", Groups: []string{"dev"}}, ResourceRequest: true, Verb: "get", Namespace: oneOf(t, "", "red")}
		want := false
		for k, subjects := range bindings {
			for _, s := range subjects {
				want = want || (k.namespace == "" || k.namespace == a.Namespace) && (s.Kind == rbacv1.UserKind) == (s.Name == "ann")
			}
		}
		if got := index.authorize(t.Context(), a).Allowed; got != want {
			t.Fatalf("allowed is %v with %v", got, bindings)
		}
	})
}

func TestANodeReachesExactlyTheSecretsOfItsPresentPods(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		graph, pods := newNodeGraph(), map[string]*corev1.Pod{}
		for range rapid.IntRange(1, 12).Draw(t, "changes") {
			pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: oneOf(t, "p", "q", "r")}, Spec: corev1.PodSpec{NodeName: oneOf(t, "", "n", "m")}}
			for _, name := range someOf(t, "s", "other") {
				pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, corev1.LocalObjectReference{Name: name})
			}
			pods[pod.Name] = pod
			graph.setPod(key{"ns", pod.Name}, pod, true)
		}
		want := false
		for _, pod := range pods {
			for _, secret := range pod.Spec.ImagePullSecrets {
				want = want || pod.Spec.NodeName == "n" && secret.Name == "s"
			}
		}
		if got := graph.reaches("n", podrefs.Ref{Resource: podrefs.Secrets, Namespace: "ns", Name: "s"}); got != want {
			t.Fatalf("reaches is %v", got)
		}
		for name := range pods {
			graph.setPod(key{"ns", name}, &corev1.Pod{}, false)
		}
		if len(graph.needs)+len(graph.pods) > 0 {
			t.Fatalf("with no pod left the graph holds %v and %v", graph.needs, graph.pods)
		}
	})
}
