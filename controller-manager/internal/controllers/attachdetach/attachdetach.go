// Package attachdetach has CSI volumes attached to the nodes whose pods need them, and detached after.
//
// A volume is one key, however many PersistentVolumes have its handle, so one that a single node may use is
// never asked for on two. A node is another key,
// which lists its attached volumes for the kubelet. A volume leaves that list before it is detached, and a
// kubelet reports a volume as in use before it looks at the list, so no mount can slip in between.
package attachdetach

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

const (
	csiPrefix = "kubernetes.io/csi/"
	// unmountTimeout is how long an unhealthy node gets to unmount a volume before it is detached by force.
	unmountTimeout = 6 * time.Minute
)

type (
	volume     = corev1.PersistentVolume
	attachment = storagev1.VolumeAttachment
)

type controller struct {
	nodes            cache.Of[*corev1.Node]
	volumes          cache.Of[*volume]
	claims           cache.Of[*corev1.PersistentVolumeClaim]
	drivers          cache.Of[*storagev1.CSIDriver]
	usersOf          func(namespace, claim string) []*corev1.Pod
	byVolume, byNode cache.Index[*attachment]
	byHandle         cache.Index[*volume]
	force            bool
	unwantedSince    sync.Map // an attachment's UID to a time.Time
}

// Setup makes c the controller of attachments. Force allows detaching from an unhealthy node after a timeout.
func Setup(c *loop.Controller, force bool) {
	pods, attachments := loop.Read[*corev1.Pod](c), loop.Read[*attachment](c)
	ctl := &controller{
		nodes: loop.Watch[*corev1.Node](c), volumes: loop.Read[*volume](c), claims: loop.Read[*corev1.PersistentVolumeClaim](c),
		drivers: loop.Read[*storagev1.CSIDriver](c), usersOf: workload.ByClaim(pods), force: force,
		byVolume: attachments.Index("volume", func(a *attachment) []string { return []string{volumeOf(a)} }),
		byNode:   attachments.Index("node", func(a *attachment) []string { return []string{a.Spec.NodeName} }),
	}
	ctl.byHandle = ctl.volumes.Index("handle", func(v *volume) []string {
		if v.Spec.CSI == nil {
			return nil
		}
		return []string{string(uniqueName(v))}
	})
	wakeAll := func(twins []*volume) {
		loop.EnqueueAll(c, twins[:min(len(twins), 1)])
		for _, a := range ctl.attachments(twins) {
			c.Enqueue(api.Named[*corev1.Node]("", a.Spec.NodeName))
		}
	}
	wake := func(volumeName string) { wakeAll(ctl.twins(ctl.volumes.Get("", volumeName))) }
	wakeFor := func(pod *corev1.Pod) {
		for _, name := range workload.ClaimNames(pod) {
			if claim := ctl.claims.Get(pod.Namespace, name); claim != nil {
				wake(claim.Spec.VolumeName)
			}
		}
	}
	pods.OnEither(wakeFor)
	ctl.volumes.OnEither(func(v *volume) {
		wakeAll(ctl.twins(v))
		for _, a := range ctl.byVolume.Get(v.Name) { // it may be gone, and so not among them
			c.Enqueue(api.Named[*corev1.Node]("", a.Spec.NodeName))
		}
	})
	ctl.claims.OnEither(func(claim *corev1.PersistentVolumeClaim) { wake(claim.Spec.VolumeName) })
	ctl.drivers.OnChange(func(_, _ *storagev1.CSIDriver) { loop.EnqueueAll(c, ctl.volumes.All()) })
	attachments.OnChange(func(before, after *attachment) {
		a := cmp.Or(after, before)
		if after == nil {
			ctl.unwantedSince.Delete(a.UID)
		}
		wake(volumeOf(a))
		c.Enqueue(api.Named[*corev1.Node]("", a.Spec.NodeName))
	})
	podsOn := workload.ByNode(pods)
	ctl.nodes.OnChange(func(before, after *corev1.Node) {
		name := cmp.Or(after, before).Name
		for _, a := range ctl.byNode.Get(name) {
			twins := ctl.twins(ctl.volumes.Get("", volumeOf(a)))
			loop.EnqueueAll(c, twins[:min(len(twins), 1)])
		}
		if managed(before) != managed(after) {
			for _, pod := range podsOn.Get(name) {
				wakeFor(pod)
			}
		}
	})
	c.Plan = func(p *loop.Plan, key api.Ref) {
		if key.Resource == ctl.nodes.Store.Resource {
			ctl.planNode(p, ctl.nodes.Get("", key.Name))
		} else if twins := ctl.twins(ctl.volumes.Get("", key.Name)); len(twins) > 0 && twins[0].Name == key.Name {
			ctl.planVolume(p, twins)
		}
	}
}

func volumeOf(a *attachment) string { return ptr.Deref(a.Spec.Source.PersistentVolumeName, "") }

// managed reports whether a node's kubelet leaves attaching to this controller.
func managed(node *corev1.Node) bool {
	return node != nil && metav1.HasAnnotation(node.ObjectMeta, "volumes.kubernetes.io/controller-managed-attach-detach")
}

// uniqueName is how a node's status names a volume.
func uniqueName(v *volume) corev1.UniqueVolumeName {
	return corev1.UniqueVolumeName(csiPrefix + v.Spec.CSI.Driver + "^" + v.Spec.CSI.VolumeHandle)
}

