package policy

import (
	"regexp"
	"slices"
	"strings"

	registration "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"kermo.dev/apiserver/internal/extensions/match"
	"kermo.dev/apiserver/internal/rest"
)

const (
	maxAnnotations           = 20
	maxAnnotationExpressions = 5 << 10
)

var (
	identifier    = regexp.MustCompile(`^[_a-zA-Z][_a-zA-Z0-9]*$`)
	reservedWords = strings.Fields("true false null in as break const continue else for function if import let loop package namespace return var void while")
)

func (p *Policies) validateDefinition(c *rest.Call, d, old *definition) field.ErrorList {
	path, spec := field.NewPath("spec"), &d.Spec
	var stored registration.ValidatingAdmissionPolicySpec
	if old != nil {
		if stored = old.Spec; equality.Semantic.DeepEqual(stored, *spec) {
			return nil
		}
	}
	errs := slices.Concat(
		match.OneOf(path.Child("failurePolicy"), spec.FailurePolicy, registration.Fail, registration.Ignore),
		validateParamKind(path.Child("paramKind"), spec.ParamKind),
		validateCriteria(path.Child("matchConstraints"), spec.MatchConstraints),
		match.ValidateConditions(path.Child("matchConditions"), spec.MatchConditions, stored.MatchConditions, spec.ParamKind != nil),
		validateWording(path, d),
		compile(spec, sources(&stored)).errs)
	if spec.MatchConstraints == nil {
		errs = append(errs, field.Required(path.Child("matchConstraints"), ""))
	} else if len(spec.MatchConstraints.ResourceRules) == 0 {
		errs = append(errs, field.Required(path.Child("matchConstraints", "resourceRules"), ""))
	}
	if len(spec.Validations)+len(spec.AuditAnnotations) == 0 {
		const either = "a policy needs a validation or an audit annotation"
		errs = append(errs, field.Required(path.Child("validations"), either), field.Required(path.Child("auditAnnotations"), either))
	}
	if len(errs) == 0 && spec.ParamKind != nil && !equality.Semantic.DeepEqual(spec.ParamKind, stored.ParamKind) {
		return p.mayRead(c, path.Child("paramKind"), spec.ParamKind, "*", "*")
	}
	return errs
}

// validateWording checks what stands around the expressions: names, messages and keys.
func validateWording(spec *field.Path, d *definition) (errs field.ErrorList) {
	for i, v := range d.Spec.Variables {
		if path := spec.Child("variables").Index(i).Child("name"); strings.TrimSpace(v.Name) == "" {
			errs = append(errs, field.Required(path, ""))
		} else if !identifier.MatchString(v.Name) || slices.Contains(reservedWords, v.Name) {
			errs = append(errs, field.Invalid(path, v.Name, "must be a CEL identifier"))
		}
	}
	for i, v := range d.Spec.Validations {
		path := spec.Child("validations").Index(i)
		if message := strings.TrimSpace(v.Message); v.Message != "" && (message == "" || strings.ContainsAny(message, "\r\n")) {
			errs = append(errs, field.Invalid(path.Child("message"), v.Message, "must be one line of text"))
		}
		if v.Reason != nil {
			errs = append(errs, match.OneOf(path.Child("reason"), v.Reason,
				metav1.StatusReasonForbidden, metav1.StatusReasonInvalid, metav1.StatusReasonRequestEntityTooLarge)...)
		}
	}
	annotations := d.Spec.AuditAnnotations
	if len(annotations) > maxAnnotations {
		errs = append(errs, field.Invalid(spec.Child("auditAnnotations"), len(annotations), "at most 20 are allowed"))
	}
	for i, a := range annotations {
		path := spec.Child("auditAnnotations").Index(i)
		key := d.Name + "/" + a.Key
		errs = append(errs, match.Invalid(path.Child("key"), key, content.IsLabelKey(key))...)
		if slices.ContainsFunc(annotations[:i], func(other registration.AuditAnnotation) bool { return other.Key == a.Key }) {
			errs = append(errs, field.Duplicate(path.Child("key"), a.Key))
		}
		if len(strings.TrimSpace(a.ValueExpression)) > maxAnnotationExpressions {
			errs = append(errs, field.Required(path.Child("valueExpression"), "must be no longer than 5120 bytes"))
		}
	}
	return errs
}

func validateParamKind(path *field.Path, kind *registration.ParamKind) (errs field.ErrorList) {
	if kind == nil {
		return nil
	}
	switch version, err := schema.ParseGroupVersion(kind.APIVersion); {
	case kind.APIVersion == "":
		errs = append(errs, field.Required(path.Child("apiVersion"), ""))
	case err != nil:
		errs = append(errs, field.Invalid(path.Child("apiVersion"), kind.APIVersion, err.Error()))
	default:
		errs = match.Invalid(path.Child("apiVersion"), version.Version, validation.IsDNS1035Label(version.Version))
		if version.Group != "" {
			errs = append(errs, match.Invalid(path.Child("apiVersion"), version.Group, validation.IsDNS1123Subdomain(version.Group))...)
		}
	}
	if kind.Kind == "" {
		return append(errs, field.Required(path.Child("kind"), ""))
	}
	return append(errs, match.Invalid(path.Child("kind"), kind.Kind, validation.IsDNS1035Label(strings.ToLower(kind.Kind)))...)
}

