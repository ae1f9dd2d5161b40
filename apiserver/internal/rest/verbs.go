package rest

import (
	"net/http"
	"strings"
	"unicode"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/watchcache"
)

func invalidOptions(kind string, faults field.ErrorList) error {
	if len(faults) == 0 {
		return nil
	}
	return invalid(schema.GroupKind{Group: metav1.GroupName, Kind: kind}, "", faults)
}

// beginWrite checks the options of a POST or PUT, and reads its body.
func (x *exchange) beginWrite(optionsKind string) (*write, func() (Object, error), error) {
	dryRun := x.info.Query["dryRun"]
	w := x.newWrite(dryRun)
	options := metav1.CreateOptions{DryRun: dryRun, FieldManager: w.manager, FieldValidation: w.fieldValidation}
	if err := invalidOptions(optionsKind, metavalidation.ValidateCreateOptions(&options)); err != nil {
		return nil, nil, err
	}
	decode, err := x.readObject()
	return w, decode, err
}

// fieldManager is the name that the request gives, or else the program in its User-Agent.
func (x *exchange) fieldManager() string {
	if given := x.info.Query.Get("fieldManager"); given != "" {
		return given
	}
	program, _, _ := strings.Cut(x.r.UserAgent(), "/")
	program = strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return -1
		}
		return r
	}, program)
	if program == "" {
		return "unknown"
	}
	return strings.ToValidUTF8(program[:min(len(program), metavalidation.FieldManagerMaxLength)], "")
}

func (x *exchange) post() error {
	w, decode, err := x.beginWrite("CreateOptions")
	if err != nil {
		return err
	}
	done, err := w.create(func() (Object, error) {
		obj, err := decode()
		if err != nil {
			return nil, err
		}
		return w.track(nil, obj, x.fieldManager()), nil
	})
	return x.sendResult(done, err)
}

func (x *exchange) put() error {
	w, decode, err := x.beginWrite("UpdateOptions")
	if err != nil {
		return err
	}
	// A bad body is reported even if there is no such object.
	unused, err := decode()
	if err != nil {
		return err
	}
	if err := w.placeInNamespace(unused); err != nil {
		return err
	}
	if err := w.checkName(unused); err != nil {
		return err
	}
	e := edit{replaces: true, apply: func(live Object) (obj Object, err error) {
		if obj, unused = unused, nil; obj == nil {
			if obj, err = decode(); err != nil {
				return nil, err
			}
		}
		if live != nil && obj.GetResourceVersion() != "" && obj.GetResourceVersion() != "0" && obj.GetResourceVersion() != live.GetResourceVersion() {
			return obj, nil // about to be refused
		}
		return w.track(live, obj, x.fieldManager()), nil
	}}
	if x.kind.CreateOnUpdate && x.info.Subresource == "" {
		e.create = x.mayCreate
	}
	return x.sendResult(w.update(e))
}

// mayCreate authorizes the create that an update has turned into.
func (x *exchange) mayCreate() error {
	i := x.info
	return x.Authorize(x.ctx, &request.Info{
		Path: i.Path, Verb: "create", IsResource: true, Group: i.Group, Version: i.Version, Resource: i.Resource,
		Namespace: i.Namespace, InNamespace: i.InNamespace, Name: i.Name, User: i.User,
	})
}

func (x *exchange) get() error {
	least, err := parseRevision(x.info.Query.Get("resourceVersion"))
	if err != nil {
		return err
	}
	objects, key := x.kind.collection, watchcache.Key(x.namespace, x.info.Name)
	if x.info.Query.Get("resourceVersion") == "0" {
		if entry, _ := objects.Peek(key); entry != nil {
			return x.sendEntry(http.StatusOK, entry)
		}
	}
	entry, present, err := objects.Get(x.ctx, key)
	switch {
	case err != nil:
		return err
	case present < least:
		return watchcache.TooNew(least)
	case entry == nil:
		return apierrors.NewNotFound(x.kind.resource(), x.info.Name)
	}
	return x.sendEntry(http.StatusOK, entry)
}

func (x *exchange) sendResult(done result, err error) error {
	switch {
	case err != nil:
		return err
	case done.created:
		return x.sendEntry(http.StatusCreated, done.entry)
	}
	return x.sendEntry(http.StatusOK, done.entry)
}

// sendEntry answers with an entry as the endpoint shows it.
func (x *exchange) sendEntry(code int, entry *watchcache.Entry) error {
	if x.info.Subresource != "scale" {
		message, err := x.kind.message(x.ctx, entry)
		if err != nil {
			return err
		}
		return x.send(code, x.kind.form, message)
	}
	parent, err := x.kind.object(x.ctx, entry)
	if err != nil {
		return err
	}
	scale, err := x.kind.scaleOf(parent)
	if err != nil {
		return err
	}
	return x.sendObject(code, scale)
}
