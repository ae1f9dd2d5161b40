package rest

import (
	"fmt"
	"strconv"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	listvalidation "k8s.io/apimachinery/pkg/apis/meta/internalversion/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"kermo.dev/apiserver/internal/watchcache"
)

// maxSelectorBytes bounds a selector, which is matched against every object of a list.
const maxSelectorBytes = 64 << 10

// listOptions are the checked options of a list, a watch or a delete of a collection.
type listOptions struct {
	internalversion.ListOptions
	filter   watchcache.Filter
	revision int64
}

func parseRevision(version string) (int64, error) {
	if version == "" {
		return 0, nil
	}
	revision, err := strconv.ParseUint(version, 10, 62)
	if err != nil {
		return 0, apierrors.NewBadRequest(fmt.Sprintf("invalid resource version %q: it must be one that the server has given out", version))
	}
	return int64(revision), nil
}

func (x *exchange) number(name string) (*int64, error) {
	text := x.info.Query.Get(name)
	if text == "" {
		return nil, nil
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("%s must be a whole number, not %q", name, text))
	}
	return &n, nil
}

func (x *exchange) listOptions() (o listOptions, err error) {
	query := x.info.Query
	o.Watch = x.info.Verb == "watch"
	o.AllowWatchBookmarks = x.info.Flag("allowWatchBookmarks")
	o.ResourceVersion = query.Get("resourceVersion")
	o.ResourceVersionMatch = metav1.ResourceVersionMatch(query.Get("resourceVersionMatch"))
	o.Continue = query.Get("continue")
	if query.Has("sendInitialEvents") {
		o.SendInitialEvents = new(x.info.Flag("sendInitialEvents"))
	}
	if o.TimeoutSeconds, err = x.number("timeoutSeconds"); err != nil {
		return o, err
	}
	limit, err := x.number("limit")
	if err != nil {
		return o, err
	}
	if limit != nil {
		o.Limit = max(*limit, 0)
	}
	if o.filter, err = x.filter(); err != nil {
		return o, err
	}
	if err := invalidOptions("ListOptions", listvalidation.ValidateListOptions(&o.ListOptions, true)); err != nil {
		return o, err
	}
	o.revision, err = parseRevision(o.ResourceVersion)
	return o, err
}

func (x *exchange) filter() (watchcache.Filter, error) {
	filter := watchcache.Filter{Namespace: x.namespace}
	byLabel, byField := x.info.Query.Get("labelSelector"), x.info.Query.Get("fieldSelector")
	if len(byLabel) > maxSelectorBytes || len(byField) > maxSelectorBytes {
		return filter, apierrors.NewBadRequest(fmt.Sprintf("a selector may be at most %d bytes long", maxSelectorBytes))
	}
	var err error
	if filter.Labels, err = labels.ParseToRequirements(byLabel); err != nil {
		return filter, apierrors.NewBadRequest("labelSelector: " + err.Error())
	}
	selector, err := fields.ParseSelector(byField)
	if err != nil {
		return filter, apierrors.NewBadRequest("fieldSelector: " + err.Error())
	}
	for _, want := range selector.Requirements() {
		stored, known := x.kind.storedField(want.Field)
		if !known {
			return filter, apierrors.NewBadRequest("field label not supported: " + want.Field)
		}
		want.Field = stored
		filter.Fields = append(filter.Fields, want)
	}
	// Authorization may have rested on this name, however it was given.
	if x.info.Name != "" {
		filter.Fields = append(filter.Fields, fields.Requirement{Field: watchcache.NameField, Operator: selection.Equals, Value: x.info.Name})
	}
	return filter, nil
}

// storedField returns the name under which the cache knows a field of this version.
func (k *Kind) storedField(name string) (string, bool) {
	switch {
	case name == watchcache.NameField || name == watchcache.NamespaceField:
		return name, true
	case k.StoredAs != nil:
		stored, known := k.StoredAs.Fields[name]
		return stored, known
	case k.FieldAliases[name] != "":
		return k.FieldAliases[name], true
	}
	return name, k.Fields[name] != nil
}
