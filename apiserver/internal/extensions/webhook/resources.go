package webhook

import (
	"slices"
	"time"

	registration "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metatable "k8s.io/apimachinery/pkg/api/meta/table"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	webhookchecks "k8s.io/apiserver/pkg/util/webhook"

	"kermo.dev/apiserver/internal/extensions/match"
	"kermo.dev/apiserver/internal/rest"
)

type (
	mutatingConfiguration   = registration.MutatingWebhookConfiguration
	validatingConfiguration = registration.ValidatingWebhookConfiguration
	// settings serve for both sorts of webhook: a mutating one has one field more.
	settings = registration.MutatingWebhook
)

var reviewVersions = []string{"v1", "v1beta1"}

// MutatingConfigurations declares the resource.
var MutatingConfigurations = rest.Resource[mutatingConfiguration]{
	Names: rest.Names{
		GroupVersion: registration.SchemeGroupVersion, Plural: "mutatingwebhookconfigurations", Categories: []string{"api-extensions"},
	},
	Policy: rest.Policy{RequireResourceVersion: true},
	Default: func(c *mutatingConfiguration) {
		for i := range c.Webhooks {
			setDefaults(&c.Webhooks[i])
		}
	},
	SpecChanged: func(c, old *mutatingConfiguration) bool {
		return !equality.Semantic.DeepEqual(c.Webhooks, old.Webhooks)
	},
	Validate: func(_ *rest.Call, c, old *mutatingConfiguration) field.ErrorList {
		return validate(mutatingSettings(c), mutatingSettings(old))
	},
	Columns: columns(mutatingSettings),
}

// ValidatingConfigurations declares the resource.
var ValidatingConfigurations = rest.Resource[validatingConfiguration]{
	Names: rest.Names{
		GroupVersion: registration.SchemeGroupVersion, Plural: "validatingwebhookconfigurations", Categories: []string{"api-extensions"},
	},
	Policy: rest.Policy{RequireResourceVersion: true},
	Default: func(c *validatingConfiguration) {
		for i, s := range validatingSettings(c) {
			setDefaults(&s)
			w := &c.Webhooks[i]
			w.FailurePolicy, w.MatchPolicy, w.TimeoutSeconds = s.FailurePolicy, s.MatchPolicy, s.TimeoutSeconds
			w.NamespaceSelector, w.ObjectSelector = s.NamespaceSelector, s.ObjectSelector
		}
	},
	SpecChanged: func(c, old *validatingConfiguration) bool {
		return !equality.Semantic.DeepEqual(c.Webhooks, old.Webhooks)
	},
	Validate: func(_ *rest.Call, c, old *validatingConfiguration) field.ErrorList {
		return validate(validatingSettings(c), validatingSettings(old))
	},
	Columns: columns(validatingSettings),
}

func mutatingSettings(c *mutatingConfiguration) []settings {
	if c == nil {
		return nil
	}
	return c.Webhooks
}

// validatingSettings shares rules and the client configuration with c.
func validatingSettings(c *validatingConfiguration) (all []settings) {
	if c == nil {
		return nil
	}
	for _, w := range c.Webhooks {
		all = append(all, settings{
			Name: w.Name, ClientConfig: w.ClientConfig, Rules: w.Rules, FailurePolicy: w.FailurePolicy, MatchPolicy: w.MatchPolicy,
			NamespaceSelector: w.NamespaceSelector, ObjectSelector: w.ObjectSelector, SideEffects: w.SideEffects,
			TimeoutSeconds: w.TimeoutSeconds, AdmissionReviewVersions: w.AdmissionReviewVersions, MatchConditions: w.MatchConditions,
			ReinvocationPolicy: new(registration.NeverReinvocationPolicy),
		})
	}
	return all
}

func columns[P metav1.Object](webhooks func(P) []settings) []rest.Column[P] {
	return []rest.Column[P]{
		{Name: "Name", Format: "name", Value: func(c P, _ time.Time) any { return c.GetName() }},
		{Name: "Webhooks", Type: "integer", Value: func(c P, _ time.Time) any { return len(webhooks(c)) }},
		{Name: "Age", Value: func(c P, _ time.Time) any { return metatable.ConvertToHumanReadableDateType(c.GetCreationTimestamp()) }},
	}
}

