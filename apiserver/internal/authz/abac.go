package authz

import (
	"context"
	"fmt"
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	"sigs.k8s.io/json"

	"kermo.dev/staging/configfile"
)

const abacVersion = "abac.authorization.kubernetes.io/v1beta1"

// abac is the lines of an --authorization-policy-file.
type abac []abacPolicy

type abacPolicy struct {
	User            string `json:"user"`
	Group           string `json:"group"`
	ReadOnly        bool   `json:"readonly"`
	APIGroup        string `json:"apiGroup"`
	Resource        string `json:"resource"`
	Namespace       string `json:"namespace"`
	NonResourcePath string `json:"nonResourcePath"`
}

func loadABAC(path string) (policies abac, _ error) {
	text, err := configfile.ReadText(path)
	if err != nil {
		return nil, err
	}
	for i, line := range strings.Split(string(text), "\n") {
		if line = strings.TrimSpace(line); line == "" || line[0] == '#' {
			continue
		}
		policy, err := parseABAC(line)
		if err != nil {
			return nil, fmt.Errorf("%s:%d: %w", path, i+1, err)
		}
		policies = append(policies, policy)
	}
	return policies, nil
}

func parseABAC(line string) (abacPolicy, error) {
	var parsed struct {
		APIVersion string     `json:"apiVersion"`
		Kind       string     `json:"kind"`
		Spec       abacPolicy `json:"spec"`
	}
	// Strictly, because a misspelt "readonly" would grant writes.
	unknown, err := json.UnmarshalStrict([]byte(line), &parsed)
	policy := parsed.Spec
	switch {
	case err != nil:
		return policy, err
	case parsed.APIVersion != abacVersion || parsed.Kind != "Policy":
		return policy, fmt.Errorf("each line needs apiVersion %s and kind Policy", abacVersion)
	case len(unknown) > 0:
		return policy, unknown[0]
	}
	if policy.User == "*" || policy.Group == "*" { // the wildcard does not cover anonymous callers
		policy.User, policy.Group = "", user.AllAuthenticated
	}
	return policy, nil
}

func (p *abacPolicy) appliesTo(u user.Info) bool {
	return (p.User != "" || p.Group != "") &&
		(p.User == "" || p.User == u.GetName()) &&
		(p.Group == "" || slices.Contains(u.GetGroups(), p.Group))
}

func (p *abacPolicy) covers(a *Attributes) bool {
	if p.ReadOnly && !a.IsReadOnly() {
		return false
	}
	if !a.ResourceRequest {
		return pathMatches(p.NonResourcePath, a.Path)
	}
	matches := func(pattern, value string) bool { return pattern == "*" || pattern == value }
	return matches(p.Namespace, a.Namespace) && matches(p.Resource, a.Resource) && matches(p.APIGroup, a.APIGroup)
}

func (policies abac) authorize(_ context.Context, a *Attributes) Verdict {
	allowed := slices.ContainsFunc(policies, func(p abacPolicy) bool { return p.appliesTo(a.User) && p.covers(a) })
	return only(allowed, "no ABAC policy matches")
}

func (policies abac) rules(u user.Info, namespace string) (rules []rbacv1.PolicyRule, _ error) {
	for _, p := range policies {
		if !p.appliesTo(u) {
			continue
		}
		verbs := []string{"*"}
		if p.ReadOnly {
			verbs = []string{"get", "list", "watch"}
		}
		if p.Resource != "" && (p.Namespace == "*" || p.Namespace == namespace) {
			rules = append(rules, rbacv1.PolicyRule{Verbs: verbs, APIGroups: []string{p.APIGroup}, Resources: []string{p.Resource}})
		}
		if p.NonResourcePath != "" {
			rules = append(rules, rbacv1.PolicyRule{Verbs: verbs, NonResourceURLs: []string{p.NonResourcePath}})
		}
	}
	return rules, nil
}
