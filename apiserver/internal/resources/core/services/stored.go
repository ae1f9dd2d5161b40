package services

import (
	"bytes"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/json"

	"kermo.dev/apiserver/internal/resources/rawkey"
	"kermo.dev/apiserver/internal/rest"
)

// format is the usual form in etcd. It completes what it reads, which a default cannot do: in a request, the
// absence of these fields has a meaning of its own.
func format(primary corev1.IPFamily) *rest.Format[*corev1.Service] {
	return &rest.Format[*corev1.Service]{
		Encode: func(svc *corev1.Service) ([]byte, error) { return rawkey.Encode("Service", svc) },
		Decode: func(data []byte) (svc *corev1.Service, err error) {
			if svc = new(corev1.Service); bytes.HasPrefix(data, []byte("{")) {
				err = json.UnmarshalCaseSensitivePreserveInts(data, svc)
			} else {
				err = rawkey.Decode(data, svc)
			}
			completeFamilies(&svc.Spec, primary)
			return svc, err
		},
	}
}

// completeFamilies fills in what a Service lacks that was last written before Kubernetes 1.20, when there
// was only clusterIP. Without clusterIPs its address would count as leaked.
func completeFamilies(spec *corev1.ServiceSpec, primary corev1.IPFamily) {
	if len(spec.ClusterIPs) == 0 && spec.ClusterIP != "" {
		spec.ClusterIPs = []string{spec.ClusterIP}
	}
	if !hasClusterIP(spec) || len(spec.IPFamilies) > 0 {
		return
	}
	switch {
	case !isHeadless(spec):
		for _, ip := range spec.ClusterIPs {
			spec.IPFamilies = append(spec.IPFamilies, familyOf(ip))
		}
	case len(spec.Selector) > 0:
		spec.IPFamilies = []corev1.IPFamily{primary}
	default:
		spec.IPFamilies = []corev1.IPFamily{primary, other(primary)}
	}
	switch len(spec.IPFamilies) {
	case 1:
		spec.IPFamilyPolicy = new(corev1.IPFamilyPolicySingleStack)
	case 2:
		spec.IPFamilyPolicy = new(corev1.IPFamilyPolicyRequireDualStack)
	}
}
