package rest

import (
	"math"

	"kermo.dev/apiserver/internal/request"
)

// typicalBytes stands for the size of an object that is not cached.
const typicalBytes = 1 << 10

// Weigh estimates the bytes of the objects that a list sends, or that a watch begins with. It returns
// math.MaxInt64 if nothing bounds them, and reports false if the resource is not stored here.
func (r *Registry) Weigh(info *request.Info) (int64, bool) {
	k := r.Lookup(info.GroupVersionResource())
	if k == nil || !k.Stored() {
		return 0, false
	}
	x := &exchange{info: info, kind: k}
	if info.InNamespace {
		x.namespace = info.Namespace
	}
	o, err := x.listOptions()
	switch {
	case err != nil, o.Watch && !o.beginsWithState():
		return 0, true // the verb reports the error
	case info.Name != "":
		return typicalBytes, true
	case o.Watch, o.ResourceVersion == "0" && !k.collection.Uncached:
		o.Limit = 0
	}
	if bytes, cached := k.collection.Weigh(&o.filter, o.Limit); cached {
		return bytes, true
	}
	if o.Limit > 0 {
		return min(o.Limit, math.MaxInt32) * typicalBytes, true
	}
	return math.MaxInt64, true
}

// beginsWithState reports whether a watch first sends the objects that exist.
func (o *listOptions) beginsWithState() bool {
	if o.SendInitialEvents != nil {
		return *o.SendInitialEvents
	}
	return o.revision == 0
}
