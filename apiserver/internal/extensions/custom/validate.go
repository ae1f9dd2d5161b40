package custom

import (
	"context"
	"math"
	"slices"
	"strings"

	structural "k8s.io/apiextensions-apiserver/pkg/apiserver/schema"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/cel"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/cel/model"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/listtype"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/objectmeta"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/validation"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/validation/field"
	celconfig "k8s.io/apiserver/pkg/apis/cel"
	"k8s.io/apiserver/pkg/cel/common"

	"kermo.dev/apiserver/internal/rest"
)

// validator holds what only writes need of a schema.
type validator struct {
	structure     *structural.Structural
	whole, status validation.SchemaValidator // status is nil if the schema has none
	rules         *cel.Validator             // nil without CEL rules
}

func (v *version) newValidator() (*validator, error) {
	s, err := v.structure()
	if err != nil {
		return nil, err
	}
	props, err := v.parseSchema()
	if err != nil {
		return nil, err
	}
	whole, converted, err := validation.NewSchemaValidator(props)
	if err != nil {
		return nil, err
	}
	checks := &validator{structure: s, whole: whole, rules: cel.NewValidator(s, true, celconfig.PerCallLimit)}
	if status, ok := converted.Properties["status"]; ok {
		checks.status = validation.NewSchemaValidatorFromOpenAPI(&status)
	}
	return checks, nil
}

// validate checks a write to the resource or to its status. An update is
// ratcheted: a fault in a part that it leaves alone does not stop it.
func (v *version) validate(c *rest.Call, obj, old object) field.ErrorList {
	checks, err := v.validator()
	if err != nil {
		return field.ErrorList{field.InternalError(nil, err)}
	}
	s, onlyStatus := checks.structure, c.Subresource == "status"
	var errs field.ErrorList
	var pair *common.CorrelatedObject
	if old != nil {
		pair = common.NewCorrelatedObject(obj.Object, old.Object, &model.Structural{Structural: s})
	}
	switch status, hasStatus := obj.Object["status"]; {
	case old == nil:
		errs = validation.ValidateCustomResource(nil, obj.Object, checks.whole)
	case !onlyStatus:
		errs = validation.ValidateCustomResourceUpdate(nil, obj.Object, old.Object, checks.whole, validation.WithRatcheting(pair))
	case hasStatus:
		errs = validation.ValidateCustomResourceUpdate(field.NewPath("status"), status, old.Object["status"], checks.status, validation.WithRatcheting(pair.Key("status")))
	}
	errs = append(errs, v.validateScale(obj, onlyStatus)...)
	if !onlyStatus {
		errs = append(errs, objectmeta.Validate(c.Context, nil, obj.Object, s, false)...)
	}
	if duplicates := listtype.ValidateListSetsAndMaps(nil, s, obj.Object); len(duplicates) > 0 &&
		(old == nil || len(listtype.ValidateListSetsAndMaps(nil, s, old.Object)) == 0) {
		errs = append(errs, duplicates...)
	}
	return append(errs, checks.runRules(c.Context, obj, pair, errs)...)
}

// shapeErrors break what the types and the cost estimates of CEL rules assume.
var shapeErrors = []field.ErrorType{
	field.ErrorTypeNotSupported, field.ErrorTypeRequired, field.ErrorTypeTooLong, field.ErrorTypeTooMany, field.ErrorTypeTypeInvalid,
}

func (v *validator) runRules(ctx context.Context, obj object, pair *common.CorrelatedObject, found field.ErrorList) (errs field.ErrorList) {
	switch {
	case v.rules == nil:
	case slices.ContainsFunc(found, func(e *field.Error) bool { return slices.Contains(shapeErrors, e.Type) }):
		errs = field.ErrorList{field.Invalid(nil, nil, "the CEL rules will be checked once the other errors are corrected")}
	case pair == nil:
		errs, _ = v.rules.Validate(ctx, nil, v.structure, obj.Object, nil, celconfig.RuntimeCELCostBudget)
	default:
		errs, _ = v.rules.Validate(ctx, nil, v.structure, obj.Object, pair.OldValue, celconfig.RuntimeCELCostBudget, cel.WithRatcheting(pair))
	}
	return errs
}

func (v *version) validateScale(obj object, onlyStatus bool) (errs field.ErrorList) {
	if v.Subresources == nil || v.Subresources.Scale == nil {
		return nil
	}
	scale := v.Subresources.Scale
	counts := []string{scale.SpecReplicasPath, scale.StatusReplicasPath}
	if onlyStatus {
		counts = counts[1:]
	}
	for _, path := range counts {
		if count, _, err := unstructured.NestedInt64(obj.Object, splitPath(path)...); err != nil || count < 0 || count > math.MaxInt32 {
			value, _, _ := unstructured.NestedFieldNoCopy(obj.Object, splitPath(path)...)
			errs = append(errs, field.Invalid(field.NewPath(path), value, "a count of replicas must be an integer from 0 to 2147483647"))
		}
	}
	if path := scale.LabelSelectorPath; path != nil {
		if selector, _, err := unstructured.NestedString(obj.Object, splitPath(*path)...); err != nil {
			errs = append(errs, field.Invalid(field.NewPath(*path), selector, err.Error()))
		}
	}
	return errs
}

// splitPath splits a simple JSON path such as .spec.replicas.
func splitPath(path string) []string { return strings.Split(strings.TrimPrefix(path, "."), ".") }
