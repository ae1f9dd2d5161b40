package managed

import "slices"

// anyItem, in a path of Config.Only, stands for every item of a list.
const anyItem = "*"

// mark says what a write did to one field.
type mark uint8

const (
	untouched mark = iota // only something below it changed
	set                   // added or modified
	removed
)

// change is a node of the tree of differences between two objects.
type change struct {
	// key is the path element as it stands between the quotes in an encoded set.
	key   string
	mark  mark
	below []change // sorted by compareKeys
}

func (c *change) isField(name string) bool {
	return c.key[0] == 'f' && c.key[2:] == name
}

// setsAny reports whether the writer comes to own any field.
func setsAny(changes []change) bool {
	return slices.ContainsFunc(changes, func(c change) bool { return c.mark == set || setsAny(c.below) })
}

// without drops the change at path and all below it.
func without(changes []change, path []string) []change {
	for i := range changes {
		if c := &changes[i]; c.isField(path[0]) {
			if len(path) == 1 {
				return slices.Delete(changes, i, i+1)
			}
			c.below = without(c.below, path[1:])
			break
		}
	}
	return changes
}

// within keeps the changes on the way to one of the paths, and all below them.
func within(changes []change, paths [][]string) []change {
	kept := changes[:0]
	for _, c := range changes {
		var rests [][]string
		whole := false
		for _, path := range paths {
			if path[0] == anyItem || c.isField(path[0]) {
				rests = append(rests, path[1:])
				whole = whole || len(path) == 1
			}
		}
		if rests == nil {
			continue
		}
		if !whole {
			c.below = within(c.below, rests)
		}
		kept = append(kept, c)
	}
	return kept
}
