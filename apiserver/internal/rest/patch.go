package rest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/mergepatch"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"k8s.io/apimachinery/pkg/util/validation/field"
	kjson "sigs.k8s.io/json"

	"kermo.dev/apiserver/internal/budget"
	"kermo.dev/apiserver/internal/request"
)

const maxPatchOperations = 10000

// The library takes this limit only as a global. Without it a few copy operations could fill all memory.
var _ = func() struct{} {
	jsonpatch.AccumulatedCopySizeLimit = MaxBodyBytes
	return struct{}{}
}()

// patcher returns live with a patch applied, and the unknown and repeated fields that it met.
type patcher func(live Object) (Object, []error, error)

func (x *exchange) patch() error {
	f, patchType := x.endpoint.form, types.PatchType(x.contentType())
	accepted := []string{string(types.JSONPatchType), string(types.MergePatchType), string(types.ApplyYAMLPatchType)}
	if x.kind.form.protobuf { // a custom resource has no merge keys
		accepted = append(accepted, string(types.StrategicMergePatchType))
	}
	if !slices.Contains(accepted, string(patchType)) {
		return unsupportedMedia(string(patchType), accepted...)
	}
	w := x.newWrite(x.info.Query["dryRun"])
	options := metav1.PatchOptions{DryRun: x.info.Query["dryRun"], FieldManager: w.manager, FieldValidation: w.fieldValidation}
	if x.info.Query.Has("force") {
		options.Force = new(x.info.Flag("force"))
	}
	if err := invalidOptions("PatchOptions", metavalidation.ValidatePatchOptions(&options, patchType)); err != nil {
		return err
	}
	body, err := x.readBody()
	if err != nil {
		return err
	}
	var repeated []error
	// JSON is YAML too, but has a much faster parser.
	if patchType == types.ApplyYAMLPatchType && (!bytes.HasPrefix(body, []byte("{")) || !json.Valid(body)) {
		if body, repeated, err = x.yamlToJSON(body); err != nil {
			return err
		}
	}
	cost := f.model().JSON(body)
	if err := x.afford(cost); err != nil {
		return err
	}

	var e edit
	var apply patcher
	switch patchType {
	case types.JSONPatchType:
		apply = func(live Object) (Object, []error, error) { return x.jsonPatch(live, body, cost) }
	case types.MergePatchType:
		apply = func(live Object) (Object, []error, error) { return mergePatch(f, live, body, mergeJSON) }
	case types.StrategicMergePatchType:
		apply = func(live Object) (Object, []error, error) { return mergePatch(f, live, body, strategicMerge(f)) }
	default:
		apply = func(live Object) (Object, []error, error) { return x.serverSideApply(live, body, w.manager) }
		if x.info.Subresource == "" {
			e.create = x.mayCreate
		}
	}
	e.apply = func(live Object) (Object, error) {
		obj, strict, err := apply(live)
		if err != nil {
			return nil, err
		}
		if err := x.accept(obj, slices.Concat(repeated, strict)); err != nil {
			if runtime.IsStrictDecodingError(err) && patchType == types.ApplyYAMLPatchType {
				return nil, apierrors.NewBadRequest(err.Error())
			}
			return nil, badResult(err)
		}
		if patchType == types.ApplyYAMLPatchType {
			return obj, nil
		}
		return w.track(live, obj, x.fieldManager()), nil
	}
	return x.sendResult(w.update(e))
}

func badPatch(err error) error {
	return apierrors.NewBadRequest("cannot read the patch: " + err.Error())
}

// badResult says that a patch gives something that is not an object of the kind.
func badResult(err error) error {
	return invalid(schema.GroupKind{}, "", field.ErrorList{field.Invalid(field.NewPath("patch"), field.OmitValueType{}, err.Error())})
}

func inapplicable(err error) error {
	return request.Error(http.StatusUnprocessableEntity, metav1.StatusReasonInvalid, "the patch does not apply: %v", err)
}

