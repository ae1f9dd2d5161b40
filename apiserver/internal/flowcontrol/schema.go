package flowcontrol

import (
	"hash/maphash"
	"slices"
	"strings"
	"sync"

	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/apiserver/pkg/authentication/user"

	"kermo.dev/apiserver/internal/authz"
	"kermo.dev/apiserver/internal/request"
)

// A schema is a FlowSchema joined with its level.
type schema struct {
	name          string
	spec          flowcontrolv1.FlowSchemaSpec
	level         *level
	uid, levelUID []string // as header values
	metrics       func() *schemaMetrics
}

func newSchema(name string, spec flowcontrolv1.FlowSchemaSpec, l *level) *schema {
	return &schema{name: name, spec: spec, level: l, metrics: sync.OnceValue(func() *schemaMetrics { return metricsOf(name, l.name) })}
}

func classify(schemas []*schema, info *request.Info) *schema {
	for _, s := range schemas {
		for i := range s.spec.Rules {
			if ruleMatches(&s.spec.Rules[i], info) {
				return s
			}
		}
	}
	return schemas[len(schemas)-1]
}

func ruleMatches(rule *flowcontrolv1.PolicyRulesWithSubjects, info *request.Info) bool {
	if !slices.ContainsFunc(rule.Subjects, func(s flowcontrolv1.Subject) bool { return subjectMatches(s, info.User) }) {
		return false
	}
	if !info.IsResource {
		return slices.ContainsFunc(rule.NonResourceRules, func(r flowcontrolv1.NonResourcePolicyRule) bool {
			return authz.Listed(r.Verbs, info.Verb) && slices.ContainsFunc(r.NonResourceURLs, func(url string) bool {
				return url == "*" || url == info.Path || strings.HasPrefix(info.Path, strings.TrimSuffix(strings.TrimSuffix(url, "*"), "/")+"/")
			})
		})
	}
	resource := info.Resource
	if info.Subresource != "" {
		resource += "/" + info.Subresource
	}
	return slices.ContainsFunc(rule.ResourceRules, func(r flowcontrolv1.ResourcePolicyRule) bool {
		inScope := info.Namespace == "" && r.ClusterScope || info.Namespace != "" && authz.Listed(r.Namespaces, info.Namespace)
		return inScope && authz.Listed(r.Verbs, info.Verb) && authz.Listed(r.APIGroups, info.Group) && authz.Listed(r.Resources, resource)
	})
}

func subjectMatches(s flowcontrolv1.Subject, u user.Info) bool {
	switch {
	case s.User != nil:
		return s.User.Name == "*" || s.User.Name == u.GetName()
	case s.Group != nil:
		return s.Group.Name == "*" || slices.Contains(u.GetGroups(), s.Group.Name)
	case s.ServiceAccount != nil:
		account, isAccount := strings.CutPrefix(u.GetName(), serviceaccount.ServiceAccountUsernamePrefix)
		namespace, name, _ := strings.Cut(account, ":")
		return isAccount && namespace == s.ServiceAccount.Namespace && (s.ServiceAccount.Name == "*" || s.ServiceAccount.Name == name)
	}
	return false
}

// The seed is secret, so that nobody can choose a name that shares all of another's queues.
var flowSeed = maphash.MakeSeed()

func (s *schema) flowOf(info *request.Info) uint64 {
	flow := [2]string{s.name}
	if method := s.spec.DistinguisherMethod; method != nil && method.Type == flowcontrolv1.FlowDistinguisherMethodByUserType {
		flow[1] = info.User.GetName()
	} else if method != nil {
		flow[1] = info.Namespace
	}
	return maphash.Comparable(flowSeed, flow)
}
