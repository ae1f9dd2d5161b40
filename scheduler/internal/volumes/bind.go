package volumes

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"
)

const noProvisioner = "kubernetes.io/no-provisioner"

// An offer is a volume with its node affinity parsed.
type offer struct {
	volume   *corev1.PersistentVolume
	affinity *nodeaffinity.LazyErrorNodeSelector // nil if any node will do
}

func newOffer(volume *corev1.PersistentVolume) *offer {
	o := &offer{volume: volume}
	if a := volume.Spec.NodeAffinity; a != nil && a.Required != nil {
		o.affinity = nodeaffinity.NewLazyErrorNodeSelector(a.Required)
	}
	return o
}

func (o *offer) reaches(node *corev1.Node) bool {
	if o.affinity == nil {
		return true
	}
	matches, _ := o.affinity.Match(node) // a term that cannot be read matches no node
	return matches
}

// Reaches reports whether a volume's node affinity admits a node.
func Reaches(volume *corev1.PersistentVolume, node *corev1.Node) bool {
	return newOffer(volume).reaches(node)
}

// hostname returns the one host that a local volume is on, or "".
func hostname(volume *corev1.PersistentVolume) string {
	if a := volume.Spec.NodeAffinity; a != nil && a.Required != nil && len(a.Required.NodeSelectorTerms) == 1 {
		for _, r := range a.Required.NodeSelectorTerms[0].MatchExpressions {
			if r.Key == corev1.LabelHostname && r.Operator == corev1.NodeSelectorOpIn && len(r.Values) == 1 {
				return r.Values[0]
			}
		}
	}
	return ""
}

// A waitingClaim is a claim that is bound only once its first pod has a node.
type waitingClaim struct {
	key      types.NamespacedName
	claim    *corev1.PersistentVolumeClaim
	class    *storagev1.StorageClass
	size     resource.Quantity
	selected string              // the node that it is already being provisioned for
	promised bool                // offers holds the one volume that is already set aside for it
	offers   map[string][]*offer // by hostname, the smallest first
	// capacity lists where the driver has room for it. It counts only if tracked.
	capacity []labels.Selector
	tracked  bool
}

func (c *Catalog) newWaitingClaim(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) *waitingClaim {
	w := &waitingClaim{
		key: types.NamespacedName{Namespace: claim.Namespace, Name: claim.Name}, claim: claim, class: class,
		size: claim.Spec.Resources.Requests[corev1.ResourceStorage], selected: claim.Annotations[SelectedNode],
		offers: map[string][]*offer{},
	}
	takenBy := map[string]types.NamespacedName{}
	for key, r := range c.reserved {
		if r.Volume != "" {
			takenBy[r.Volume] = key
		} else if key == w.key {
			w.selected = r.Node
		}
	}
	var fitting []*corev1.PersistentVolume
	for _, volume := range c.Volumes {
		taker, taken := takenBy[volume.Name]
		if !w.holds(volume) {
			continue
		} else if w.promised = taker == w.key || IsFor(volume, w.key, claim.UID); w.promised {
			fitting = []*corev1.PersistentVolume{volume}
			break
		} else if !taken && w.accepts(volume) {
			fitting = append(fitting, volume)
		}
	}
	slices.SortFunc(fitting, smaller)
	for _, volume := range fitting {
		w.offers[hostname(volume)] = append(w.offers[hostname(volume)], newOffer(volume))
	}
	c.findCapacity(w)
	return w
}

func smaller(a, b *corev1.PersistentVolume) int {
	return cmp.Or(a.Spec.Capacity.Storage().Cmp(*b.Spec.Capacity.Storage()), cmp.Compare(a.Name, b.Name))
}

// holds checks what even a volume that is set aside for the claim must satisfy.
func (w *waitingClaim) holds(volume *corev1.PersistentVolume) bool {
	const filesystem = corev1.PersistentVolumeFilesystem
	return className(volume.Annotations, volume.Spec.StorageClassName) == w.class.Name &&
		volume.DeletionTimestamp == nil && volume.Spec.Capacity.Storage().Cmp(w.size) >= 0 &&
		ptr.Deref(volume.Spec.VolumeMode, filesystem) == ptr.Deref(w.claim.Spec.VolumeMode, filesystem) &&
		ptr.Deref(volume.Spec.VolumeAttributesClassName, "") == ptr.Deref(w.claim.Spec.VolumeAttributesClassName, "")
}

