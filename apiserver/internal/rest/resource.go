// Package rest turns declarations of resources into the API's verbs.
//
// A resource is one Resource value. Its routes, discovery entries, storage, cache and tables follow
// from it. Built-in and custom resources take the same path, as Kinds.
//
// A create or an update goes through these steps, and starts over if it loses a race:
//
//	decode or patch, Default, managed fields, mutating admission, system metadata, Reserve,
//	status kept, Prepare, SpecChanged, metadata validation, Validate, validating admission, commit
//
// In every hook old is nil on a create, and must not be changed.
package rest

import (
	"context"
	"time"

	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/managedfields"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/kube-openapi/pkg/validation/spec"

	"kermo.dev/apiserver/internal/apischema"

	"kermo.dev/apiserver/internal/watchcache"
)

// Object is an API object with metadata.
type Object = watchcache.Object

// Resource declares a stored resource whose objects have the Go type T.
// Only GroupVersion and Plural are required.
type Resource[T any] = Declaration[*T]

// Declaration is a Resource in terms of the pointer type P.
type Declaration[P any] struct {
	Names
	Policy

	// Prune removes what the schema does not know from a decoded object, and returns the paths
	// removed. By default those are the fields that are newer than the API level.
	Prune func(obj P) (unknown []string, err error)
	// Default fills in what the client left out. It also runs on what is read from etcd.
	Default func(obj P)
	// Reserve takes what the object needs from outside itself, such as a Service's address, and
	// learns through Call.OnDone whether to keep it. It does not run for subresources.
	Reserve func(c *Call, obj, old P) error
	// Prepare sets what the server owns, and drops what the client may not set.
	Prepare func(c *Call, obj, old P)
	// SpecChanged makes the resource count generations: 1 at first, and one more whenever it is true.
	SpecChanged func(obj, old P) bool
	// Validate checks all but the standard rules of metadata, and warns through Call.Warn.
	Validate func(c *Call, obj, old P) field.ErrorList

	// GracePeriod makes deletion graceful. It returns the seconds that obj gets, given the request's.
	GracePeriod func(obj P, requested *int64) int64
	// OnDelete changes an object that has just been marked as deleted; it may add a finalizer.
	OnDelete func(obj P)
	// Held keeps a deleted object, as a finalizer does.
	Held func(obj P) bool
	// AfterDelete runs once the object is gone from etcd, so never in a dry run.
	AfterDelete func(c *Call, obj P)

	// Fields are what field selectors can name besides metadata.name and metadata.namespace.
	Fields map[string]func(obj P) string
	// ComputedFields are cached beside Fields, for the selectors of other versions.
	ComputedFields func(obj P) (map[string]string, error)
	// Columns are those of `kubectl get`, the name among them. Without any, name and creation time.
	Columns []Column[P]
	// RowConditions marks the table row of a finished object.
	RowConditions func(obj P) []metav1.TableRowCondition

	// Status serves the status subresource. A write there keeps all but metadata and status as
	// stored; a write to the resource itself keeps the stored status, and a create clears it.
	Status *Part[P]
	// Parts are the other subresources that write a piece of the object itself, by name.
	Parts map[string]Part[P]
	// Scale serves the scale subresource.
	Scale *Scale[P]
	// Subresources are Actions and Streams.
	Subresources []Subresource

	// StoredAs makes this another version of a resource that was added before it.
	StoredAs *Conversion[P]
	// Format replaces the form in etcd: the protobuf envelope, or JSON for a type without protobuf.
	Format *Format[P]
}

// Names say where a resource is served.
type Names struct {
	GroupVersion schema.GroupVersion
	Kind         string // by default the Go type's name
	ListKind     string // by default Kind + "List"
	Plural       string
	Singular     string // by default Kind in lower case
	ShortNames   []string
	Categories   []string
	Namespaced   bool
}

