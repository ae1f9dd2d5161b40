package rest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/validate/content"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// maxFaults bounds a Status: joining the messages takes time quadratic in their number.
const maxFaults = 200

func invalid(kind schema.GroupKind, name string, faults field.ErrorList) error {
	for _, fault := range faults {
		// 1.34 reports an incomplete owner as invalid and without its index; apimachinery has moved on.
		if rest, ok := strings.CutPrefix(fault.Field, "metadata.ownerReferences["); ok {
			_, member, _ := strings.Cut(rest, "]")
			fault.Type, fault.Field = field.ErrorTypeInvalid, "metadata.ownerReferences"+member
		}
	}
	return apierrors.NewInvalid(kind, name, faults[:min(len(faults), maxFaults)])
}

func clearSystemMetadata(obj Object) {
	obj.SetUID("")
	obj.SetCreationTimestamp(metav1.Time{})
	obj.SetDeletionTimestamp(nil)
	obj.SetDeletionGracePeriodSeconds(nil)
	obj.SetSelfLink("")
}

func keepSystemMetadata(obj, old Object) {
	obj.SetGeneration(old.GetGeneration())
	obj.SetCreationTimestamp(old.GetCreationTimestamp())
	obj.SetSelfLink("")
	if obj.GetUID() == "" {
		obj.SetUID(old.GetUID())
	}
	if old.GetDeletionTimestamp() != nil {
		obj.SetDeletionTimestamp(old.GetDeletionTimestamp())
	}
	if obj.GetDeletionGracePeriodSeconds() == nil {
		obj.SetDeletionGracePeriodSeconds(old.GetDeletionGracePeriodSeconds())
	}
}

// placeInNamespace gives obj the namespace of the URL, which is the one that was authorized.
func (w *write) placeInNamespace(obj Object) error {
	if own := obj.GetNamespace(); own != "" && w.Namespace != "" && own != w.Namespace {
		return apierrors.NewBadRequest(fmt.Sprintf("the object's namespace %q does not match the namespace %q of the request", own, w.Namespace))
	}
	obj.SetNamespace(w.Namespace)
	return nil
}

func (w *write) checkName(obj Object) error {
	if obj.GetName() != w.Name {
		return apierrors.NewBadRequest(fmt.Sprintf("the object's name %q does not match the name %q in the URL", obj.GetName(), w.Name))
	}
	return nil
}

// keySafe adds to a rule for names, which may be nil, that a name must be one segment of a path or key.
func keySafe(rule apivalidation.ValidateNameFunc) apivalidation.ValidateNameFunc {
	return func(name string, prefix bool) []string {
		if rule != nil {
			if faults := rule(name, prefix); len(faults) > 0 {
				return faults
			}
		}
		if prefix {
			return content.IsPathSegmentPrefix(name)
		}
		return content.IsPathSegmentName(name)
	}
}

func (w *write) dropRepeatedOwners(obj Object) {
	owners := obj.GetOwnerReferences()
	if len(owners) < 2 {
		return
	}
	first := make(map[types.UID]metav1.OwnerReference, len(owners))
	kept := make([]metav1.OwnerReference, 0, len(owners))
	for _, owner := range owners {
		if earlier, seen := first[owner.UID]; seen && reflect.DeepEqual(earlier, owner) {
			w.Warn(fmt.Sprintf(".metadata.ownerReferences names the owner %s more than once; it is kept once", owner.UID))
			continue
		}
		first[owner.UID] = owner
		kept = append(kept, owner)
	}
	if len(kept) < len(owners) {
		obj.SetOwnerReferences(kept)
	}
}

// checkFieldSets guards the transcoder, which copies each field set into JSON answers unread.
// Protobuf can carry any bytes there.
func checkFieldSets(obj, old Object) (faults field.ErrorList) {
	if _, isJSON := obj.(*unstructured.Unstructured); isJSON {
		return nil
	}
	var known []metav1.ManagedFieldsEntry
	if old != nil {
		known = old.GetManagedFields()
	}
	for i, entry := range obj.GetManagedFields() {
		set := entry.FieldsV1
		if set == nil || i < len(known) && known[i].FieldsV1 != nil && known[i].FieldsV1.Equal(*set) {
			continue
		}
		if raw := set.GetRawBytes(); len(raw) > 0 && (!json.Valid(raw) || bytes.ContainsAny(raw, "\r\n")) {
			faults = append(faults, field.Invalid(metadataPath.Child("managedFields").Index(i).Child("fieldsV1"), field.OmitValueType{}, "must be JSON on one line"))
		}
	}
	return faults
}

// copyStatus makes from's status that of obj. The two then share memory.
func copyStatus(obj, from Object) {
	if loose, ok := obj.(*unstructured.Unstructured); ok {
		delete(loose.Object, "status")
		if status, found := from.(*unstructured.Unstructured).Object["status"]; found {
			loose.Object["status"] = status
		}
		return
	}
	reflect.ValueOf(obj).Elem().FieldByName("Status").Set(reflect.ValueOf(from).Elem().FieldByName("Status"))
}

// copyAllButStatus leaves obj only its own metadata and status. The two then share memory.
func copyAllButStatus(obj, from Object) {
	if loose, ok := obj.(*unstructured.Unstructured); ok {
		own := []string{"metadata", "status"}
		for key := range loose.Object {
			if !slices.Contains(own, key) {
				delete(loose.Object, key)
			}
		}
		for key, value := range from.(*unstructured.Unstructured).Object {
			if !slices.Contains(own, key) {
				loose.Object[key] = value
			}
		}
		return
	}
	to, source := reflect.ValueOf(obj).Elem(), reflect.ValueOf(from).Elem()
	for i := range to.NumField() {
		if name := to.Type().Field(i).Name; name != "ObjectMeta" && name != "Status" {
			to.Field(i).Set(source.Field(i))
		}
	}
}
