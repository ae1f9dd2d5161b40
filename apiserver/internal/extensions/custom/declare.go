package custom

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/json"
	kubeversion "k8s.io/apimachinery/pkg/version"

	"kermo.dev/apiserver/internal/rest"
)

type resource = rest.Declaration[object]

// asStored is the version of the hidden resource that holds the objects of a
// definition with a conversion webhook. No real version can have this name.
const asStored = "_stored"

// declare returns a resource for each version. The first one holds the objects.
//
// Without a webhook that is the storage version, into which older objects are
// turned as they are read. With one, it is a hidden resource that keeps each
// object in the version that etcd has. Loading the cache and deleting the
// definition then need no webhook, and neither does a read in that version.
func declare(d *crd, c *converter, s *serving) []resource {
	var all versions
	for _, v := range d.Spec.Versions {
		all = append(all, newVersion(d, v, d.Status.AcceptedNames.Kind))
	}
	storage := all[max(slices.IndexFunc(all, func(v *version) bool { return v.Storage }), 0)]
	holder := storage.declare(d, all, s)
	mixed := c.webhook != nil && len(all) > 1
	if mixed {
		holder = resource{Names: holder.Names, Policy: holder.Policy, Default: all.setDefaults}
		holder.GroupVersion.Version, holder.Hidden = asStored, true
	}
	holder.Format = &rest.Format[object]{
		Version: storage.Name,
		Encode:  func(obj object) ([]byte, error) { return json.Marshal(obj.Object) },
		Decode: func(data []byte) (object, error) {
			obj := &unstructured.Unstructured{}
			if err := json.Unmarshal(data, &obj.Object); err != nil {
				return nil, err
			}
			if v := all.of(obj); v != nil {
				v.normalize(obj)
			}
			obj.SetKind(storage.kind.Kind)
			if mixed || obj.GetAPIVersion() == storage.kind.GroupVersion().String() {
				return obj, nil
			}
			obj.SetGroupVersionKind(storage.kind)
			storage.normalize(obj)
			return obj, nil
		},
	}
	others := slices.DeleteFunc(slices.Clone(all), func(v *version) bool { return v == storage && !mixed })
	holder.ComputedFields = others.fields(c, s)
	resources := []resource{holder}
	for _, v := range others {
		r := v.declare(d, all, s)
		r.StoredAs = &rest.Conversion[object]{
			Resource: holder.GroupVersion.WithResource(holder.Plural), Fields: map[string]string{},
			To: func(ctx context.Context, obj object) (rest.Object, error) { return c.convert(ctx, obj, storage) },
			From: func(ctx context.Context, stored rest.Object) (object, error) {
				return c.convert(ctx, stored.(object), v)
			},
		}
		if mixed {
			r.StoredAs.FromAll = func(ctx context.Context, stored []rest.Object) ([]rest.Object, error) {
				return c.convertAll(ctx, stored, v)
			}
		}
		for name := range r.Fields {
			r.StoredAs.Fields[name] = v.Name + "/" + name
		}
		resources = append(resources, r)
	}
	return resources
}

func (all versions) of(obj object) *version { return all.find(obj.GroupVersionKind().Version) }

func (all versions) setDefaults(obj object) {
	if v := all.of(obj); v != nil {
		v.setDefaults(obj)
	}
}

// fields gives the cache the selectable fields of these versions, as VERSION/FIELD.
func (all versions) fields(c *converter, s *serving) func(object) (map[string]string, error) {
	selectable := map[*version]map[string]func(object) string{}
	for _, v := range all {
		if v.Served && len(v.SelectableFields) > 0 {
			selectable[v] = v.selectable()
		}
	}
	if len(selectable) == 0 {
		return nil
	}
	return func(obj object) (map[string]string, error) {
		values := map[string]string{}
		for v, fields := range selectable {
			converted, err := c.convert(context.Background(), obj, v)
			if err != nil && s.terminating.Load() {
				continue // the webhook often goes first, and must not hold up the deletion
			}
			if err != nil {
				return nil, err
			}
			for name, get := range fields {
				if value := get(converted); value != "" {
					values[v.Name+"/"+name] = value
				}
			}
		}
		return values, nil
	}
}

