// Package podrefs lists the API objects that a pod or a volume uses, which are those that its node may read.
package podrefs

import (
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/staging/podspec"
)

// The resources that a pod can refer to.
const (
	Secrets         = "secrets"
	ConfigMaps      = "configmaps"
	VolumeClaims    = "persistentvolumeclaims"
	ServiceAccounts = "serviceaccounts"
	ResourceClaims  = "resourceclaims"
)

// A Ref names one object.
type Ref struct{ Resource, Namespace, Name string }

type collector struct {
	namespace string
	refs      []Ref
}

func (c *collector) add(resource, name string) {
	if name != "" {
		c.refs = append(c.refs, Ref{resource, c.namespace, name})
	}
}

func (c *collector) addSecret(ref *corev1.LocalObjectReference) {
	if ref != nil {
		c.add(Secrets, ref.Name)
	}
}

// OfPod returns what a pod uses, in a fixed order and possibly with repeats.
func OfPod(pod *corev1.Pod) []Ref {
	c := collector{namespace: pod.Namespace}
	c.add(ServiceAccounts, pod.Spec.ServiceAccountName)
	for _, secret := range pod.Spec.ImagePullSecrets {
		c.add(Secrets, secret.Name)
	}
	for container := range podspec.Containers(&pod.Spec) {
		c.addEnvironment(container)
	}
	for i := range pod.Spec.Volumes {
		c.addVolume(pod.Name, &pod.Spec.Volumes[i])
	}
	for _, claim := range pod.Spec.ResourceClaims {
		if claim.ResourceClaimName != nil {
			c.add(ResourceClaims, *claim.ResourceClaimName)
		}
	}
	for _, claim := range pod.Status.ResourceClaimStatuses {
		if claim.ResourceClaimName != nil {
			c.add(ResourceClaims, *claim.ResourceClaimName)
		}
	}
	return c.refs
}

func (c *collector) addEnvironment(container *corev1.Container) {
	for _, source := range container.EnvFrom {
		if source.SecretRef != nil {
			c.add(Secrets, source.SecretRef.Name)
		}
		if source.ConfigMapRef != nil {
			c.add(ConfigMaps, source.ConfigMapRef.Name)
		}
	}
	for _, variable := range container.Env {
		if from := variable.ValueFrom; from != nil && from.SecretKeyRef != nil {
			c.add(Secrets, from.SecretKeyRef.Name)
		} else if from != nil && from.ConfigMapKeyRef != nil {
			c.add(ConfigMaps, from.ConfigMapKeyRef.Name)
		}
	}
}

func (c *collector) addVolume(pod string, v *corev1.Volume) {
	switch {
	case v.Projected != nil:
		for _, source := range v.Projected.Sources {
			if source.Secret != nil {
				c.add(Secrets, source.Secret.Name)
			}
			if source.ConfigMap != nil {
				c.add(ConfigMaps, source.ConfigMap.Name)
			}
		}
	case v.Secret != nil:
		c.add(Secrets, v.Secret.SecretName)
	case v.ConfigMap != nil:
		c.add(ConfigMaps, v.ConfigMap.Name)
	case v.PersistentVolumeClaim != nil:
		c.add(VolumeClaims, v.PersistentVolumeClaim.ClaimName)
	case v.Ephemeral != nil:
		c.add(VolumeClaims, pod+"-"+v.Name)
	case v.CSI != nil:
		c.addSecret(v.CSI.NodePublishSecretRef)
	case v.AzureFile != nil:
		c.add(Secrets, v.AzureFile.SecretName)
	case v.CephFS != nil:
		c.addSecret(v.CephFS.SecretRef)
	case v.Cinder != nil:
		c.addSecret(v.Cinder.SecretRef)
	case v.FlexVolume != nil:
		c.addSecret(v.FlexVolume.SecretRef)
	case v.ISCSI != nil:
		c.addSecret(v.ISCSI.SecretRef)
	case v.RBD != nil:
		c.addSecret(v.RBD.SecretRef)
	case v.ScaleIO != nil:
		c.addSecret(v.ScaleIO.SecretRef)
	case v.StorageOS != nil:
		c.addSecret(v.StorageOS.SecretRef)
	}
}

// OfVolume returns the Secrets that a node needs to mount a bound volume. Those that only a CSI
// controller needs are left out.
func OfVolume(volume *corev1.PersistentVolume) (refs []Ref) {
	spec := &volume.Spec
	var secrets []*corev1.SecretReference
	switch {
	case spec.CSI != nil:
		secrets = append(secrets, spec.CSI.NodeStageSecretRef, spec.CSI.NodePublishSecretRef, spec.CSI.NodeExpandSecretRef)
	case spec.ISCSI != nil:
		secrets = append(secrets, spec.ISCSI.SecretRef)
	case spec.FlexVolume != nil:
		secrets = append(secrets, spec.FlexVolume.SecretRef)
	}
	for _, secret := range secrets {
		if secret == nil {
			continue
		}
		ref := Ref{Secrets, secret.Namespace, secret.Name}
		if ref.Namespace == "" && spec.ClaimRef != nil {
			ref.Namespace = spec.ClaimRef.Namespace
		}
		refs = append(refs, ref)
	}
	return refs
}
