package aggregate

import (
	"fmt"
	"slices"
	"time"

	metatable "k8s.io/apimachinery/pkg/api/meta/table"
	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	registration "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	"k8s.io/kube-aggregator/pkg/apis/apiregistration/v1/helper"

	"kermo.dev/apiserver/internal/extensions/match"
	"kermo.dev/apiserver/internal/rest"
)

type apiService = registration.APIService

// APIServices declares the resource.
var APIServices = rest.Resource[apiService]{
	Names: rest.Names{GroupVersion: registration.SchemeGroupVersion, Plural: "apiservices", Categories: []string{"api-extensions"}},
	Policy: rest.Policy{
		StoragePrefix: "apiregistration.k8s.io/apiservices", RequireResourceVersion: true,
		ValidateName: func(name string, _ bool) []string { return content.IsPathSegmentName(name) },
	},
	Default: registration.SetObjectDefaults_APIService,
	Prepare: func(_ *rest.Call, s, old *apiService) {
		if old == nil && s.Spec.Service == nil {
			helper.SetAPIServiceCondition(s, helper.NewLocalAvailableAPIServiceCondition())
		}
	},
	Validate: validate,
	Format:   &rest.Format[*apiService]{Encode: encode, Decode: decode},
	Status:   &rest.Part[*apiService]{Validate: validateStatus},
	Columns: []rest.Column[*apiService]{
		{Name: "Name", Format: "name", Value: func(s *apiService, _ time.Time) any { return s.Name }},
		{Name: "Service", Value: func(s *apiService, _ time.Time) any {
			if s.Spec.Service == nil {
				return "Local"
			}
			return s.Spec.Service.Namespace + "/" + s.Spec.Service.Name
		}},
		{Name: "Available", Value: func(s *apiService, _ time.Time) any {
			switch c := helper.GetAPIServiceConditionByType(s, registration.Available); {
			case c == nil:
				return "Unknown"
			case c.Status == registration.ConditionTrue || c.Reason == "":
				return string(c.Status)
			default:
				return fmt.Sprintf("%s (%s)", c.Status, c.Reason)
			}
		}},
		{Name: "Age", Value: func(s *apiService, _ time.Time) any {
			return metatable.ConvertToHumanReadableDateType(s.CreationTimestamp)
		}},
	},
}

// encode gives JSON, as upstream stores it.
func encode(s *apiService) ([]byte, error) {
	stored := *s
	stored.APIVersion, stored.Kind = registration.SchemeGroupVersion.String(), "APIService"
	return json.Marshal(&stored)
}

// decode also reads v1beta1, which has the same fields.
func decode(data []byte) (*apiService, error) {
	s := new(apiService)
	return s, json.Unmarshal(data, s)
}

func validate(c *rest.Call, s, _ *apiService) field.ErrorList {
	if s.Spec.Service != nil && isBuiltin(schema.GroupVersion{Group: s.Spec.Group, Version: s.Spec.Version}) {
		c.Warn("spec.service is ignored: a built-in API is always served locally")
	}
	path, spec := field.NewPath("spec"), &s.Spec
	errs := match.Invalid(path.Child("version"), spec.Version, validation.IsDNS1035Label(spec.Version))
	if want := spec.Version + "." + spec.Group; s.Name != "" && s.Name != want {
		errs = append(errs, field.Invalid(field.NewPath("metadata", "name"), s.Name, fmt.Sprintf("must be the version, a dot and the group: %q", want)))
	}
	if spec.Group != "" {
		errs = append(errs, match.Invalid(path.Child("group"), spec.Group, validation.IsDNS1123Subdomain(spec.Group))...)
	} else if spec.Version != "v1" {
		errs = append(errs, field.Required(path.Child("group"), "only v1 has no group"))
	}
	if spec.GroupPriorityMinimum < 1 || spec.GroupPriorityMinimum > 20000 {
		errs = append(errs, field.Invalid(path.Child("groupPriorityMinimum"), spec.GroupPriorityMinimum, "must be from 1 to 20000"))
	}
	if spec.VersionPriority < 1 || spec.VersionPriority > 1000 {
		errs = append(errs, field.Invalid(path.Child("versionPriority"), spec.VersionPriority, "must be from 1 to 1000"))
	}
	return slices.Concat(errs, validateServer(path, spec))
}

func validateServer(path *field.Path, spec *registration.APIServiceSpec) (errs field.ErrorList) {
	if spec.InsecureSkipTLSVerify && (spec.Service == nil || len(spec.CABundle) > 0) {
		errs = append(errs, field.Invalid(path.Child("insecureSkipTLSVerify"), true, "needs a service, and no caBundle"))
	}
	service := spec.Service
	if service == nil {
		if len(spec.CABundle) > 0 {
			errs = append(errs, field.Invalid(path.Child("caBundle"), fmt.Sprintf("%d bytes", len(spec.CABundle)), "needs a service"))
		}
		return errs
	}
	if service.Namespace == "" {
		errs = append(errs, field.Required(path.Child("service", "namespace"), ""))
	}
	if service.Name == "" {
		errs = append(errs, field.Required(path.Child("service", "name"), ""))
	}
	for _, problem := range validation.IsValidPortNum(int(*service.Port)) {
		errs = append(errs, field.Invalid(path.Child("service", "port"), *service.Port, problem))
	}
	return errs
}

func validateStatus(_ *rest.Call, s, _ *apiService) (errs field.ErrorList) {
	for i, c := range s.Status.Conditions {
		errs = append(errs, match.OneOf(field.NewPath("status", "conditions").Index(i).Child("status"), &c.Status,
			registration.ConditionTrue, registration.ConditionFalse, registration.ConditionUnknown)...)
	}
	return errs
}