func (v *version) declare(d *crd, all versions, s *serving) resource {
	names := d.Status.AcceptedNames
	// Mutating admission may have added what the schema does not know.
	prepare := func(_ *rest.Call, obj, _ object) { v.normalize(obj) }
	r := resource{
		Names: rest.Names{
			GroupVersion: v.kind.GroupVersion(), Kind: names.Kind, ListKind: names.ListKind, Plural: d.Spec.Names.Plural,
			Singular: names.Singular, ShortNames: names.ShortNames, Categories: names.Categories, Namespaced: d.Spec.Scope == "Namespaced",
		},
		Policy: rest.Policy{
			StoragePrefix: d.Spec.Group + "/" + d.Spec.Names.Plural, RequireResourceVersion: true, Hidden: !v.Served,
			Deprecation: v.deprecation(all), Types: all,
			Schema: v.describe, SchemaRevision: fmt.Sprint(d.UID, "/", d.Generation),
		},
		Prune:    func(obj object) ([]string, error) { return v.coerce(obj, false) },
		Default:  v.setDefaults,
		Prepare:  prepare,
		Validate: v.validate,
		SpecChanged: func(obj, old object) bool {
			before := maps.Clone(old.Object)
			before["metadata"] = obj.Object["metadata"]
			return !equality.Semantic.DeepEqual(obj.Object, before)
		},
		Fields: v.selectable(), Columns: v.columns(), Scale: v.scale(),
	}
	groupResource := schema.GroupResource{Group: v.kind.Group, Resource: r.Plural}
	r.Reserve = func(c *rest.Call, obj, old object) error {
		if old == nil && s.terminating.Load() {
			return apierrors.NewForbidden(groupResource, c.Name, errors.New("its CustomResourceDefinition is being deleted"))
		}
		warnOfBareFinalizers(c, obj, old)
		return nil
	}
	if v.Subresources != nil && v.Subresources.Status != nil {
		r.Status = &rest.Part[object]{
			Ignored: [][]string{{"metadata"}, {"spec"}}, Validate: v.validate,
			Prepare: func(c *rest.Call, obj, old object) {
				keepMetadata(obj, old)
				prepare(c, obj, old)
			},
		}
	}
	return r
}

// keepMetadata takes back all of it but the managed fields.
func keepMetadata(obj, old object) {
	owners, _, _ := unstructured.NestedFieldNoCopy(obj.Object, "metadata", "managedFields")
	metadata, _, _ := unstructured.NestedMap(old.Object, "metadata")
	if metadata["managedFields"] = owners; owners == nil {
		delete(metadata, "managedFields")
	}
	obj.Object["metadata"] = metadata
}

func warnOfBareFinalizers(c *rest.Call, obj, old object) {
	known := []string{"orphan", "foregroundDeletion", "kubernetes"}
	if old != nil {
		known = append(known, old.GetFinalizers()...)
	}
	for _, name := range obj.GetFinalizers() {
		if !strings.Contains(name, "/") && !slices.Contains(known, name) {
			c.Warn(fmt.Sprintf("metadata.finalizers: %q: a name like example.com/cleanup cannot clash with another controller's", name))
		}
	}
}

func (v *version) deprecation(all versions) string {
	if !v.Deprecated {
		return ""
	}
	if v.DeprecationWarning != nil {
		return *v.DeprecationWarning
	}
	newest := v
	for _, other := range all {
		if other.Served && !other.Deprecated && kubeversion.CompareKubeAwareVersionStrings(other.Name, newest.Name) > 0 {
			newest = other
		}
	}
	warning := fmt.Sprintf("%s %s is deprecated", v.kind.GroupVersion(), v.kind.Kind)
	if newest != v {
		warning += fmt.Sprintf("; use %s %s", newest.kind.GroupVersion(), v.kind.Kind)
	}
	return warning
}
