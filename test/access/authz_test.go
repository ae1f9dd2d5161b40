package access

import (
	"strings"
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"

	"kermo.dev/test/internal/harness"
)

func TestNobodyGrantsWhatTheyDoNotHold(t *testing.T) {
	c := shared(t)
	admin := c.Client(t)
	ns := newNamespace(t, admin, "escalation")
	do(admin.RbacV1().ClusterRoles().Create(ctx, parse[rbacv1.ClusterRole](t, `
metadata: {name: role-writer}
rules:
- {verbs: [create], apiGroups: [rbac.authorization.k8s.io], resources: ["*"]}
- {verbs: [bind], apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: ["system:node"]}
- {verbs: [get, list], apiGroups: [""], resources: [pods]}`), create)).must(t)
	bind(t, admin, "", "walt", "role-writer")
	walt := clientFor(t, c, "walt").RbacV1()
	role := func(name, resource string) outcome[*rbacv1.Role] {
		return do(walt.Roles(ns).Create(ctx, parse[rbacv1.Role](t, `{metadata: {name: %s}, rules: [{verbs: [get], apiGroups: [""], resources: [%q]}]}`, name, resource), create))
	}
	binding := func(kind, name string) outcome[*rbacv1.RoleBinding] {
		text := `{metadata: {generateName: b-}, roleRef: {apiGroup: rbac.authorization.k8s.io, kind: %s, name: %q}, subjects: [{kind: User, name: friend}]}`
		return do(walt.RoleBindings(ns).Create(ctx, parse[rbacv1.RoleBinding](t, text, kind, name), create))
	}
	harness.Eventually(t, "he can grant what he holds", func() error { return role("pods", "pods").err })
	role("secrets", "secrets").fails(t, 403, "not currently held", "secrets")
	role("all", "*").fails(t, 403)
	binding("Role", "pods").must(t)
	binding("ClusterRole", "system:node").must(t)
	binding("ClusterRole", "cluster-admin").fails(t, 403)
	binding("Role", "not-yet-made").fails(t, 404)
	do(walt.ClusterRoles().Create(ctx, parse[rbacv1.ClusterRole](t, `{metadata: {name: sponge}, aggregationRule: {clusterRoleSelectors: [{}]}}`), create)).fails(t, 403)
}

func TestAccessReviewsAndCanI(t *testing.T) {
	c := shared(t)
	admin := c.Client(t)
	ns := newNamespace(t, admin, "reviews")
	bind(t, admin, ns, "rita", "system:aggregate-to-view")
	review := func(spec string) outcome[*authorizationv1.SubjectAccessReview] {
		return do(admin.AuthorizationV1().SubjectAccessReviews().Create(ctx, parse[authorizationv1.SubjectAccessReview](t, "spec: %s", spec), create))
	}
	const listPods = `{user: rita, resourceAttributes: {verb: list, resource: pods, namespace: reviews}}`
	harness.Eventually(t, "the binding counts", func() error { return holds(review(listPods).must(t).Status.Allowed, "denied") })
	equal(t, "reason", review(listPods).must(t).Status.Reason,
		`RBAC: allowed by RoleBinding "rita-system:aggregate-to-view/reviews" of ClusterRole "system:aggregate-to-view" to User "rita"`)
	const asNode = `user: "system:node:n", groups: ["system:nodes"]`
	for spec, want := range map[string]bool{
		`{user: rita, resourceAttributes: {verb: list, resource: pods}}`:                                                    false,
		`{user: rita, resourceAttributes: {verb: get, resource: pods, subresource: exec, namespace: reviews}}`:              false,
		`{groups: ["system:authenticated"], nonResourceAttributes: {verb: get, path: /apis/apps}}`:                          true,
		`{` + asNode + `, resourceAttributes: {verb: list, resource: pods, fieldSelector: {rawSelector: spec.nodeName=n}}}`: true,
		`{` + asNode + `, resourceAttributes: {verb: list, resource: pods, fieldSelector: {rawSelector: spec.nodeName=m}}}`: false,
	} {
		equal(t, spec, review(spec).must(t).Status.Allowed, want)
	}
	review(`{user: rita}`).fails(t, 422)
	review(`{resourceAttributes: {verb: get}}`).fails(t, 422)

	local := admin.AuthorizationV1().LocalSubjectAccessReviews
	equal(t, "local review", do(local(ns).Create(ctx, parse[authorizationv1.LocalSubjectAccessReview](t, "spec: %s", listPods), create)).must(t).Status.Allowed, true)
	do(local("default").Create(ctx, parse[authorizationv1.LocalSubjectAccessReview](t, "spec: %s", listPods), create)).fails(t, 422)

	if rules := c.Kubectl(t, "auth", "can-i", "--list", "--as=rita", "-n", ns); !strings.Contains(rules, "deployments.apps") || strings.Contains(rules, "secrets") {
		t.Errorf("kubectl auth can-i --list printed:\n%s", rules)
	}
}

