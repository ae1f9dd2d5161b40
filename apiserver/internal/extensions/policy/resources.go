package policy

import (
	"cmp"
	"fmt"
	"time"

	registration "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metatable "k8s.io/apimachinery/pkg/api/meta/table"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/extensions/match"
	"kermo.dev/apiserver/internal/rest"
)

type (
	definition = registration.ValidatingAdmissionPolicy
	binding    = registration.ValidatingAdmissionPolicyBinding
)

const unset = "<unset>"

func (p *Policies) declareDefinitions() rest.Resource[definition] {
	return rest.Resource[definition]{
		Names: rest.Names{
			GroupVersion: registration.SchemeGroupVersion, Plural: "validatingadmissionpolicies", Categories: []string{"api-extensions"},
		},
		Policy: rest.Policy{RequireResourceVersion: true},
		Default: func(d *definition) {
			match.Default(&d.Spec.FailurePolicy, registration.Fail)
			defaultCriteria(d.Spec.MatchConstraints)
		},
		SpecChanged: func(d, old *definition) bool { return !equality.Semantic.DeepEqual(d.Spec, old.Spec) },
		Validate:    p.validateDefinition,
		Status:      &rest.Part[*definition]{Validate: validateStatus},
		Columns: []rest.Column[*definition]{
			{Name: "Name", Format: "name", Value: func(d *definition, _ time.Time) any { return d.Name }},
			{Name: "Validations", Type: "integer", Value: func(d *definition, _ time.Time) any { return len(d.Spec.Validations) }},
			{Name: "ParamKind", Value: func(d *definition, _ time.Time) any {
				if kind := d.Spec.ParamKind; kind != nil {
					return kind.APIVersion + "/" + kind.Kind
				}
				return unset
			}},
			{Name: "Age", Value: func(d *definition, _ time.Time) any {
				return metatable.ConvertToHumanReadableDateType(d.CreationTimestamp)
			}},
		},
	}
}

func (p *Policies) declareBindings() rest.Resource[binding] {
	return rest.Resource[binding]{
		Names: rest.Names{
			GroupVersion: registration.SchemeGroupVersion, Plural: "validatingadmissionpolicybindings", Categories: []string{"api-extensions"},
		},
		Policy:      rest.Policy{RequireResourceVersion: true},
		Default:     func(b *binding) { defaultCriteria(b.Spec.MatchResources) },
		SpecChanged: func(b, old *binding) bool { return !equality.Semantic.DeepEqual(b.Spec, old.Spec) },
		Validate:    p.validateBinding,
		Columns: []rest.Column[*binding]{
			{Name: "Name", Format: "name", Value: func(b *binding, _ time.Time) any { return b.Name }},
			{Name: "PolicyName", Value: func(b *binding, _ time.Time) any { return b.Spec.PolicyName }},
			{Name: "ParamRef", Value: func(b *binding, _ time.Time) any { return describeRef(b.Spec.ParamRef) }},
			{Name: "Age", Value: func(b *binding, _ time.Time) any {
				return metatable.ConvertToHumanReadableDateType(b.CreationTimestamp)
			}},
		},
	}
}

func describeRef(ref *registration.ParamRef) string {
	switch {
	case ref == nil:
		return unset
	case ref.Name == "":
		return metav1.FormatLabelSelector(ref.Selector)
	}
	return fmt.Sprintf("%s/%s", cmp.Or(ref.Namespace, "*"), ref.Name)
}

func defaultCriteria(c *registration.MatchResources) {
	if c == nil {
		return
	}
	match.Default(&c.MatchPolicy, registration.Equivalent)
	match.Default(&c.NamespaceSelector, metav1.LabelSelector{})
	match.Default(&c.ObjectSelector, metav1.LabelSelector{})
	for _, rules := range [][]registration.NamedRuleWithOperations{c.ResourceRules, c.ExcludeResourceRules} {
		for i := range rules {
			match.Default(&rules[i].Scope, registration.AllScopes)
		}
	}
}
