package custom

import (
	"fmt"
	"slices"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	crdv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

// takenNames are those that other kinds of a group answer to.
type takenNames struct{ resources, kinds sets.Set[string] }

func (t takenNames) add(names crdv1.CustomResourceDefinitionNames) {
	t.resources.Insert(names.Plural, names.Singular).Insert(names.ShortNames...)
	t.kinds.Insert(names.Kind, names.ListKind)
}

// decideStatus accepts each name that is free, and sets the conditions that
// follow. A definition is established together with its names: any apiserver
// that is asked for a kind that it does not know loads it before it answers.
func decideStatus(d *crd, taken takenNames) {
	wanted, accepted := d.Spec.Names, &d.Status.AcceptedNames
	verdict := condition(crdv1.NamesAccepted, true, "NoConflicts", "no other kind has these names")
	free := func(reason string, used sets.Set[string], held []string, names ...string) bool {
		for _, name := range names {
			if used.Has(name) && !slices.Contains(held, name) {
				verdict = condition(crdv1.NamesAccepted, false, reason, fmt.Sprintf("%q is already in use", name))
				return false
			}
		}
		return true
	}
	claim := func(reason string, used sets.Set[string], held *string, name string) {
		if free(reason, used, []string{*held}, name) {
			*held = name
		}
	}
	claim("PluralConflict", taken.resources, &accepted.Plural, wanted.Plural)
	claim("SingularConflict", taken.resources, &accepted.Singular, wanted.Singular)
	if free("ShortNamesConflict", taken.resources, accepted.ShortNames, wanted.ShortNames...) {
		accepted.ShortNames = wanted.ShortNames
	}
	claim("KindConflict", taken.kinds, &accepted.Kind, wanted.Kind)
	claim("ListKindConflict", taken.kinds, &accepted.ListKind, wanted.ListKind)
	accepted.Categories = wanted.Categories

	if apihelpers.IsProtectedCommunityGroup(d.Spec.Group) {
		setCondition(d, approval(d))
	}
	setCondition(d, verdict)
	switch {
	case apihelpers.IsCRDConditionTrue(d, crdv1.Established):
	case verdict.Status == crdv1.ConditionTrue:
		setCondition(d, condition(crdv1.Established, true, "InitialNamesAccepted", "the kind is served"))
	default:
		setCondition(d, condition(crdv1.Established, false, "NotAccepted", "some of its names are taken"))
	}
}

// setCondition leaves one alone that differs only in wording, so that Kermo and
// upstream do not rewrite each other's.
func setCondition(d *crd, c crdv1.CustomResourceDefinitionCondition) {
	if old := apihelpers.FindCRDCondition(d, c.Type); old == nil || old.Status != c.Status || old.Reason != c.Reason {
		apihelpers.SetCRDCondition(d, c)
	}
}

func approval(d *crd) crdv1.CustomResourceDefinitionCondition {
	state, message := apihelpers.GetAPIApprovalState(d.Annotations)
	reason := map[apihelpers.APIApprovalState]string{
		apihelpers.APIApproved: "ApprovedAnnotation", apihelpers.APIApprovalBypassed: "UnapprovedAnnotation",
		apihelpers.APIApprovalInvalid: "InvalidAnnotation", apihelpers.APIApprovalMissing: "MissingAnnotation",
	}[state]
	return condition(crdv1.KubernetesAPIApprovalPolicyConformant, state == apihelpers.APIApproved, reason, message)
}
