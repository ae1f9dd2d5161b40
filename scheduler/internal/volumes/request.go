package volumes

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"
)

// A Request is one pod's claims, looked up once to be checked against many nodes. It is good until
// the catalog changes.
type Request struct {
	catalog   *Catalog
	bound     []*offer
	waiting   []*waitingClaim // the smallest first
	exclusive []types.NamespacedName
	devices   map[string]sets.Set[string] // by CSI driver
}

// Request looks up a pod's claims. The error says why the pod can run nowhere for now. If binds is
// false, claims that are not bound are passed over.
func (c *Catalog) Request(claims []Claim, binds bool) (*Request, error) {
	r := &Request{catalog: c, devices: map[string]sets.Set[string]{}}
	for _, ref := range claims {
		claim := c.Claims[ref.NamespacedName]
		if err := usable(ref, claim); err != nil {
			return nil, err
		}
		class := c.classOf(claim)
		switch {
		case IsBound(claim):
			volume := c.Volumes.named(claim.Spec.VolumeName)
			if volume == nil {
				return nil, fmt.Errorf("persistentvolume %q, to which claim %q is bound, not found", claim.Spec.VolumeName, ref.Name)
			}
			r.bound = append(r.bound, newOffer(volume))
		case !binds:
		case claim.Spec.VolumeName == "" && class != nil && ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer:
			r.waiting = append(r.waiting, c.newWaitingClaim(claim, class))
		default:
			return nil, errors.New("pod has unbound immediate PersistentVolumeClaims (" + ref.Name + ")")
		}
		if slices.Contains(claim.Spec.AccessModes, corev1.ReadWriteOncePod) {
			r.exclusive = append(r.exclusive, ref.NamespacedName)
		}
		if driver, device := c.deviceOf(ref.NamespacedName); driver != "" {
			r.devices[driver] = sets.New(device).Union(r.devices[driver])
		}
	}
	slices.SortStableFunc(r.waiting, func(a, b *waitingClaim) int { return a.size.Cmp(b.size) })
	return r, nil
}

func usable(ref Claim, claim *corev1.PersistentVolumeClaim) error {
	switch {
	case claim == nil:
		return fmt.Errorf("persistentvolumeclaim %q not found", ref.Name)
	case claim.DeletionTimestamp != nil:
		return fmt.Errorf("persistentvolumeclaim %q is being deleted", ref.Name)
	case claim.Status.Phase == corev1.ClaimLost:
		return fmt.Errorf("persistentvolumeclaim %q has lost its volume %q", ref.Name, claim.Spec.VolumeName)
	case ref.Owner != "" && !metav1.IsControlledBy(claim, &metav1.ObjectMeta{UID: ref.Owner}):
		return fmt.Errorf("persistentvolumeclaim %q has the name of the pod's ephemeral volume, but the pod does not own it", ref.Name)
	}
	return nil
}

// Exclusive checks ReadWriteOncePod claims against the number of pods that use each claim.
func (r *Request) Exclusive(users map[types.NamespacedName]int) *Obstacle {
	for _, claim := range r.exclusive {
		if users[claim] > 0 {
			return &Obstacle{
				"node(s) unavailable due to PersistentVolumeClaim with ReadWriteOncePod access mode already in-use by another pod",
				"claim " + claim.Name + " is ReadWriteOncePod, and another pod uses it", "delete that pod, or use another claim",
			}
		}
	}
	return nil
}

// deviceOf returns the CSI driver behind a claim, if any, and what tells its device from others.
func (c *Catalog) deviceOf(ref types.NamespacedName) (driver, device string) {
	claim := c.Claims[ref]
	if claim == nil {
		return "", ""
	}
	if volume := c.Volumes.named(claim.Spec.VolumeName); volume != nil {
		return volumeDevice(volume)
	}
	if class := c.classOf(claim); class != nil {
		return class.Provisioner, "claim " + ref.String()
	}
	return "", ""
}

func volumeDevice(volume *corev1.PersistentVolume) (driver, device string) {
	if volume == nil || volume.Spec.CSI == nil {
		return "", ""
	}
	return volume.Spec.CSI.Driver, volume.Spec.CSI.VolumeHandle
}

// Attachable checks the attach limits of a node's CSI drivers, given the claims of its pods.
func (r *Request) Attachable(node string, inUse iter.Seq[Claim]) *Obstacle {
	csiNode := r.catalog.CSINodes.named(node)
	if csiNode == nil {
		return nil
	}
	for _, driver := range csiNode.Spec.Drivers {
		wanted := r.devices[driver.Name]
		if len(wanted) == 0 || driver.Allocatable == nil || driver.Allocatable.Count == nil {
			continue
		}
		attached := sets.New[string]()
		note := func(name, device string) {
			if name == driver.Name {
				attached.Insert(device)
			}
		}
		for claim := range inUse {
			note(r.catalog.deviceOf(claim.NamespacedName))
		}

		more := wanted.Difference(attached).Len()
		for _, volume := range r.catalog.attachments[node] {
			if name, device := volumeDevice(r.catalog.Volumes.named(volume)); !wanted.Has(device) {
				note(name, device)
			}
		}
		if limit := int(*driver.Allocatable.Count); more > 0 && attached.Len()+more > limit {
			return &Obstacle{
				"node(s) exceed max volume count",
				fmt.Sprintf("needs %d more volume(s) of %s, and %d of %d are attached", more, driver.Name, attached.Len(), limit),
				"move a pod with such volumes away",
			}
		}
	}
	return nil
}

// zoneLabels pairs each label that confines a volume with the one that a node may have in its place.
var zoneLabels = [][2]string{
	{corev1.LabelTopologyZone, corev1.LabelTopologyZone},
	{corev1.LabelTopologyRegion, corev1.LabelTopologyRegion},
	{corev1.LabelFailureDomainBetaZone, corev1.LabelTopologyZone},
	{corev1.LabelFailureDomainBetaRegion, corev1.LabelTopologyRegion},
}

// InZone checks the zone and region labels of bound volumes. A node without any such label passes.
func (r *Request) InZone(node *corev1.Node) *Obstacle {
	if !slices.ContainsFunc(zoneLabels, func(keys [2]string) bool { return metav1.HasLabel(node.ObjectMeta, keys[0]) }) {
		return nil
	}
	for _, o := range r.bound {
		for _, keys := range zoneLabels {
			zones := o.volume.Labels[keys[0]]
			have := cmp.Or(node.Labels[keys[0]], node.Labels[keys[1]])
			if zones != "" && !slices.Contains(strings.Split(zones, "__"), have) {
				return &Obstacle{
					"node(s) had no available volume zone",
					fmt.Sprintf("volume %s is in %s=%s, and the node has %q", o.volume.Name, keys[0], zones, have),
					"make room on a node in " + zones,
				}
			}
		}
	}
	return nil
}