// Policy holds the switches in which resources differ.
type Policy struct {
	// ValidateName checks metadata.name; by default it must be a DNS subdomain.
	ValidateName apivalidation.ValidateNameFunc
	// CreateOnUpdate lets a PUT create the object.
	CreateOnUpdate bool
	// RequireResourceVersion refuses a PUT that names no resourceVersion.
	RequireResourceVersion bool
	// KeepStatusOnCreate lets a create set the status, as a Node's does.
	KeepStatusOnCreate bool
	// ReturnDeleted answers a delete with the object instead of a Status.
	ReturnDeleted bool
	// OrphanByDefault leaves dependents alone when a delete names no propagation policy.
	OrphanByDefault bool
	// NoGarbageCollection ignores propagation policies, as for Events.
	NoGarbageCollection bool
	// NoDeleteCollection leaves that verb out.
	NoDeleteCollection bool
	// Hidden keeps the resource from clients, as for a storage version that is not served.
	Hidden bool
	// Deprecation is a warning for every request.
	Deprecation string

	// StoragePrefix is the part of the etcd key after /registry/; by default Plural.
	StoragePrefix string
	// Incompatible lists the apiVersions that etcd may still hold and whose protobuf differs from this one's.
	// Such an object is converted if its version is served, and is otherwise an error.
	Incompatible []string
	// Uncached reads and watches etcd directly.
	Uncached bool
	// TTL makes etcd drop an object that long after its last write.
	TTL time.Duration
	// IndexField is the one of Fields that many clients each watch one value of: spec.nodeName.
	IndexField string
	// FieldAliases maps further names in field selectors to those of Fields.
	FieldAliases map[string]string
	// Types is the schema for managed fields; nil for a built-in kind.
	Types managedfields.TypeConverter
	// Schema describes the kind for OpenAPI, and defines what it refers to; nil for a built-in kind.
	// SchemaRevision changes whenever its result does.
	Schema         func(*apischema.Definitions) (*spec.Schema, error)
	SchemaRevision string
}

// Column is one column of a table.
type Column[P any] struct {
	Name        string
	Type        string // by default "string"
	Format      string
	Description string
	Wide        bool
	// Value returns a cell: a string, a number, a bool or nil.
	Value func(obj P, now time.Time) any
}

// Part is a subresource that is read and written as the whole object. Its hooks run in place of
// the resource's Prepare and Validate.
type Part[P any] struct {
	// Prepare takes back from old whatever this subresource may not change.
	Prepare  func(c *Call, obj, old P)
	Validate func(c *Call, obj, old P) field.ErrorList
	// SpecChanged raises the generation when it is true.
	SpecChanged func(obj, old P) bool
	// Verbs are get, patch and update by default.
	Verbs []string
	// Ignored are the paths that a write here never comes to own; for Status, spec by default.
	// Only, if set, are the only paths that it does.
	Ignored, Only [][]string
}

// Scale maps an object to its autoscaling/v1 Scale. A write goes through the resource's own
// Prepare and Validate.
type Scale[P any] struct {
	Get func(obj P) (desired, current int32, selector string, err error)
	Set func(obj P, desired int32) error
	// Path is where the desired count stands; by default spec.replicas.
	Path []string
}

// Conversion ties a version to the resource that stores its objects. Writes are checked in the
// version of the request and converted last, so a round trip must lose nothing that Restore does not
// put back. Neither To nor From may change its argument.
type Conversion[P any] struct {
	Resource schema.GroupVersionResource
	To       func(ctx context.Context, obj P) (Object, error)
	From     func(ctx context.Context, stored Object) (P, error)
	// Restore, if set, gives the result of To what the object that it replaces has and this version cannot say.
	Restore func(converted, before Object)
	// FromAll, if set, is From for a part of a list, where each call is costly.
	FromAll func(ctx context.Context, stored []Object) ([]Object, error)
	// Fields maps the names in this version's field selectors to those of the stored resource.
	Fields map[string]string
}

// Format is an object's form in etcd, before encryption. Encode gets it with no resourceVersion.
type Format[P any] struct {
	// Version is the one that Encode writes, if that is not the resource's own.
	Version string
	Encode  func(obj P) ([]byte, error)
	Decode  func(data []byte) (P, error)
}
