package rest

import (
	"errors"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/watchcache"
)

// write is one create, update or delete, from a client or from the server itself.
type write struct {
	Call
	kind      *Kind
	endpoint  *Endpoint
	admission admission.Chain
	// manager and fieldValidation are the request's options, for admission.
	manager, fieldValidation string
	unchecked                bool
	etcdFailed               bool
}

// edit is the change that a PUT or PATCH asks for.
type edit struct {
	// apply returns a new object of the endpoint's kind, with its managed fields, given the live one,
	// which it must not change. It is called for each attempt.
	apply func(live Object) (Object, error)
	// create is nil unless a missing object may be made. It reports whether the caller may do so.
	create func() error
	// replaces marks a PUT, in which the UID is a precondition and no resourceVersion may be an error.
	replaces bool
}

const (
	nameSuffixLength = 5
	maxNamePrefix    = 63 - nameSuffixLength
	maxNameAttempts  = 8
)

var metadataPath = field.NewPath("metadata")

// create stores a new object. It calls build again if it needs another generated name.
func (w *write) create(build func() (Object, error)) (result, error) {
	objects := w.kind.collection
	if err := objects.Tried(w.Context); err != nil {
		return result{}, err
	}
	for attempt := 1; ; attempt++ {
		obj, err := build()
		if err != nil {
			return result{}, err
		}
		generated := obj.GetName() == ""
		if obj, err = w.admitNew(obj); err == nil {
			if revision, _ := parseRevision(obj.GetResourceVersion()); revision != 0 {
				err = errors.New("resourceVersion should not be set on objects to be created") // a 500, as upstream
			}
		}
		if err != nil {
			w.finish(Aborted)
			return result{}, err
		}
		key := watchcache.Key(w.Namespace, w.Name)
		done, err := w.commit(key, nil, step{obj: obj})

		var existing *watchcache.Entry
		if race, lost := errors.AsType[*lostRace](err); lost {
			existing, err = objects.EntryOf(w.Context, race.current)
		} else if w.DryRun && err == nil {
			existing, _, err = objects.Get(w.Context, key)
		}
		switch {
		case existing == nil:
			return done, err
		case !generated:
			return result{}, w.alreadyExists(existing)
		case attempt == maxNameAttempts:
			return result{}, apierrors.NewGenerateNameConflict(w.kind.resource(), w.Name, 1)
		}
	}
}

func (w *write) alreadyExists(existing *watchcache.Entry) error {
	exists := apierrors.NewAlreadyExists(w.kind.resource(), w.Name)
	if obj, err := w.kind.collection.Decode(existing); err == nil && obj.GetDeletionTimestamp() != nil {
		exists.ErrStatus.Message = "object is being deleted: " + exists.ErrStatus.Message
	}
	return exists
}

// admitNew takes a new object from the client's form to the one to store.
func (w *write) admitNew(obj Object) (Object, error) {
	k := w.kind
	if err := w.placeInNamespace(obj); err != nil {
		return nil, err
	}
	w.Name = obj.GetName()
	clearSystemMetadata(obj)
	obj, err := w.mutate(obj, nil)
	if err != nil {
		return nil, err
	}
	clearSystemMetadata(obj)
	obj.SetUID(uuid.NewUUID())
	obj.SetCreationTimestamp(metav1.Now().Rfc3339Copy())
	if prefix := obj.GetGenerateName(); obj.GetName() == "" && prefix != "" {
		obj.SetName(prefix[:min(len(prefix), maxNamePrefix)] + rand.String(nameSuffixLength))
	}
	w.Name = obj.GetName()

	if !w.unchecked {
		if k.Status != nil && !k.KeepStatusOnCreate {
			copyStatus(obj, k.New())
		}
		if k.SpecChanged != nil {
			obj.SetGeneration(1)
		}
		if err := w.prepare(obj, nil); err != nil {
			return nil, err
		}
	}
	faults := apivalidation.ValidateObjectMetaAccessor(obj, k.Namespaced, keySafe(k.ValidateName), metadataPath)
	if err := w.validate(obj, nil, faults); err != nil {
		return nil, err
	}
	return obj, w.admit(obj, nil)
}

// update changes an object, or creates it if the edit may.
func (w *write) update(e edit) (result, error) {
	return w.transact(func(current *watchcache.Entry) (step, error) {
		if current == nil {
			return w.createMissing(e)
		}
		old, err := w.kind.object(w.Context, current)
		if err != nil {
			return step{}, err
		}
		if w.Subresource == "scale" {
			return w.rescale(old, e)
		}
		obj, err := w.propose(old, e)
		if err != nil {
			return step{}, err
		}
		if err := w.settle(obj, old); err != nil {
			return step{}, err
		}
		released := w.kind.released(obj, old)
		return step{obj: obj, old: old, remove: released, keepRevision: released}, w.admit(obj, old)
	})
}

func (w *write) createMissing(e edit) (step, error) {
	if e.create == nil {
		return step{}, apierrors.NewNotFound(w.kind.resource(), w.Name)
	}
	obj, err := e.apply(nil)
	if err != nil {
		return step{}, err
	}
	if obj.GetUID() != "" {
		return step{}, w.conflict("the object with UID %s is gone", obj.GetUID())
	}
	if err := w.checkName(obj); err != nil {
		return step{}, err
	}
	if err := e.create(); err != nil {
		return step{}, err
	}
	name := w.Name
	if obj, err = w.admitNew(obj); err != nil {
		return step{}, err
	}
	w.Name = name
	return step{obj: obj}, w.checkName(obj)
}

