package watchcache

type weight struct{ objects, bytes int64 }

// weights sums the entries of a resource, and those of each namespace.
type weights struct {
	all         weight
	byNamespace map[string]*weight
}

// add counts an entry, which may be nil, in with the sign 1 or out with -1.
func (w *weights) add(entry *Entry, sign int64) {
	if entry == nil {
		return
	}
	namespace, _ := SplitKey(entry.Key)
	own := w.byNamespace[namespace]
	if own == nil {
		own = new(weight)
		w.byNamespace[namespace] = own
	}
	for _, sum := range [...]*weight{own, &w.all} {
		sum.objects += sign
		sum.bytes += sign * int64(len(entry.Wire))
	}
	if own.objects == 0 {
		delete(w.byNamespace, namespace)
	}
}

// Weigh estimates the bytes of a list without making it. It reports false if etcd would have to answer.
func (c *Cache) Weigh(filter *Filter, limit int64) (int64, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.objects == nil || c.Unreadable() != nil {
		return 0, false
	}
	scope := &c.index.weights.all
	if filter.Namespace != "" {
		scope = c.index.weights.byNamespace[filter.Namespace]
	}
	if scope == nil || scope.objects == 0 {
		return 0, true
	}
	objects := scope.objects
	if keys, indexed := c.index.narrowest(filter); indexed {
		objects = min(objects, int64(len(keys)))
	}
	if limit > 0 {
		objects = min(objects, limit)
	}
	return scope.bytes * objects / scope.objects, true
}
