package rest

import (
	"net/http"
	"reflect"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/selection"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/watchcache"
)

// This file serves what is not an object in etcd: Actions, Streams and Virtuals.

func (a Action[T]) endpoint(*Kind) *Endpoint {
	f := newForm(a.Kind, reflect.TypeFor[T]())
	f.defaults = eraseVisit(a.Default)
	return f.endpoint(a.Name, []string{"create"}, func(x *exchange) error { return act(x, a.Do) })
}

// act admits the body of a POST, and answers with what do makes of it.
func act[T any](x *exchange, do func(*Call, *T) (runtime.Object, error)) error {
	if err := x.negotiate(); err != nil {
		return err
	}
	w, decode, err := x.beginWrite("CreateOptions")
	if err != nil {
		return err
	}
	body, err := decode()
	if err != nil {
		return err
	}
	if err := w.placeInNamespace(body); err != nil {
		return err
	}
	if w.Name == "" {
		w.Name = body.GetName()
	}
	body.SetManagedFields(nil)
	if body, err = w.mutate(body, nil); err != nil {
		return err
	}
	if err := w.admit(body, nil); err != nil {
		return err
	}
	reply, err := do(&w.Call, typed[*T](body))
	if err != nil {
		return err
	}
	return x.sendObject(http.StatusCreated, reply)
}

func (s Stream) endpoint(parent *Kind) *Endpoint {
	return &Endpoint{
		Subresource: s.Name, Kind: parent.GroupVersion.WithKind(s.Kind), Verbs: s.Verbs, anyPath: s.Name == "proxy",
		serve: s.serve,
	}
}

func (s Stream) serve(x *exchange) error {
	w := x.newWrite(nil)
	var options runtime.Object
	if s.Options != nil {
		var err error
		if options, err = s.Options(x.info.Query, x.info.Tail); err != nil {
			return err
		}
		r := w.admissionRequest(options, nil)
		r.Operation, r.Options = admission.Connect, nil
		if err := x.Admission.Mutate(x.ctx, r); err != nil {
			return err
		}
		if err := x.Admission.Validate(x.ctx, r); err != nil {
			return err
		}
		options = r.Object
	}
	x.info.SendWarnings(x.w.Header())
	return s.Serve(&w.Call, options, x.w, x.r)
}

func (v Virtual[T]) kind() *Kind {
	k := newKind(Declaration[Object]{
		Names: v.Names, Policy: Policy{Deprecation: v.Deprecation}, Default: eraseVisit(v.Default), Columns: eraseColumns(v.Columns),
	}, reflect.TypeFor[T]())
	var verbs []string
	if v.Create != nil {
		verbs = append(verbs, "create")
	}
	if v.List != nil {
		verbs = append(verbs, "get", "list")
	}
	k.add(k.form.endpoint("", verbs, func(x *exchange) error {
		if x.info.Verb == "create" {
			return act(x, v.Create)
		}
		return v.read(x)
	}))
	return k
}

func (v Virtual[T]) read(x *exchange) error {
	if err := x.negotiate(); err != nil {
		return err
	}
	filter, err := x.filter()
	if err != nil {
		return err
	}
	all, err := v.List(&x.newWrite(nil).Call)
	if err != nil {
		return err
	}
	var messages [][]byte
	for _, each := range all {
		if obj := untyped(each); selects(filter, obj) {
			message, err := x.kind.form.marshal(obj)
			if err != nil {
				return err
			}
			messages = append(messages, message)
		}
	}
	switch {
	case x.info.Verb == "list":
		return x.sendList(messages, metav1.ListMeta{})
	case len(messages) == 0:
		return apierrors.NewNotFound(x.kind.resource(), x.info.Name)
	}
	return x.send(http.StatusOK, x.kind.form, messages[0])
}

// selects applies a filter to an object that has only the fields that all have.
func selects(filter watchcache.Filter, obj Object) bool {
	fields := map[string]string{watchcache.NameField: obj.GetName(), watchcache.NamespaceField: obj.GetNamespace()}
	for _, want := range filter.Fields {
		if (fields[want.Field] == want.Value) == (want.Operator == selection.NotEquals) {
			return false
		}
	}
	return labels.NewSelector().Add(filter.Labels...).Matches(labels.Set(obj.GetLabels()))
}
