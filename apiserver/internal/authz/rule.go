package authz

import (
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
)

func anyAllows(rules []rbacv1.PolicyRule, a *Attributes) bool {
	for i := range rules {
		if allows(&rules[i], a) {
			return true
		}
	}
	return false
}

func allows(rule *rbacv1.PolicyRule, a *Attributes) bool {
	if !Listed(rule.Verbs, a.Verb) {
		return false
	}
	if !a.ResourceRequest {
		return slices.ContainsFunc(rule.NonResourceURLs, func(pattern string) bool { return pathMatches(pattern, a.Path) })
	}
	return Listed(rule.APIGroups, a.APIGroup) &&
		slices.ContainsFunc(rule.Resources, func(pattern string) bool { return resourceMatches(pattern, a) }) &&
		(len(rule.ResourceNames) == 0 || slices.Contains(rule.ResourceNames, a.Name))
}

// Listed reports whether list holds value or the wildcard.
func Listed(list []string, value string) bool {
	for _, item := range list {
		if item == value || item == "*" {
			return true
		}
	}
	return false
}

// resourceMatches knows "*", "pods", "pods/log" and "*/scale". "pods/*" is no wildcard in RBAC.
func resourceMatches(pattern string, a *Attributes) bool {
	if pattern == "*" {
		return true
	}
	if a.Subresource == "" {
		return pattern == a.Resource
	}
	resource, subresource, _ := strings.Cut(pattern, "/")
	return subresource == a.Subresource && (resource == a.Resource || resource == "*")
}

func pathMatches(pattern, path string) bool {
	if strings.HasSuffix(pattern, "*") {
		return strings.HasPrefix(path, strings.TrimRight(pattern, "*"))
	}
	return pattern == path
}
