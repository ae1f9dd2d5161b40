package custom

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	"k8s.io/apiextensions-apiserver/pkg/apis/apiextensions"
	crdv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	crdvalidation "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/validation"
	structural "k8s.io/apiextensions-apiserver/pkg/apiserver/schema"
	schemavalidation "k8s.io/apiextensions-apiserver/pkg/apiserver/validation"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apiserver/pkg/cel/environment"
	"k8s.io/kube-openapi/pkg/validation/spec"

	"kermo.dev/apiserver/internal/rest"
)

type crd = crdv1.CustomResourceDefinition

// Resource declares the definitions themselves.
var Resource = rest.Resource[crd]{
	Names: rest.Names{
		GroupVersion: crdv1.SchemeGroupVersion, Plural: "customresourcedefinitions",
		ShortNames: []string{"crd", "crds"}, Categories: []string{"api-extensions"},
	},
	Policy: rest.Policy{
		StoragePrefix: "apiextensions.k8s.io/customresourcedefinitions", RequireResourceVersion: true, ReturnDeleted: true,
		ValidateName: func(string, bool) []string { return nil }, // validateDefinition ties the name to the spec
	},
	Default: crdv1.SetObjectDefaults_CustomResourceDefinition,
	Prepare: func(_ *rest.Call, d, _ *crd) {
		if version, err := apihelpers.GetCRDStorageVersion(d); err == nil && !apihelpers.IsStoredVersion(d, version) {
			d.Status.StoredVersions = append(slices.Clip(d.Status.StoredVersions), version)
		}
	},
	SpecChanged: func(d, old *crd) bool { return !equality.Semantic.DeepEqual(d.Spec, old.Spec) },
	Validate:    validateDefinition,
	OnDelete: func(d *crd) {
		if !apihelpers.CRDHasFinalizer(d, apiextensions.CustomResourceCleanupFinalizer) {
			d.Finalizers = append(d.Finalizers, apiextensions.CustomResourceCleanupFinalizer)
		}
		apihelpers.SetCRDCondition(d, condition(crdv1.Terminating, true, "InstanceDeletionPending", "its objects will be deleted first"))
	},
	Status: &rest.Part[*crd]{Validate: validateDefinitionStatus},
	Columns: []rest.Column[*crd]{
		{Name: "Name", Format: "name", Value: func(d *crd, _ time.Time) any { return d.Name }},
		{Name: "Created At", Type: "date", Value: func(d *crd, _ time.Time) any { return d.CreationTimestamp.UTC().Format(time.RFC3339) }},
	},
	Format: &rest.Format[*crd]{Version: "v1beta1", Encode: encodeDefinition, Decode: decodeDefinition},
}

func validateDefinition(c *rest.Call, d, old *crd) field.ErrorList {
	if old != nil && d.Annotations[crdv1.KubeAPIApprovedAnnotation] == old.Annotations[crdv1.KubeAPIApprovedAnnotation] &&
		equality.Semantic.DeepEqual(d.Spec, old.Spec) {
		return nil
	}
	var errs field.ErrorList
	next, err := toInternal(d)
	if err != nil {
		return field.ErrorList{field.Invalid(field.NewPath("spec"), field.OmitValueType{}, err.Error())}
	}
	if errs := checkSelectable(next); errs != nil {
		return errs
	}
	var knownFormats []string
	if old == nil {
		errs = crdvalidation.ValidateCustomResourceDefinition(c.Context, next)
	} else if previous, err := toInternal(old); err != nil {
		return field.ErrorList{field.InternalError(field.NewPath("spec"), err)}
	} else {
		errs, knownFormats = crdvalidation.ValidateCustomResourceDefinitionUpdate(c.Context, next, previous), ignoredFormats(previous)
	}
	for _, format := range ignoredFormats(next) {
		if !slices.Contains(knownFormats, format) {
			c.Warn(fmt.Sprintf("unrecognized format %q", format))
		}
	}
	// The request path has applied the standard rules of metadata already.
	return slices.DeleteFunc(errs, func(e *field.Error) bool {
		return strings.HasPrefix(e.Field, "metadata.") && e.Field != "metadata.name" && !strings.Contains(e.Field, crdv1.KubeAPIApprovedAnnotation)
	})
}

// checkSelectable refuses selectable fields that have no usable schema, on which the library panics.
func checkSelectable(d *apiextensions.CustomResourceDefinition) (errs field.ErrorList) {
	for i, v := range d.Spec.Versions {
		schema := cmp.Or(v.Schema, d.Spec.Validation)
		if schema == nil || len(v.SelectableFields)+len(d.Spec.SelectableFields) == 0 {
			continue
		}
		path := field.NewPath("spec", "versions").Index(i).Child("schema", "openAPIV3Schema")
		if schema.OpenAPIV3Schema == nil {
			errs = append(errs, field.Required(path, "every version needs a schema"))
		} else if _, err := structural.NewStructural(schema.OpenAPIV3Schema); err != nil {
			errs = append(errs, field.Invalid(path, field.OmitValueType{}, err.Error()))
		}
	}
	return errs
}

// ignoredFormats lists the formats in a definition that nothing checks.
func ignoredFormats(d *apiextensions.CustomResourceDefinition) (formats []string) {
	crdvalidation.HasSchemaWith(&d.Spec, func(s *apiextensions.JSONSchemaProps) bool {
		if s.Format != "" {
			formats = append(formats, schemavalidation.GetUnrecognizedFormats(new(spec.Schema).Typed(s.Type, s.Format), environment.DefaultCompatibilityVersion())...)
		}
		return false
	})
	return formats
}

func validateDefinitionStatus(_ *rest.Call, d, _ *crd) field.ErrorList {
	var status apiextensions.CustomResourceDefinitionStatus
	if err := crdv1.Convert_v1_CustomResourceDefinitionStatus_To_apiextensions_CustomResourceDefinitionStatus(&d.Status, &status, nil); err != nil {
		return field.ErrorList{field.InternalError(field.NewPath("status"), err)}
	}
	return crdvalidation.ValidateCustomResourceDefinitionStatus(&status, field.NewPath("status"))
}

func condition(typ crdv1.CustomResourceDefinitionConditionType, holds bool, reason, message string) crdv1.CustomResourceDefinitionCondition {
	c := crdv1.CustomResourceDefinitionCondition{Type: typ, Status: crdv1.ConditionFalse, Reason: reason, Message: message}
	if holds {
		c.Status = crdv1.ConditionTrue
	}
	return c
}
