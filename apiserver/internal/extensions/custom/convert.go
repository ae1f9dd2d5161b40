package custom

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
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
	"kermo.dev/apiserver/internal/rest"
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
func (c *converter) convert(ctx context.Context, obj object, to *version) (object, error) {
	converted, err := c.convertAll(ctx, []rest.Object{obj}, to)
	if err != nil {
		return nil, err
	}
	return converted[0].(object), nil
}

// convertAll is convert for many objects, with one call of the webhook.
func (c *converter) convertAll(ctx context.Context, all []rest.Object, to *version) ([]rest.Object, error) {
	apiVersion := to.kind.GroupVersion().String()
	converted := make([]rest.Object, len(all))
	var places []int
	var others []object
	for i, stored := range all {
		if obj := stored.(object); obj.GetAPIVersion() == apiVersion {
			converted[i] = obj.DeepCopy()
		} else {
			places, others = append(places, i), append(others, obj)
		}
	}
	if len(others) == 0 {
		return converted, nil
	}
	results, err := c.call(ctx, others, apiVersion)
	if err != nil {
		what := strconv.Quote(others[0].GetName())
		if len(others) > 1 {
			what = fmt.Sprintf("%d objects, the first of them %s", len(others), what)
		}
		return nil, fmt.Errorf("conversion webhook for %s failed on %s, from %s to %s: %w", c.definition, what, others[0].GetAPIVersion(), apiVersion, err)
	}
	for i, obj := range results {
		if _, err := to.coerce(obj, true); err != nil {
			return nil, err
		}
		converted[places[i]] = obj
	}
	return converted, nil
}

func (c *converter) call(ctx context.Context, all []object, apiVersion string) ([]object, error) {
	converted := make([]object, len(all))
	if c.webhook == nil {
		for i, obj := range all {
			converted[i] = obj.DeepCopy()
			converted[i].SetAPIVersion(apiVersion)
		}
		return converted, nil
	}
	// The two versions of a review have the same JSON.
	review := &crdv1.ConversionReview{
		TypeMeta: metav1.TypeMeta{APIVersion: crdv1.GroupName + "/" + c.reviewVersion, Kind: "ConversionReview"},
		Request:  &crdv1.ConversionRequest{UID: uuid.NewUUID(), DesiredAPIVersion: apiVersion},
	}
	for _, obj := range all {
		review.Request.Objects = append(review.Request.Objects, runtime.RawExtension{Object: obj})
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
	case len(answer.ConvertedObjects) != len(all):
		return nil, fmt.Errorf("it returned %d objects for %d", len(answer.ConvertedObjects), len(all))
	}
	for i, obj := range all {
		got := &unstructured.Unstructured{}
		if err := got.UnmarshalJSON(reply.Response.ConvertedObjects[i].Raw); err != nil {
			return nil, err
		}
		if got.GetAPIVersion() != apiVersion || got.GetKind() != obj.GetKind() ||
			got.GetName() != obj.GetName() || got.GetNamespace() != obj.GetNamespace() || got.GetUID() != obj.GetUID() {
			return nil, fmt.Errorf("for %q it returned another object: %s %s %q", obj.GetName(), got.GetAPIVersion(), got.GetKind(), got.GetName())
		}
		if err := restoreMetadata(got, obj); err != nil {
			return nil, err
		}
		converted[i] = got
	}
	return converted, nil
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
