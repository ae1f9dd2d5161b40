package custom

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	crdv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/extensions/callout"
)

const conversionTimeout = 30 * time.Second

// converter moves the objects of one definition between its versions.
type converter struct {
	definition    string
	webhook       *callout.Webhook // nil when versions differ only in name
	reviewVersion string
}

func newConverter(dialer *callout.Dialer, d *crd) *converter {
	c, conversion := &converter{definition: d.Name, reviewVersion: "v1beta1"}, d.Spec.Conversion
	if conversion == nil || conversion.Strategy != crdv1.WebhookConverter || conversion.Webhook == nil || conversion.Webhook.ClientConfig == nil {
		return c
	}
	offered := conversion.Webhook.ConversionReviewVersions
	if i := slices.IndexFunc(offered, func(v string) bool { return v == "v1" || v == "v1beta1" }); i >= 0 {
		c.reviewVersion = offered[i]
	}
	if config := conversion.Webhook.ClientConfig; config.Service != nil {
		service := &callout.Service{Namespace: config.Service.Namespace, Name: config.Service.Name, Port: *config.Service.Port}
		c.webhook = dialer.Webhook(service, ptr.Deref(config.Service.Path, ""), config.CABundle)
	} else {
		c.webhook = dialer.Webhook(nil, ptr.Deref(config.URL, ""), config.CABundle)
	}
	return c
}

// convert returns a new object in the version to, without the fields that it does not know.
func (c *converter) convert(ctx context.Context, obj object, to *version) (converted object, err error) {
	apiVersion := to.kind.GroupVersion().String()
	if obj.GetAPIVersion() == apiVersion {
		return obj.DeepCopy(), nil
	}
	if c.webhook == nil {
		converted = obj.DeepCopy()
		converted.SetAPIVersion(apiVersion)
	} else if converted, err = c.call(ctx, obj, apiVersion); err != nil {
		return nil, fmt.Errorf("conversion webhook for %s failed on %q, from %s to %s: %w", c.definition, obj.GetName(), obj.GetAPIVersion(), apiVersion, err)
	}
	_, err = to.coerce(converted, true)
	return converted, err
}

func (c *converter) call(ctx context.Context, obj object, apiVersion string) (object, error) {
	// The two versions of a review have the same JSON.
	review := &crdv1.ConversionReview{
		TypeMeta: metav1.TypeMeta{APIVersion: crdv1.GroupName + "/" + c.reviewVersion, Kind: "ConversionReview"},
		Request:  &crdv1.ConversionRequest{UID: uuid.NewUUID(), DesiredAPIVersion: apiVersion, Objects: []runtime.RawExtension{{Object: obj}}},
	}
	reply, err := callout.Post(ctx, c.webhook, conversionTimeout, review)
	if err != nil {
		return nil, err
	}
	switch answer := reply.Response; {
	case answer == nil:
		return nil, errors.New("its reply has no response")
	case c.reviewVersion == "v1" && (answer.UID != review.Request.UID || reply.TypeMeta != review.TypeMeta):
		return nil, errors.New("its reply lacks the apiVersion, kind and uid of the request")
	case answer.Result.Status != metav1.StatusSuccess:
		return nil, fmt.Errorf("it reports %q: %s", answer.Result.Status, answer.Result.Message)
	case len(answer.ConvertedObjects) != 1:
		return nil, fmt.Errorf("it returned %d objects for one", len(answer.ConvertedObjects))
	}
	converted := &unstructured.Unstructured{}
	if err := converted.UnmarshalJSON(reply.Response.ConvertedObjects[0].Raw); err != nil {
		return nil, err
	}
	if converted.GetAPIVersion() != apiVersion || converted.GetKind() != obj.GetKind() ||
		converted.GetName() != obj.GetName() || converted.GetNamespace() != obj.GetNamespace() || converted.GetUID() != obj.GetUID() {
		return nil, fmt.Errorf("it returned another object: %s %s %q", converted.GetAPIVersion(), converted.GetKind(), converted.GetName())
	}
	return converted, restoreMetadata(converted, obj)
}

// restoreMetadata lets a webhook change labels and annotations, and no other metadata.
func restoreMetadata(converted, original object) error {
	labels, _, labelsErr := unstructured.NestedNullCoercingStringMap(converted.Object, "metadata", "labels")
	annotations, _, annotationsErr := unstructured.NestedNullCoercingStringMap(converted.Object, "metadata", "annotations")
	converted.Object["metadata"] = runtime.DeepCopyJSONValue(original.Object["metadata"])
	converted.SetLabels(labels)
	converted.SetAnnotations(annotations)
	path := field.NewPath("metadata")
	invalid := append(metavalidation.ValidateLabels(labels, path.Child("labels")), apivalidation.ValidateAnnotations(annotations, path.Child("annotations"))...)
	return errors.Join(labelsErr, annotationsErr, invalid.ToAggregate())
}