func validateCriteria(path *field.Path, c *registration.MatchResources) field.ErrorList {
	if c == nil {
		return nil
	}
	return slices.Concat(
		match.OneOf(path.Child("matchPolicy"), c.MatchPolicy, registration.Equivalent, registration.Exact),
		match.ValidateSelector(path.Child("namespaceSelector"), c.NamespaceSelector),
		match.ValidateSelector(path.Child("objectSelector"), c.ObjectSelector),
		validateRules(path.Child("resourceRules"), c.ResourceRules),
		validateRules(path.Child("excludeResourceRules"), c.ExcludeResourceRules))
}

func validateRules(path *field.Path, rules []registration.NamedRuleWithOperations) (errs field.ErrorList) {
	for i, rule := range rules {
		errs = append(errs, match.ValidateRule(path.Index(i), &rule.RuleWithOperations)...)
		for j, name := range rule.ResourceNames {
			at := path.Index(i).Child("resourceNames").Index(j)
			errs = append(errs, match.Invalid(at, name, content.IsPathSegmentName(name))...)
			if slices.Contains(rule.ResourceNames[:j], name) {
				errs = append(errs, field.Duplicate(at, name))
			}
		}
	}
	return errs
}

func validateStatus(_ *rest.Call, d, _ *definition) field.ErrorList {
	path := field.NewPath("status")
	errs := metavalidation.ValidateConditions(d.Status.Conditions, path.Child("conditions"))
	if d.Status.TypeChecking != nil {
		for i, w := range d.Status.TypeChecking.ExpressionWarnings {
			at := path.Child("typeChecking", "expressionWarnings").Index(i)
			if w.Warning == "" {
				errs = append(errs, field.Required(at.Child("warning"), ""))
			}
			if strings.TrimSpace(w.FieldRef) == "" {
				errs = append(errs, field.Required(at.Child("fieldRef"), ""))
			}
		}
	}
	return errs
}

func (p *Policies) validateBinding(c *rest.Call, b, old *binding) field.ErrorList {
	path, spec := field.NewPath("spec"), &b.Spec
	errs := slices.Concat(
		validateParamRef(path.Child("paramRef"), spec.ParamRef),
		validateCriteria(path.Child("matchResources"), spec.MatchResources),
		validateActions(path.Child("validationActions"), spec.ValidationActions))
	if spec.PolicyName == "" {
		errs = append(errs, field.Required(path.Child("policyName"), ""))
	} else {
		errs = append(errs, match.Invalid(path.Child("policyName"), spec.PolicyName, validation.IsDNS1123Subdomain(spec.PolicyName))...)
	}
	if len(errs) > 0 || spec.ParamRef == nil || old != nil && old.Spec.PolicyName == spec.PolicyName && equality.Semantic.DeepEqual(old.Spec.ParamRef, spec.ParamRef) {
		return errs
	}
	var kind *registration.ParamKind
	if d, err := rest.ClientFor[definition](c.Registry).Get(c.Context, "", spec.PolicyName); err == nil {
		kind = d.Spec.ParamKind
	}
	return p.mayRead(c, path.Child("paramRef"), kind, spec.ParamRef.Namespace, spec.ParamRef.Name)
}

func validateParamRef(path *field.Path, ref *registration.ParamRef) field.ErrorList {
	if ref == nil {
		return nil
	}
	errs := slices.Concat(
		match.Invalid(path.Child("name"), ref.Name, content.IsPathSegmentName(ref.Name)),
		match.ValidateSelector(path.Child("selector"), ref.Selector))
	if action := ref.ParameterNotFoundAction; action != nil && *action == "" {
		errs = append(errs, field.Required(path.Child("parameterNotFoundAction"), ""))
	} else {
		errs = append(errs, match.OneOf(path.Child("parameterNotFoundAction"), action, registration.DenyAction, registration.AllowAction)...)
	}
	const either = "set either name or selector"
	switch {
	case ref.Name != "" && ref.Selector != nil:
		errs = append(errs, field.Forbidden(path.Child("name"), either), field.Forbidden(path.Child("selector"), either))
	case ref.Name == "" && ref.Selector == nil:
		errs = append(errs, field.Required(path, either))
	}
	return errs
}

func validateActions(path *field.Path, actions []registration.ValidationAction) (errs field.ErrorList) {
	for i, action := range actions {
		errs = append(errs, match.OneOf(path.Index(i), &action, registration.Audit, registration.Deny, registration.Warn)...)
		if slices.Contains(actions[:i], action) {
			errs = append(errs, field.Duplicate(path.Index(i), action))
		}
	}
	if len(actions) == 0 {
		errs = append(errs, field.Required(path, ""))
	}
	if slices.Contains(actions, registration.Deny) && slices.Contains(actions, registration.Warn) {
		errs = append(errs, field.Invalid(path, actions, "Deny and Warn would tell the client the same thing twice"))
	}
	return errs
}