func TestDefaultRolesAreRepairedUnlessTheyOptOut(t *testing.T) {
	t.Parallel()
	c := start(t, harness.Default)
	rbac := c.Client(t).RbacV1()
	own := rbacv1.PolicyRule{Verbs: []string{"get"}, NonResourceURLs: []string{"/mine"}}
	for name, autoUpdate := range map[string]string{"system:discovery": "true", "system:monitoring": "false"} {
		role := do(rbac.ClusterRoles().Get(ctx, name, get)).must(t)
		role.Rules, role.Annotations[rbacv1.AutoUpdateAnnotationKey] = []rbacv1.PolicyRule{own}, autoUpdate
		do(rbac.ClusterRoles().Update(ctx, role, update)).must(t)
	}
	harness.Must(t, rbac.ClusterRoleBindings().Delete(ctx, "system:basic-user", remove))
	harness.Must(t, rbac.ClusterRoleBindings().Delete(ctx, "system:discovery", remove))
	do(rbac.ClusterRoleBindings().Create(ctx, &rbacv1.ClusterRoleBinding{ObjectMeta: named("system:discovery"), RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: "view"}}, create)).must(t)
	untouched := do(rbac.ClusterRoles().Get(ctx, "system:node", get)).must(t)

	c.Restart(t)
	user := c.ConfigFor(t, "anyone")
	equal(t, "status of /api", send(t, user, "GET", "/api", "").code, 200)
	whoIs(t, user).must(t)
	equal(t, "the added rule", do(rbac.ClusterRoles().Get(ctx, "system:discovery", get)).must(t).Rules[0], own)
	equal(t, "the role that opted out", do(rbac.ClusterRoles().Get(ctx, "system:monitoring", get)).must(t).Rules, []rbacv1.PolicyRule{own})
	equal(t, "version of a role in order", do(rbac.ClusterRoles().Get(ctx, "system:node", get)).must(t).ResourceVersion, untouched.ResourceVersion)
}

func TestABACAndAWebhookByFlags(t *testing.T) {
	t.Parallel()
	c := withEtcd(t)
	type betaReview struct {
		APIVersion string `json:"apiVersion"`
		Kind       string `json:"kind"`
		Spec       struct {
			Group []string `json:"group"`
		} `json:"spec"`
		Status authorizationv1.SubjectAccessReviewStatus `json:"status"`
	}
	server, hook := serveWebhook(t, c, func(review *betaReview) { review.Status.Allowed = review.Spec.Group[0] == "oncall" })
	policy := tempFile(t, "abac.jsonl", `# readers
{"apiVersion":"abac.authorization.kubernetes.io/v1beta1","kind":"Policy","spec":{"user":"abe","namespace":"default","resource":"configmaps","readonly":true}}
`)
	c.StartAPIServer(t, harness.Default, "--authorization-mode=ABAC,Webhook", "--authorization-policy-file="+policy, "--authorization-webhook-config-file="+hook)

	abe, oncall := clientFor(t, c, "abe").CoreV1(), clientFor(t, c, "olga", "oncall").CoreV1()
	do(abe.ConfigMaps("default").List(ctx, list)).must(t)
	do(abe.ConfigMaps("kube-system").List(ctx, list)).fails(t, 403)
	do(abe.ConfigMaps("default").Create(ctx, &corev1.ConfigMap{ObjectMeta: named("x")}, create)).fails(t, 403)
	do(oncall.Nodes().List(ctx, list)).must(t)

	server.Close()
	do(oncall.Nodes().List(ctx, list)).must(t) // remembered
	if _, err := oncall.Secrets("").List(ctx, list); err == nil {
		t.Error("a webhook that is down allowed a request")
	}
}

func TestNoLaterModeOverrulesAWebhookThatIsDown(t *testing.T) {
	t.Parallel()
	c := withEtcd(t)
	server, hook := serveWebhook(t, c, func(*authorizationv1.SubjectAccessReview) {})
	c.StartAPIServer(t, harness.Kermo, "--authorization-mode=Webhook,RBAC", "--authorization-webhook-config-file="+hook)
	bind(t, c.Client(t), "", "carl", "cluster-admin")
	carl := clientFor(t, c, "carl").CoreV1()
	harness.Eventually(t, "RBAC decides where the webhook has no opinion", func() error { return do(carl.Pods("").List(ctx, list)).err })
	server.Close()
	do(carl.Secrets("").List(ctx, list)).fails(t, 403, "could not answer")
	do(c.Client(t).CoreV1().Secrets("").List(ctx, list)).must(t)
}

func TestAWebhookByConfigurationFileCanOverruleRBAC(t *testing.T) {
	t.Parallel()
	c := withEtcd(t)
	server, hook := serveWebhook(t, c, func(review *authorizationv1.SubjectAccessReview) {
		review.Status = authorizationv1.SubjectAccessReviewStatus{Denied: review.Spec.ResourceAttributes.Namespace == "kube-system", Reason: "hands off"}
	})
	c.StartAPIServer(t, harness.Default, harness.Without("--authorization-mode"), "--authorization-config="+tempFile(t, "authz.yaml", `
apiVersion: apiserver.config.k8s.io/v1
kind: AuthorizationConfiguration
authorizers:
- type: Webhook
  name: secrets-guard
  webhook:
    timeout: 1s
    failurePolicy: Deny
    subjectAccessReviewVersion: v1
    matchConditionSubjectAccessReviewVersion: v1
    connectionInfo: {type: KubeConfigFile, kubeConfigFile: %s}
    matchConditions: [{expression: "has(request.resourceAttributes) && request.resourceAttributes.resource == 'secrets'"}]
- {type: RBAC, name: rbac}
`, hook))
	bind(t, c.Client(t), "", "carl", "cluster-admin")
	carl := clientFor(t, c, "carl").CoreV1()
	harness.Eventually(t, "RBAC decides where the webhook has no opinion", func() error { return do(carl.Secrets("default").List(ctx, list)).err })
	harness.Eventually(t, "the webhook overrules", func() error { return do(carl.Secrets("kube-system").List(ctx, list)).is(403, "hands off") })

	server.Close()
	do(carl.Pods("kube-system").List(ctx, list)).must(t)
	if _, err := carl.Secrets("kube-public").List(ctx, list); err == nil {
		t.Error("RBAC was asked though the webhook before it failed")
	}
}
