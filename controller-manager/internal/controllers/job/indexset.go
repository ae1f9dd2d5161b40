package job

import (
	"fmt"
	"slices"
	"sort"
	"strconv"
	"strings"
)

// A span is the indexes from first to last.
type span struct{ first, last int }

// indexes is a set of completion indexes, written as "1,3-5". Its spans are in order and do not touch, so its size
// follows that text and not the number of completions.
type indexes []span

// parseIndexes leaves out the indexes at or above the limit, which a Job that was scaled down no longer has.
func parseIndexes(text string, limit int32) (set indexes) {
	for part := range strings.SplitSeq(text, ",") {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.Atoi(from)
		last, lastErr := strconv.Atoi(to)
		if last = min(last, int(limit)-1); firstErr == nil && lastErr == nil && first <= last {
			set.addSpan(span{first, last})
		}
	}
	return set
}

// reaching returns the position of the first span that ends at or after an index.
func (set indexes) reaching(index int) int {
	return sort.Search(len(set), func(i int) bool { return set[i].last >= index })
}

func (set indexes) has(index int) bool { return set.firstFree(index) != index }

// firstFree returns the lowest index from the given one on that is not in the set.
func (set indexes) firstFree(index int) int {
	if i := set.reaching(index); i < len(set) && set[i].first <= index {
		return set[i].last + 1
	}
	return index
}

func (set *indexes) add(index int) { set.addSpan(span{index, index}) }

func (set *indexes) addSpan(s span) {
	from := set.reaching(s.first - 1)
	to := from
	for ; to < len(*set) && (*set)[to].first <= s.last+1; to++ {
		s = span{min(s.first, (*set)[to].first), max(s.last, (*set)[to].last)}
	}
	*set = slices.Replace(*set, from, to, s)
}

func (set indexes) count() (count int) {
	for _, s := range set {
		count += s.last - s.first + 1
	}
	return count
}

// shared counts the indexes that are in both sets.
func (set indexes) shared(other indexes) (count int) {
	for _, s := range set {
		for i := other.reaching(s.first); i < len(other) && other[i].first <= s.last; i++ {
			count += min(s.last, other[i].last) - max(s.first, other[i].first) + 1
		}
	}
	return count
}

func (set indexes) String() string {
	parts := make([]string, len(set))
	for i, s := range set {
		switch s.last - s.first {
		case 0:
			parts[i] = strconv.Itoa(s.first)
		case 1:
			parts[i] = fmt.Sprintf("%d,%d", s.first, s.last)
		default:
			parts[i] = fmt.Sprintf("%d-%d", s.first, s.last)
		}
	}
	return strings.Join(parts, ",")
}
