package check

import (
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/util/validation"
	"pgregory.net/rapid"
)

func fields(found Findings) (paths []string) {
	for _, err := range found.Errors {
		paths = append(paths, err.Field)
	}
	return paths
}

func ports(f Field, list *[]int32) {
	for f, port := range Each(f.At("spec").Key("web").At("ports"), *list) {
		f.Port(*port)
	}
}

func TestAnUpdateIsForgivenOnlyTheFaultsThatWereThere(t *testing.T) {
	stored, updated := []int32{0, -1, 80}, []int32{0, -2, 70000}
	got := fields(Run(func(f Field) { Ratchet(f, &updated, &stored, ports) }))
	if want := []string{"spec[web].ports[1]", "spec[web].ports[2]"}; !slices.Equal(got, want) {
		t.Errorf("the faults are at %v, want %v", got, want)
	}
}

func TestCheckingAValidValueAllocatesNothing(t *testing.T) {
	valid := []int32{80, 443}
	if n := testing.AllocsPerRun(100, func() { Run(func(f Field) { ports(f, &valid) }) }); n > 0 {
		t.Errorf("a check allocates %v times", n)
	}
}

func TestTheShortcutForPlainNamesChangesNoVerdict(t *testing.T) {
	pairs := [][2]Format{
		{Label, validation.IsDNS1123Label}, {Subdomain, validation.IsDNS1123Subdomain},
		{QualifiedName, content.IsLabelKey}, {LabelValue, content.IsLabelValue},
	}
	rapid.Check(t, func(t *rapid.T) {
		name := rapid.StringMatching(`[a0Z./_-]{0,4}|a{62,65}`).Draw(t, "name")
		for _, pair := range pairs {
			if got, want := pair[0](name), pair[1](name); !slices.Equal(got, want) {
				t.Fatalf("%q has the faults %v, want %v", name, got, want)
			}
		}
	})
}

func TestSeenAgreesWithAMap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var seen Seen[int]
		model := map[int]bool{}
		for _, key := range rapid.SliceOfN(rapid.IntRange(0, 20), 0, 40).Draw(t, "keys") {
			if seen.Again(key) != model[key] {
				t.Fatalf("after %v, Again(%d) is not %v", model, key, model[key])
			}
			model[key] = true
		}
	})
}