// propose returns what the client and the mutators want in place of live.
func (w *write) propose(live Object, e edit) (Object, error) {
	obj, err := e.apply(live)
	if err != nil {
		return nil, err
	}
	if err := w.placeInNamespace(obj); err != nil {
		return nil, err
	}
	if err := w.checkName(obj); err != nil {
		return nil, err
	}
	switch version := obj.GetResourceVersion(); {
	case e.replaces && obj.GetUID() != "" && obj.GetUID() != live.GetUID():
		return nil, w.conflict("Precondition failed: UID in precondition: %s, UID in object meta: %s", obj.GetUID(), live.GetUID())
	case version == "" || version == "0":
		if w.kind.RequireResourceVersion && w.Subresource != "scale" {
			return nil, apierrors.NewInvalid(w.kind.GroupVersion.WithKind(w.kind.Plural).GroupKind(), w.Name,
				field.ErrorList{field.Invalid(metadataPath.Child("resourceVersion"), 0, "must be specified for an update")})
		}
		obj.SetResourceVersion(live.GetResourceVersion())
	case version != live.GetResourceVersion():
		if _, err := parseRevision(version); err != nil {
			return nil, err
		}
		// Clients look for these very words.
		return nil, w.conflict("the object has been modified; please apply your changes to the latest version and try again")
	}
	return w.mutate(obj, live)
}

// settle gives obj what the server owns, and validates it as the successor of old.
func (w *write) settle(obj, old Object) error {
	k, part := w.kind, w.endpoint.part
	keepSystemMetadata(obj, old)
	if !w.unchecked {
		specChanged := k.SpecChanged
		switch {
		case part == nil && k.Status != nil:
			copyStatus(obj, old.DeepCopyObject().(Object))
		case w.Subresource == "status":
			copyAllButStatus(obj, old)
			fallthrough
		case part != nil:
			specChanged = part.SpecChanged
		}
		if err := w.prepare(obj, old); err != nil {
			return err
		}
		if specChanged != nil && specChanged(obj, old) {
			obj.SetGeneration(old.GetGeneration() + 1)
		}
	}
	faults := apivalidation.ValidateObjectMetaAccessor(obj, k.Namespaced, keySafe(nil), metadataPath)
	return w.validate(obj, old, append(faults, apivalidation.ValidateObjectMetaAccessorUpdate(obj, old, metadataPath)...))
}

func (w *write) prepare(obj, old Object) error {
	prepare := w.kind.Prepare
	if part := w.endpoint.part; part != nil {
		prepare = part.Prepare
	} else if w.kind.Reserve != nil && w.Subresource == "" {
		if err := w.kind.Reserve(&w.Call, obj, old); err != nil {
			return err
		}
	}
	if prepare != nil {
		prepare(&w.Call, obj, old)
	}
	return nil
}

// validate adds the resource's own faults to those of the metadata.
func (w *write) validate(obj, old Object, faults field.ErrorList) error {
	validate := w.kind.Validate
	if part := w.endpoint.part; part != nil {
		validate = part.Validate
	}
	if validate != nil && !w.unchecked {
		faults = append(faults, validate(&w.Call, obj, old)...)
	}
	if faults = append(faults, checkFieldSets(obj, old)...); len(faults) > 0 {
		return invalid(w.kind.GVK().GroupKind(), obj.GetName(), faults)
	}
	return nil
}

func (w *write) conflict(format string, args ...any) error {
	return apierrors.NewConflict(w.kind.resource(), w.Name, fmt.Errorf(format, args...))
}

// admissionRequest describes a create, or an update if there is an old object.
func (w *write) admissionRequest(obj, old runtime.Object) *admission.Request {
	r := &admission.Request{
		Kind: w.endpoint.Kind, Resource: w.kind.GVR(), Subresource: w.Subresource, Namespace: w.Namespace, Name: w.Name,
		User: w.User, DryRun: w.DryRun, Object: obj, Old: old, Attempt: &w.Call,
	}
	if w.endpoint.form != nil {
		r.Default = w.endpoint.form.setDefaults
	}
	if r.Resource.Group == "" && r.Resource.Resource == "namespaces" {
		r.Namespace = w.Name
	}
	var dryRun []string
	if w.DryRun {
		dryRun = []string{metav1.DryRunAll}
	}
	if old == nil {
		r.Operation, r.Options = admission.Create, &metav1.CreateOptions{DryRun: dryRun, FieldManager: w.manager, FieldValidation: w.fieldValidation}
	} else {
		r.Operation, r.Options = admission.Update, &metav1.UpdateOptions{DryRun: dryRun, FieldManager: w.manager, FieldValidation: w.fieldValidation}
	}
	return r
}

// mutate runs the mutating half of admission.
func (w *write) mutate(obj, old Object) (Object, error) {
	w.dropRepeatedOwners(obj)
	if len(w.admission) == 0 {
		return obj, nil
	}
	r := w.admissionRequest(obj, old)
	if err := w.admission.Mutate(w.Context, r); err != nil {
		return nil, err
	}
	obj = r.Object.(Object)
	w.dropRepeatedOwners(obj)
	return obj, w.placeInNamespace(obj)
}

// admit runs the validating half.
func (w *write) admit(obj, old Object) error {
	if len(w.admission) == 0 {
		return nil
	}
	return w.admission.Validate(w.Context, w.admissionRequest(obj, old))
}
