package match

import (
	"slices"
	"strings"

	registration "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	celplugin "k8s.io/apiserver/pkg/admission/plugin/cel"
	"k8s.io/apiserver/pkg/cel/environment"
)

const maxConditions = 64

// Default gives a pointer field its default value.
func Default[T any](p **T, value T) {
	if *p == nil {
		*p = &value
	}
}

// OneOf checks that a field is set to one of the supported values.
func OneOf[T ~string](path *field.Path, value *T, supported ...T) field.ErrorList {
	if value == nil {
		return field.ErrorList{field.Required(path, "")}
	}
	if !slices.Contains(supported, *value) {
		return field.ErrorList{field.NotSupported(path, *value, supported)}
	}
	return nil
}

// Invalid turns the findings of a check on a string into errors.
func Invalid(path *field.Path, value string, problems []string) (errs field.ErrorList) {
	for _, problem := range problems {
		errs = append(errs, field.Invalid(path, value, problem))
	}
	return errs
}

// ValidateSelector checks a label selector.
func ValidateSelector(path *field.Path, selector *metav1.LabelSelector) field.ErrorList {
	return metavalidation.ValidateLabelSelector(selector, metavalidation.LabelSelectorValidationOptions{}, path)
}

// ValidateRule checks one rule of a webhook or a policy.
func ValidateRule(path *field.Path, rule *registration.RuleWithOperations) field.ErrorList {
	errs := slices.Concat(
		validatePatterns(path.Child("operations"), rule.Operations),
		validatePatterns(path.Child("apiGroups"), rule.APIGroups),
		validatePatterns(path.Child("apiVersions"), rule.APIVersions),
		validateResources(path.Child("resources"), rule.Resources),
		OneOf(path.Child("scope"), rule.Scope, registration.AllScopes, registration.ClusterScope, registration.NamespacedScope))
	for i, operation := range rule.Operations {
		errs = append(errs, OneOf(path.Child("operations").Index(i), &operation,
			registration.OperationAll, registration.Connect, registration.Create, registration.Delete, registration.Update)...)
	}
	for i, version := range rule.APIVersions {
		if version == "" {
			errs = append(errs, field.Required(path.Child("apiVersions").Index(i), ""))
		}
	}
	return errs
}

func validatePatterns[T ~string](path *field.Path, patterns []T) field.ErrorList {
	if len(patterns) == 0 {
		return field.ErrorList{field.Required(path, "")}
	}
	if len(patterns) > 1 && slices.Contains(patterns, "*") {
		return field.ErrorList{field.Invalid(path, patterns, "'*' must stand alone")}
	}
	return nil
}

func validateResources(path *field.Path, resources []string) (errs field.ErrorList) {
	if len(resources) == 0 {
		return field.ErrorList{field.Required(path, "")}
	}
	lastPlain := ""
	for i, resource := range resources {
		name, subresource, nested := strings.Cut(resource, "/")
		switch {
		case resource == "":
			errs = append(errs, field.Required(path.Index(i), ""))
		case !nested:
			lastPlain = resource
		default:
			for _, wider := range []string{name + "/*", "*/" + subresource} {
				if slices.Contains(resources[:i], wider) {
					errs = append(errs, field.Invalid(path.Index(i), resource, "'"+wider+"' already covers it"))
				}
			}
		}
	}
	if len(resources) > 1 && slices.Contains(resources, "*/*") {
		errs = append(errs, field.Invalid(path, resources, "'*/*' must stand alone"))
	}
	// Upstream lets resources stand before a final '*', and stored objects rely on that.
	if slices.Contains(resources, "*") && lastPlain != "*" {
		errs = append(errs, field.Invalid(path, resources, "beside '*' only subresources may be listed"))
	}
	return errs
}

// ValidateConditions checks match conditions. Expressions that the stored
// object already has may use all the functions that can be evaluated.
func ValidateConditions(path *field.Path, conditions, stored []registration.MatchCondition, hasParams bool) (errs field.ErrorList) {
	if len(conditions) > maxConditions {
		return field.ErrorList{field.TooMany(path, len(conditions), maxConditions)}
	}
	for i, c := range conditions {
		known := slices.ContainsFunc(stored, func(old registration.MatchCondition) bool { return old.Expression == c.Expression })
		variables := celplugin.OptionalVariableDeclarations{HasParams: hasParams, HasAuthorizer: true}
		errs = append(errs, ValidateCompiled(path.Index(i).Child("expression"),
			conditionCompiler().CompileCELExpression(Boolean(c.Expression), variables, Mode(known)))...)
		switch name := path.Index(i).Child("name"); {
		case c.Name == "":
			errs = append(errs, field.Required(name, ""))
		case slices.ContainsFunc(conditions[:i], func(other registration.MatchCondition) bool { return other.Name == c.Name }):
			errs = append(errs, field.Duplicate(name, c.Name))
		default:
			errs = append(errs, Invalid(name, c.Name, content.IsLabelKey(c.Name))...)
		}
	}
	return errs
}

// Mode gives the environment for an expression that is stored already, or is new.
func Mode(stored bool) environment.Type {
	if stored {
		return environment.StoredExpressions
	}
	return environment.NewExpressions
}

// ValidateCompiled reports an expression that is empty or did not compile.
func ValidateCompiled(path *field.Path, result celplugin.CompilationResult) field.ErrorList {
	source := result.ExpressionAccessor.GetExpression()
	if strings.TrimSpace(source) == "" {
		return field.ErrorList{field.Required(path, "")}
	}
	if result.Error != nil {
		return field.ErrorList{field.Invalid(path, source, result.Error.Detail)}
	}
	return nil
}