func setDefaults(w *settings) {
	match.Default(&w.FailurePolicy, registration.Fail)
	match.Default(&w.MatchPolicy, registration.Equivalent)
	match.Default(&w.NamespaceSelector, metav1.LabelSelector{})
	match.Default(&w.ObjectSelector, metav1.LabelSelector{})
	match.Default(&w.TimeoutSeconds, 10)
	match.Default(&w.ReinvocationPolicy, registration.NeverReinvocationPolicy)
	if service := w.ClientConfig.Service; service != nil {
		match.Default(&service.Port, 443)
	}
	for i := range w.Rules {
		match.Default(&w.Rules[i].Scope, registration.AllScopes)
	}
}

func validate(webhooks, stored []settings) (errs field.ErrorList) {
	for i, w := range webhooks {
		path := field.NewPath("webhooks").Index(i)
		sameName := func(other settings) bool { return other.Name == w.Name }
		if w.Name != "" && slices.ContainsFunc(webhooks[:i], sameName) {
			errs = append(errs, field.Duplicate(path.Child("name"), w.Name))
		}
		var old settings
		if j := slices.IndexFunc(stored, sameName); j >= 0 {
			old = stored[j]
		}
		errs = append(errs, validateWebhook(path, &w, &old)...)
	}
	return errs
}

func validateWebhook(path *field.Path, w, old *settings) field.ErrorList {
	sideEffects := []registration.SideEffectClass{registration.SideEffectClassNone, registration.SideEffectClassNoneOnDryRun}
	if old.SideEffects != nil && !slices.Contains(sideEffects, *old.SideEffects) {
		sideEffects = append(sideEffects, *old.SideEffects) // stored through an older API
	}
	errs := slices.Concat(
		validation.IsFullyQualifiedName(path.Child("name"), w.Name),
		match.OneOf(path.Child("failurePolicy"), w.FailurePolicy, registration.Fail, registration.Ignore),
		match.OneOf(path.Child("matchPolicy"), w.MatchPolicy, registration.Equivalent, registration.Exact),
		match.OneOf(path.Child("sideEffects"), w.SideEffects, sideEffects...),
		match.OneOf(path.Child("reinvocationPolicy"), w.ReinvocationPolicy, registration.IfNeededReinvocationPolicy, registration.NeverReinvocationPolicy),
		match.ValidateSelector(path.Child("namespaceSelector"), w.NamespaceSelector),
		match.ValidateSelector(path.Child("objectSelector"), w.ObjectSelector),
		match.ValidateConditions(path.Child("matchConditions"), w.MatchConditions, old.MatchConditions, false),
		validateClient(path.Child("clientConfig"), &w.ClientConfig),
		validateReviewVersions(path.Child("admissionReviewVersions"), w.AdmissionReviewVersions))
	for i := range w.Rules {
		errs = append(errs, match.ValidateRule(path.Child("rules").Index(i), &w.Rules[i])...)
	}
	if seconds := *w.TimeoutSeconds; seconds < 1 || seconds > 30 {
		errs = append(errs, field.Invalid(path.Child("timeoutSeconds"), seconds, "must be from 1 to 30"))
	}
	return errs
}

func validateClient(path *field.Path, c *registration.WebhookClientConfig) field.ErrorList {
	switch {
	case (c.URL == nil) == (c.Service == nil):
		return field.ErrorList{field.Required(path, "set either url or service")}
	case c.URL != nil:
		return webhookchecks.ValidateWebhookURL(path.Child("url"), *c.URL, true)
	}
	return webhookchecks.ValidateWebhookService(path.Child("service"), c.Service.Namespace, c.Service.Name, c.Service.Path, *c.Service.Port)
}

func validateReviewVersions(path *field.Path, versions []string) (errs field.ErrorList) {
	if len(versions) == 0 {
		return field.ErrorList{field.Required(path, "list v1 or v1beta1")}
	}
	for i, version := range versions {
		if slices.Contains(versions[:i], version) {
			errs = append(errs, field.Invalid(path.Index(i), version, "is listed twice"))
		} else {
			errs = append(errs, match.Invalid(path.Index(i), version, validation.IsDNS1035Label(version))...)
		}
	}
	if reviewVersion(versions) == "" {
		errs = append(errs, field.Invalid(path, versions, "must include v1 or v1beta1"))
	}
	return errs
}

// reviewVersion picks the first version that both sides understand.
func reviewVersion(versions []string) string {
	if i := slices.IndexFunc(versions, func(v string) bool { return slices.Contains(reviewVersions, v) }); i >= 0 {
		return versions[i]
	}
	return ""
}