func (w *waitingClaim) accepts(volume *corev1.PersistentVolume) bool {
	lacksMode := func(mode corev1.PersistentVolumeAccessMode) bool {
		return !slices.Contains(volume.Spec.AccessModes, mode)
	}
	if volume.Spec.ClaimRef != nil || volume.Status.Phase != corev1.VolumeAvailable || slices.ContainsFunc(w.claim.Spec.AccessModes, lacksMode) {
		return false
	}
	if w.claim.Spec.Selector == nil {
		return true
	}
	selector, err := metav1.LabelSelectorAsSelector(w.claim.Spec.Selector)
	return err == nil && selector.Matches(labels.Set(volume.Labels))
}

func (c *Catalog) findCapacity(w *waitingClaim) {
	driver := c.Drivers.named(w.class.Provisioner)
	if w.tracked = driver != nil && ptr.Deref(driver.Spec.StorageCapacity, false); !w.tracked {
		return
	}
	for _, capacity := range c.Capacities {
		most := cmp.Or(capacity.MaximumVolumeSize, capacity.Capacity)
		if capacity.StorageClassName != w.class.Name || most == nil || most.Cmp(w.size) < 0 {
			continue
		}
		if selector, err := metav1.LabelSelectorAsSelector(capacity.NodeTopology); err == nil {
			w.capacity = append(w.capacity, selector)
		}
	}
}

// Bind checks that the bound volumes reach a node, and plans volumes there for the other claims.
func (r *Request) Bind(node *corev1.Node) (plan Plan, _ *Obstacle) {
	for _, o := range r.bound {
		if !o.reaches(node) {
			return nil, &Obstacle{
				"node(s) didn't match PersistentVolume's node affinity",
				"the node affinity of volume " + o.volume.Name + " excludes it", "make room on a node that the volume reaches",
			}
		}
	}
	for _, w := range r.waiting {
		choice := Choice{Claim: w.key, ClaimUID: w.claim.UID, Node: node.Name}
		if choice.Volume = w.match(node, plan); choice.Volume == "" {
			if obstacle := w.provision(node); obstacle != nil {
				return nil, obstacle
			}
		}
		plan = append(plan, choice)
	}
	return plan, nil
}

// match returns the smallest volume that reaches the node and is not in the plan yet, or "".
func (w *waitingClaim) match(node *corev1.Node, plan Plan) string {
	if w.selected != "" {
		return ""
	}
	var best *corev1.PersistentVolume
	for _, host := range []string{"", node.Labels[corev1.LabelHostname]} {
		i := slices.IndexFunc(w.offers[host], func(o *offer) bool {
			return o.reaches(node) && !slices.ContainsFunc(plan, func(c Choice) bool { return c.Volume == o.volume.Name })
		})
		if i >= 0 && (best == nil || smaller(w.offers[host][i].volume, best) < 0) {
			best = w.offers[host][i].volume
		}
	}
	if best == nil {
		return ""
	}
	return best.Name
}

func (w *waitingClaim) provision(node *corev1.Node) *Obstacle {
	const unbindable = "node(s) didn't find available persistent volumes to bind"
	claim, class := w.claim.Name, w.class.Name
	switch {
	case w.selected != "" && w.selected != node.Name:
		return &Obstacle{unbindable, "claim " + claim + " is being provisioned for node " + w.selected, "make room on " + w.selected}
	case w.promised && w.selected == "":
		return &Obstacle{unbindable, "the volume set aside for claim " + claim + " does not reach it", "make room on a node that the volume reaches"}
	case w.class.Provisioner == "" || w.class.Provisioner == noProvisioner:
		return &Obstacle{
			unbindable, fmt.Sprintf("no free volume of class %s with %s for claim %s reaches it", class, &w.size, claim),
			"create such a PersistentVolume for the node",
		}
	case !allows(w.class.AllowedTopologies, node.Labels):
		return &Obstacle{unbindable, "it is outside the allowedTopologies of class " + class, "use another class for claim " + claim}
	case w.tracked && !slices.ContainsFunc(w.capacity, func(s labels.Selector) bool { return s.Matches(labels.Set(node.Labels)) }):
		return &Obstacle{
			"node(s) did not have enough free storage", fmt.Sprintf("class %s reports no room there for the %s of claim %s", class, &w.size, claim),
			"ask for a smaller volume, or add storage",
		}
	}
	return nil
}

func allows(terms []corev1.TopologySelectorTerm, nodeLabels map[string]string) bool {
	unmet := func(r corev1.TopologySelectorLabelRequirement) bool {
		value, has := nodeLabels[r.Key]
		return !has || !slices.Contains(r.Values, value)
	}
	return len(terms) == 0 || slices.ContainsFunc(terms, func(t corev1.TopologySelectorTerm) bool {
		return len(t.MatchLabelExpressions) > 0 && !slices.ContainsFunc(t.MatchLabelExpressions, unmet)
	})
}