// jsonPatch takes the cost of decoding the body, to which applying it adds.
func (x *exchange) jsonPatch(live Object, body []byte, cost int64) (Object, []error, error) {
	f := x.endpoint.form
	operations, err := jsonpatch.DecodePatch(body)
	if err != nil {
		return nil, nil, badPatch(err)
	}
	if len(operations) > maxPatchOperations {
		return nil, nil, apierrors.NewRequestEntityTooLargeError(fmt.Sprintf("the patch has %d operations, and the limit is %d", len(operations), maxPatchOperations))
	}
	message, err := f.marshal(live)
	if err != nil {
		return nil, nil, err
	}
	document, err := f.appendJSON(nil, message, false)
	if err != nil {
		return nil, nil, err
	}
	segments, copied := reach(operations, len(body)+len(document))
	if err := x.afford(cost + budget.JSONPatch(body, document, segments, copied)); err != nil {
		return nil, nil, err
	}
	patched, err := operations.Apply(document)
	if err != nil {
		return nil, nil, inapplicable(err)
	}
	if copied > 0 {
		if err := x.afford(f.model().JSON(patched) - f.model().JSON(document)); err != nil {
			return nil, nil, err
		}
	}
	obj, strict, err := f.fromJSON(patched)
	if err != nil {
		return nil, nil, badResult(err)
	}
	return obj, strict, nil
}

// reach returns the segments of a patch's longest path, and the most bytes that its copies can add to size.
func reach(operations jsonpatch.Patch, size int) (segments, copied int) {
	for _, operation := range operations {
		path, _ := operation.Path() // applying it reports a fault in either
		segments = max(segments, strings.Count(path, "/"))
		if kind := operation.Kind(); kind == "copy" || kind == "move" {
			from, _ := operation.From()
			if segments = max(segments, strings.Count(from, "/")); kind == "copy" {
				copied = min(2*copied+size, MaxBodyBytes)
			}
		}
	}
	return segments, copied
}

// merger merges a patch into a JSON object. It may change both.
type merger func(original, patch map[string]any) (map[string]any, error)

func mergePatch(f *form, live Object, body []byte, merge merger) (Object, []error, error) {
	var patch map[string]any
	repeated, err := kjson.UnmarshalStrict(body, &patch)
	if err != nil {
		return nil, nil, badPatch(err)
	}
	if !f.protobuf {
		merged, err := merge(live.DeepCopyObject().(*unstructured.Unstructured).Object, patch)
		return &unstructured.Unstructured{Object: merged}, repeated, err
	}

	// Only the fields that the patch names make the costly trip through generic JSON.
	touched := touchedFields(f.goType, patch)
	sparse := f.new()
	touched.copy(sparse, live)
	original, err := runtime.DefaultUnstructuredConverter.ToUnstructured(sparse)
	if err != nil {
		return nil, nil, err
	}
	merged, err := merge(original, patch)
	if err != nil {
		return nil, nil, err
	}
	document, err := json.Marshal(merged)
	if err != nil {
		return nil, nil, err
	}
	sparse, unknown, err := f.fromJSON(document)
	if err != nil {
		return nil, nil, badResult(err)
	}
	newer := dropNewer(sparse)
	obj := live.DeepCopyObject().(Object)
	touched.copy(obj, sparse)
	return obj, slices.Concat(repeated, unknown, newer), nil
}

// mergeJSON is RFC 7386.
func mergeJSON(original, patch map[string]any) (map[string]any, error) {
	if original == nil {
		original = map[string]any{}
	}
	for key, value := range patch {
		switch value := value.(type) {
		case nil:
			delete(original, key)
		case map[string]any:
			existing, _ := original[key].(map[string]any)
			original[key], _ = mergeJSON(existing, value)
		default:
			original[key] = value
		}
	}
	return original, nil
}

func strategicMerge(f *form) merger {
	return func(original, patch map[string]any) (merged map[string]any, err error) {
		defer func() { // the library asserts the types of merge keys and directives
			if cause := recover(); cause != nil {
				err = badPatch(fmt.Errorf("it is malformed: %v", cause))
			}
		}()
		merged, err = strategicpatch.StrategicMergeMapPatch(original, patch, f.new())
		switch {
		case err == nil:
			return merged, nil
		case errors.Is(err, mergepatch.ErrNoListOfLists), errors.Is(err, mergepatch.ErrPatchContentNotMatchRetainKeys):
			return nil, inapplicable(err)
		}
		return nil, badPatch(err)
	}
}

func (x *exchange) serverSideApply(live Object, body []byte, manager string) (Object, []error, error) {
	patch := new(unstructured.Unstructured)
	repeated, err := kjson.UnmarshalStrict(body, &patch.Object)
	if err != nil {
		return nil, nil, badPatch(err)
	}
	applied, err := x.endpoint.tracker().Apply(live, patch, manager, x.info.Flag("force"))
	if err != nil {
		return nil, nil, err
	}
	return applied.(Object), repeated, nil
}
