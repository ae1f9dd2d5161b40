// Package custom serves the kinds that CustomResourceDefinitions define, as
// ordinary rest.Kinds, and keeps the status of the definitions.
//
// A kind is added inside the feed of the definitions' cache. So once that cache
// has caught up with etcd, a kind that is not in the registry does not exist.
package custom

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"
	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	crdv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/apiserver/internal/extensions/callout"
	"kermo.dev/apiserver/internal/rest"
)

// Definitions follows the CustomResourceDefinitions.
type Definitions struct {
	registry *rest.Registry
	dialer   *callout.Dialer
	client   rest.Client[*crd]
	log      *zap.Logger
	onChange func()
	builtin  []*rest.Kind

	namesChanged, deletionsChanged chan struct{}

	mu     sync.Mutex
	byName map[string]definition
}

// definition is what stays in memory of one.
type definition struct {
	outline *crd     // without its versions, and so without its schemas
	serving *serving // nil until its names are accepted
}

// serving is the resources that one generation of a definition added.
type serving struct {
	resources   []schema.GroupVersionResource // the first holds the objects
	terminating atomic.Bool
}

// Follow serves the definitions' kinds from now on, and calls onChange, which
// must not block, when that changes the registry. All built-in kinds must have been added.
func Follow(dialer *callout.Dialer, onChange func(), log *zap.Logger) *Definitions {
	ds := &Definitions{
		registry: dialer.Registry, dialer: dialer, client: rest.ClientFor[crd](dialer.Registry), log: log, onChange: onChange,
		builtin: dialer.Registry.Kinds(), byName: map[string]definition{},
		namesChanged: make(chan struct{}, 1), deletionsChanged: make(chan struct{}, 1),
	}
	ds.client.Observe(ds.observe)
	return ds
}

// Loaded waits until the kinds of some state of the definitions are served.
func (ds *Definitions) Loaded(ctx context.Context) error { return ds.client.Loaded(ctx) }

// CatchUp waits until every kind that was established before the call is served.
func (ds *Definitions) CatchUp(ctx context.Context) error { return ds.client.CatchUp(ctx) }

func (ds *Definitions) observe(_, name string, d *crd) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	before, after := ds.byName[name], definition{}
	if d == nil {
		delete(ds.byName, name)
	} else {
		after = definition{outline: outlineOf(d), serving: ds.serve(d, before)}
		ds.byName[name] = after
	}
	if after.serving != before.serving {
		if before.serving != nil {
			ds.registry.Remove(slices.DeleteFunc(slices.Clone(before.serving.resources), func(r schema.GroupVersionResource) bool {
				return after.serving != nil && slices.Contains(after.serving.resources, r)
			})...)
		}
		ds.onChange()
	}
	signal(ds.namesChanged)
	signal(ds.deletionsChanged)
}

// serve adds the kinds of a definition, unless those from before still fit.
func (ds *Definitions) serve(d *crd, before definition) *serving {
	if ds.overlapsBuiltin(d) {
		return nil
	}
	if !apihelpers.IsCRDConditionTrue(d, crdv1.Established) && !apihelpers.IsCRDConditionTrue(d, crdv1.NamesAccepted) {
		return nil
	}
	s, old := before.serving, before.outline
	if s != nil && old.UID == d.UID && old.Generation == d.Generation && equality.Semantic.DeepEqual(old.Status.AcceptedNames, d.Status.AcceptedNames) {
		s.terminating.Store(d.DeletionTimestamp != nil)
		return s
	}
	s = &serving{}
	s.terminating.Store(d.DeletionTimestamp != nil)
	var declared []rest.Declared
	for _, resource := range declare(d, newConverter(ds.dialer, d), s) {
		declared = append(declared, resource)
		s.resources = append(s.resources, resource.GroupVersion.WithResource(resource.Plural))
	}
	ds.registry.Add(declared...)
	return s
}

// overlapsBuiltin reports whether serving a definition would replace a built-in
// resource, even one that is switched off, or share its keys in etcd.
func (ds *Definitions) overlapsBuiltin(d *crd) bool {
	builtin := ds.registry.Find(schema.GroupVersionResource{Group: d.Spec.Group, Version: "v1", Resource: d.Spec.Names.Plural})
	return builtin != nil && builtin.Schema == nil
}

func outlineOf(d *crd) *crd {
	outline := &crd{
		ObjectMeta: metav1.ObjectMeta{
			Name: d.Name, UID: d.UID, Generation: d.Generation, Finalizers: d.Finalizers,
			CreationTimestamp: d.CreationTimestamp, DeletionTimestamp: d.DeletionTimestamp,
		},
		Spec:   crdv1.CustomResourceDefinitionSpec{Group: d.Spec.Group, Names: d.Spec.Names},
		Status: d.Status,
	}
	if approval, ok := d.Annotations[crdv1.KubeAPIApprovedAnnotation]; ok {
		outline.Annotations = map[string]string{crdv1.KubeAPIApprovedAnnotation: approval}
	}
	return outline
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
