package watchcache

// index finds the keys of objects by label, and by the value of one field. It also keeps their weight.
type index struct {
	field   string
	keys    map[term]map[string]struct{}
	weights weights
}

func newIndex(field string) index {
	return index{field: field, keys: map[term]map[string]struct{}{}, weights: weights{byNamespace: map[string]*weight{}}}
}

// replace moves a key from the terms of old to those of entry. Either may be nil.
func (x *index) replace(old, entry *Entry) {
	x.weights.add(entry, 1)
	x.weights.add(old, -1)
	if old != nil && entry != nil && old.Labels == entry.Labels && old.Fields.Get(x.field) == entry.Fields.Get(x.field) {
		return
	}
	if old != nil {
		x.eachTerm(old, func(t term) {
			if delete(x.keys[t], old.Key); len(x.keys[t]) == 0 {
				delete(x.keys, t)
			}
		})
	}
	if entry != nil {
		x.eachTerm(entry, func(t term) {
			if x.keys[t] == nil {
				x.keys[t] = map[string]struct{}{}
			}
			x.keys[t][entry.Key] = struct{}{}
		})
	}
}

func (x *index) eachTerm(entry *Entry, do func(term)) {
	for key, value := range entry.Labels.All() {
		do(term{isLabel: true, key: key, value: value})
	}
	if x.field != "" {
		do(term{key: x.field, value: entry.Fields.Get(x.field)})
	}
}

// narrowest returns the smallest known set of keys that holds all that the filter selects.
func (x *index) narrowest(f *Filter) (keys map[string]struct{}, found bool) {
	terms := f.labelTerms()
	if value, ok := f.pinned(x.field); ok {
		terms = append(terms, term{key: x.field, value: value})
	}
	for _, t := range terms {
		if candidates := x.keys[t]; !found || len(candidates) < len(keys) {
			keys, found = candidates, true
		}
	}
	return keys, found
}
