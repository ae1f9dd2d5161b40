package job

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

func FuzzIndexes(f *testing.F) {
	f.Add("1,3-5,7,8,90-2000000000")
	f.Fuzz(func(t *testing.T, text string) {
		set := parseIndexes(text, 100)
		if again := parseIndexes(set.String(), 100); set.count() > 100 || !slices.Equal(set, again) {
			t.Errorf("%v comes back as %v", set, again)
		}
	})
}

func TestTheLargestJobsIndexesTakeNoRoom(t *testing.T) {
	set := parseIndexes("0-6,8-2147483646", math.MaxInt32)
	if set.add(7); set.String() != "0-2147483646" || set.count() != math.MaxInt32 {
		t.Errorf("the set is %v, with %d indexes", set, set.count())
	}
}

func TestIndexesAgreeWithAMap(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	for range 200 {
		var sets [2]indexes
		plain := [2]map[int]bool{{}, {}}
		for range random.IntN(60) {
			side, index := random.IntN(2), random.IntN(30)
			sets[side].add(index)
			plain[side][index] = true
		}
		shared := 0
		for index := range 31 {
			if free := sets[0].firstFree(index); sets[0].has(index) != plain[0][index] || plain[0][free] {
				t.Fatalf("%v at %d, whose first free index is %d, differs from %v", sets[0], index, free, plain[0])
			}
			if plain[0][index] && plain[1][index] {
				shared++
			}
		}
		if sets[0].count() != len(plain[0]) || sets[0].shared(sets[1]) != shared {
			t.Fatalf("%v counts %d and shares %d with %v, want %d and %d", sets[0], sets[0].count(), sets[0].shared(sets[1]), sets[1], len(plain[0]), shared)
		}
	}
}
