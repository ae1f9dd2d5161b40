package check

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
)

// Labels checks the keys and values of labels.
func (f Field) Labels(labels map[string]string) {
	for key, value := range labels {
		f.Is(key, QualifiedName)
		f.Is(value, LabelValue)
	}
}

// Annotations checks the keys and the total size of annotations.
func (f Field) Annotations(annotations map[string]string) {
	if len(annotations) > 0 {
		f.Add(apivalidation.ValidateAnnotations(annotations, f.Path())...)
	}
}

// Selector checks a label selector, which may be nil.
func (f Field) Selector(selector *metav1.LabelSelector) {
	if selector == nil {
		return
	}
	f.At("matchLabels").Labels(selector.MatchLabels)
	for f, term := range Each(f.At("matchExpressions"), selector.MatchExpressions) {
		f.Add(metavalidation.ValidateLabelSelectorRequirement(*term, metavalidation.LabelSelectorValidationOptions{}, f.Path())...)
	}
}

// Conditions checks a list of standard conditions.
func (f Field) Conditions(conditions []metav1.Condition) {
	var types Seen[string]
	for f, c := range Each(f, conditions) {
		types.Unique(f.At("type"), c.Type)
		f.At("type").Is(c.Type, QualifiedName)
		OneOf(f.At("status"), c.Status, metav1.ConditionFalse, metav1.ConditionTrue, metav1.ConditionUnknown)
		NonNegative(f.At("observedGeneration"), c.ObservedGeneration)
		f.At("lastTransitionTime").NeedIf(c.LastTransitionTime.IsZero())
		f.At("reason").NeedIs(c.Reason, metavalidation.IsValidConditionReason)
		f.At("reason").MaxBytes(len(c.Reason), 1024)
		f.At("message").MaxBytes(len(c.Message), 32*1024)
	}
}

// TemplateMeta checks the metadata of a template from which only labels and annotations are copied.
func (f Field) TemplateMeta(meta *metav1.ObjectMeta) {
	f.At("annotations").Annotations(meta.Annotations)
	f.At("labels").Labels(meta.Labels)
	for name, set := range map[string]bool{
		"name": meta.Name != "", "generateName": meta.GenerateName != "", "namespace": meta.Namespace != "",
		"selfLink": meta.SelfLink != "", "uID": meta.UID != "", "resourceVersion": meta.ResourceVersion != "", //nolint:staticcheck // old clients still send selfLink
		"generation": meta.Generation != 0, "creationTimestamp": !meta.CreationTimestamp.IsZero(),
		"deletionTimestamp": meta.DeletionTimestamp != nil, "deletionGracePeriodSeconds": meta.DeletionGracePeriodSeconds != nil,
		"ownerReferences": len(meta.OwnerReferences) > 0, "finalizers": len(meta.Finalizers) > 0,
		"managedFields": len(meta.ManagedFields) > 0,
	} {
		f.At(name).ForbidIf(set, "only labels and annotations can be set here")
	}
}

// Protocol requires a transport protocol.
func (f Field) Protocol(protocol corev1.Protocol) {
	NeedOneOf(f, protocol, corev1.ProtocolSCTP, corev1.ProtocolTCP, corev1.ProtocolUDP)
}

// NodeSelector checks a node selector, which may be nil.
func (f Field) NodeSelector(selector *corev1.NodeSelector) {
	if selector == nil || !f.At("nodeSelectorTerms").NeedIf(len(selector.NodeSelectorTerms) == 0) {
		return
	}
	for f, term := range Each(f.At("nodeSelectorTerms"), selector.NodeSelectorTerms) {
		f.NodeSelectorTerm(term, true)
	}
}

// NodeSelectorTerm checks one term. Only a strict check looks at the values that labels are compared with.
func (f Field) NodeSelectorTerm(term *corev1.NodeSelectorTerm, strict bool) {
	for f, r := range Each(f.At("matchExpressions"), term.MatchExpressions) {
		values := f.At("values")
		switch r.Operator {
		case corev1.NodeSelectorOpIn, corev1.NodeSelectorOpNotIn:
			if len(r.Values) == 0 {
				values.Required("In and NotIn need values")
			}
		case corev1.NodeSelectorOpExists, corev1.NodeSelectorOpDoesNotExist:
			values.ForbidIf(len(r.Values) > 0, "Exists and DoesNotExist take no values")
		case corev1.NodeSelectorOpGt, corev1.NodeSelectorOpLt:
			if len(r.Values) != 1 {
				values.Required("Gt and Lt need exactly one value")
			}
		default:
			f.At("operator").Invalid(r.Operator, "must be In, NotIn, Exists, DoesNotExist, Gt or Lt")
		}
		f.At("key").Is(r.Key, QualifiedName)
		if strict {
			for f, value := range Each(values, r.Values) {
				f.Is(*value, LabelValue)
			}
		}
	}
	for f, r := range Each(f.At("matchFields"), term.MatchFields) {
		if r.Operator != corev1.NodeSelectorOpIn && r.Operator != corev1.NodeSelectorOpNotIn {
			f.At("operator").Invalid(r.Operator, "must be In or NotIn")
		} else if len(r.Values) != 1 {
			f.At("values").Required("a field is compared with exactly one value")
		}
		if r.Key != metav1.ObjectNameField {
			f.At("key").Invalid(r.Key, "only metadata.name can be selected")
			continue
		}
		for f, value := range Each(f.At("values"), r.Values) {
			f.Is(*value, Subdomain)
		}
	}
}

// Finalizer requires a finalizer of Kubernetes itself, or one with a domain.
func Finalizer(f Field, name string) {
	f.Is(name, QualifiedName)
	if !strings.Contains(name, "/") && name != string(corev1.FinalizerKubernetes) &&
		name != metav1.FinalizerOrphanDependents && name != metav1.FinalizerDeleteDependents {
		f.Invalid(name, "needs a domain, as in example.com/cleanup")
	}
}
