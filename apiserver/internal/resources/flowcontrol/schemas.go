// Package flowcontrol declares the objects that configure priority and fairness.
package flowcontrol

import (
	"slices"
	"strings"

	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	"k8s.io/apiserver/pkg/apis/flowcontrol/bootstrap"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

type flowSchema = flowcontrolv1.FlowSchema

// Schemas declares the rules that sort requests into priority levels.
var Schemas = rest.Resource[flowSchema]{
	Names:       declare.ClusterWide(flowcontrolv1.SchemeGroupVersion, "flowschemas"),
	Default:     func(s *flowSchema) { check.Default(&s.Spec.MatchingPrecedence, 1000) },
	SpecChanged: func(s, old *flowSchema) bool { return !check.Equal(&s.Spec, &old.Spec) },
	Validate:    declare.Always(checkSchema),
	Status: &rest.Part[*flowSchema]{
		Prepare: declare.KeepMetadata[*flowSchema],
		Validate: declare.Always(func(f check.Field, s *flowSchema) {
			checkConditions(f, column.Map(s.Status.Conditions, func(c flowcontrolv1.FlowSchemaCondition) string { return string(c.Type) }))
		}),
		Ignored: [][]string{{"spec"}, {"metadata"}},
	},
	Columns: append(column.Table(
		column.Text("PriorityLevel", "The level that its requests get.", func(s *flowSchema) string { return s.Spec.PriorityLevelConfiguration.Name }),
		column.Untyped(column.Number("MatchingPrecedence", "The lowest that matches wins.", func(s *flowSchema) int32 { return s.Spec.MatchingPrecedence })),
		column.Text("DistinguisherMethod", "What tells its flows apart.", func(s *flowSchema) string {
			if s.Spec.DistinguisherMethod == nil {
				return column.None
			}
			return string(s.Spec.DistinguisherMethod.Type)
		}),
	), column.Text("MissingPL", "Whether its level does not exist.", func(s *flowSchema) string {
		for _, c := range s.Status.Conditions {
			if c.Type == flowcontrolv1.FlowSchemaConditionDangling {
				return string(c.Status)
			}
		}
		return "?"
	})),
}

func checkConditions(f check.Field, types []string) {
	var seen check.Seen[string]
	for f, kind := range check.Each(f.At("status.conditions"), types) {
		seen.Unique(f.At("type"), *kind)
		f.At("type").Need(*kind)
	}
}

func checkSchema(f check.Field, s *flowSchema) {
	f, spec := f.At("spec"), &s.Spec
	for _, fixed := range bootstrap.MandatoryFlowSchemas {
		if s.Name == fixed.Name && !check.Equal(spec, &fixed.Spec) {
			f.Invalid(s.Name, "the spec of this built-in schema cannot change")
		}
	}
	check.Between(f.At("matchingPrecedence"), spec.MatchingPrecedence, 1, flowcontrolv1.FlowSchemaMaxMatchingPrecedence)
	if spec.MatchingPrecedence == 1 && s.Name != flowcontrolv1.FlowSchemaNameExempt {
		f.At("matchingPrecedence").Invalid(1, "is reserved for the schema exempt")
	}
	if spec.DistinguisherMethod != nil {
		check.OneOf(f.At("distinguisherMethod.type"), spec.DistinguisherMethod.Type, "ByNamespace", "ByUser")
	}
	f.At("priorityLevelConfiguration.name").NeedIs(spec.PriorityLevelConfiguration.Name, check.Subdomain)
	for f, rule := range check.Each(f.At("rules"), spec.Rules) {
		f.At("subjects").NeedIf(len(rule.Subjects) == 0)
		for f, subject := range check.Each(f.At("subjects"), rule.Subjects) {
			checkSubject(f, subject)
		}
		if len(rule.ResourceRules)+len(rule.NonResourceRules) == 0 {
			f.Required("needs resourceRules or nonResourceRules")
		}
		for f, r := range check.Each(f.At("resourceRules"), rule.ResourceRules) {
			checkResourceRule(f, r)
		}
		for f, r := range check.Each(f.At("nonResourceRules"), rule.NonResourceRules) {
			checkVerbs(f.At("verbs"), r.Verbs)
			for f, url := range check.Each(f.At("nonResourceURLs"), names(f.At("nonResourceURLs"), r.NonResourceURLs)) {
				f.Is(*url, isURLPattern)
			}
		}
	}
}

func checkSubject(f check.Field, s *flowcontrolv1.Subject) {
	if !check.OneOf(f.At("kind"), s.Kind, "Group", "ServiceAccount", "User") {
		return
	}
	chosen := func(name string, kind flowcontrolv1.SubjectKind, set bool) bool {
		f.At(name).ForbidIf(set && s.Kind != kind, "does not fit the subject's kind")
		return s.Kind == kind && f.At(name).NeedIf(!set)
	}
	if chosen("user", flowcontrolv1.SubjectKindUser, s.User != nil) {
		f.At("user.name").Need(s.User.Name)
	}
	if chosen("group", flowcontrolv1.SubjectKindGroup, s.Group != nil) {
		f.At("group.name").Need(s.Group.Name)
	}
	if chosen("serviceAccount", flowcontrolv1.SubjectKindServiceAccount, s.ServiceAccount != nil) {
		if s.ServiceAccount.Name != flowcontrolv1.NameAll {
			f.At("serviceAccount.name").NeedIs(s.ServiceAccount.Name, check.Subdomain)
		}
		f.At("serviceAccount.namespace").NeedIs(s.ServiceAccount.Namespace, check.Label)
	}
}

// names requires a list that is either a lone "*" or has none, and returns it in the second case.
func names(f check.Field, list []string) []string {
	if !f.NeedIf(len(list) == 0) || !slices.Contains(list, "*") {
		return list
	}
	if len(list) > 1 {
		f.Invalid(list, `"*" must stand alone`)
	}
	return nil
}

func checkVerbs(f check.Field, verbs []string) {
	for _, verb := range names(f, verbs) {
		check.OneOf(f, verb, "create", "delete", "deletecollection", "get", "list", "patch", "proxy", "update", "watch")
	}
}

func checkResourceRule(f check.Field, r *flowcontrolv1.ResourcePolicyRule) {
	checkVerbs(f.At("verbs"), r.Verbs)
	names(f.At("apiGroups"), r.APIGroups)
	names(f.At("resources"), r.Resources)
	if len(r.Namespaces) > 0 || !r.ClusterScope {
		for f, namespace := range check.Each(f.At("namespaces"), names(f.At("namespaces"), r.Namespaces)) {
			f.Is(*namespace, check.Label)
		}
	}
}

func isURLPattern(url string) []string {
	if !strings.HasPrefix(url, "/") || strings.Contains(url, "//") || strings.ContainsAny(strings.TrimSuffix(url, "/*"), " *") {
		return []string{`must be an absolute path without spaces or empty parts, which may end in "/*"`}
	}
	return nil
}