// twins returns the PersistentVolumes that have the handle of v, which may be nil. That is how a disk is
// shared among namespaces. They have one attachment a node between them, and the first of them is their key.
func (c *controller) twins(v *volume) []*volume {
	if v == nil || v.Spec.CSI == nil {
		return nil
	}
	return c.byHandle.Get(string(uniqueName(v)))
}

func (c *controller) attachments(twins []*volume) (all []*attachment) {
	for _, v := range twins {
		all = append(all, c.byVolume.Get(v.Name)...)
	}
	return all
}

// wanted reports whether a pod on a node needs any of the twins.
func (c *controller) wanted(twins []*volume, node string) bool {
	return slices.ContainsFunc(twins, func(v *volume) bool {
		return slices.ContainsFunc(c.users(v), func(pod *corev1.Pod) bool { return pod.Spec.NodeName == node })
	})
}

// users returns the pods that need a PersistentVolume attached.
func (c *controller) users(v *volume) []*corev1.Pod {
	ref, driver := v.Spec.ClaimRef, c.drivers.Get("", v.Spec.CSI.Driver)
	if ref == nil || driver != nil && !ptr.Deref(driver.Spec.AttachRequired, true) {
		return nil
	}
	claim := c.claims.Get(ref.Namespace, ref.Name)
	if claim == nil || claim.UID != ref.UID || claim.Spec.VolumeName != v.Name {
		return nil
	}
	return workload.Where(c.usersOf(ref.Namespace, ref.Name), func(pod *corev1.Pod) bool {
		return !workload.Finished(pod) && workload.Entitled(pod, claim) && managed(c.nodes.Get("", pod.Spec.NodeName))
	})
}

// A user is a pod, and the PersistentVolume through which it needs a volume.
type user struct {
	pod     *corev1.Pod
	through *volume
}

func (c *controller) planVolume(p *loop.Plan, twins []*volume) {
	var users []user
	for _, v := range twins {
		for _, pod := range c.users(v) {
			users = append(users, user{pod, v})
		}
	}
	var nodes []string
	for _, a := range c.attachments(twins) {
		there := workload.Where(users, func(u user) bool { return u.pod.Spec.NodeName == a.Spec.NodeName })
		if nodes = append(nodes, a.Spec.NodeName); len(there) > 0 {
			c.unwantedSince.Delete(a.UID)
		} else if a.DeletionTimestamp == nil && c.mayDetach(p, twins[0], a) {
			p.Delete(a)
		}
		if failure := a.Status.AttachError; failure != nil && !a.Status.Attached {
			for _, u := range there {
				p.WarnAbout(u.pod, "FailedAttachVolume", "Volume %q cannot be attached to node %s: %s", u.through.Name, a.Spec.NodeName, failure.Message)
			}
		}
	}
	for _, u := range users {
		pod, v := u.pod, u.through
		shared := slices.Contains(v.Spec.AccessModes, corev1.ReadWriteMany) || slices.Contains(v.Spec.AccessModes, corev1.ReadOnlyMany)
		switch node := pod.Spec.NodeName; {
		case slices.Contains(nodes, node):
		case len(nodes) > 0 && !shared:
			p.WarnAbout(pod, "FailedAttachVolume", "Multi-Attach error for volume %q: it is still attached to node %s", v.Name, nodes[0])
		default:
			nodes = append(nodes, node)
			p.Create(&attachment{ // the kubelet finds it by this name
				ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("csi-%x", sha256.Sum256([]byte(v.Spec.CSI.VolumeHandle+v.Spec.CSI.Driver+node)))},
				Spec:       storagev1.VolumeAttachmentSpec{Attacher: v.Spec.CSI.Driver, NodeName: node, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &v.Name}},
			})
		}
	}
}

func (c *controller) mayDetach(p *loop.Plan, v *volume, a *attachment) bool {
	node := c.nodes.Get("", a.Spec.NodeName)
	if node == nil {
		live, ok := p.Lookup(api.Named[*corev1.Node]("", a.Spec.NodeName))
		return ok && live == nil
	}
	since, _ := c.unwantedSince.LoadOrStore(a.UID, p.Now)
	if !managed(node) || slices.ContainsFunc(node.Status.VolumesAttached, func(listed corev1.AttachedVolume) bool { return listed.Name == uniqueName(v) }) {
		return false
	}
	if !slices.Contains(node.Status.VolumesInUse, uniqueName(v)) {
		return true
	}
	lost := workload.OutOfService(node) || c.force && workload.NodeReadiness(node) != corev1.ConditionTrue && p.Due(since.(time.Time).Add(unmountTimeout))
	return lost && p.Current(node) // one that is back would lose a disk that it writes to
}

func (c *controller) planNode(p *loop.Plan, node *corev1.Node) {
	if !managed(node) {
		return
	}
	next := *node
	next.Status.VolumesAttached = workload.Where(node.Status.VolumesAttached, func(v corev1.AttachedVolume) bool { return !strings.HasPrefix(string(v.Name), csiPrefix) })
	for _, a := range c.byNode.Get(node.Name) {
		if v := c.volumes.Get("", volumeOf(a)); a.Status.Attached && a.DeletionTimestamp == nil && c.wanted(c.twins(v), node.Name) {
			next.Status.VolumesAttached = append(next.Status.VolumesAttached, corev1.AttachedVolume{Name: uniqueName(v)})
		}
	}
	p.Patch(node, &next, "status")
}
