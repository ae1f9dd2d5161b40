package csi

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	authnv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/mounts"
	"kermo.dev/kubelet/internal/objects"
	"kermo.dev/staging/kube"
)

// recheck is how often a published volume is looked at again: a node may not watch claims.
const recheck = time.Minute

// use is one pod's use of one volume, with all that the driver is told.
type use struct {
	record
	pod        *corev1.Pod
	driver     *driver
	spec       storagev1.CSIDriverSpec
	access     corev1.PersistentVolumeAccessMode
	fsType     string
	flags      []string
	readOnly   bool
	attributes map[string]string
	attachment map[string]string
	staged     string
}

func (d *Drivers) begin(ctx context.Context, pod *corev1.Pod, r record) (*use, error) {
	found, err := d.driver(r.Driver)
	if err != nil {
		return nil, err
	}
	object, err := objects.Get[storagev1.CSIDriver](ctx, d.objects, pod, "", r.Driver, false)
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, err
	}
	r.Node, r.dir = d.node.Config.NodeName, d.dirs.Volume(pod.UID, "csi", r.Name)
	return &use{record: r, pod: pod, driver: found, spec: object.Spec, access: corev1.ReadWriteOnce}, nil
}

// PublishInline sets up a volume that is described in the pod itself. It returns the volume's
// path, and when to call again.
func (d *Drivers) PublishInline(ctx context.Context, pod *corev1.Pod, v *corev1.Volume, repeat bool) (path string, again time.Time, err error) {
	u, err := d.begin(ctx, pod, record{Name: v.Name, Driver: v.CSI.Driver, Handle: "csi-" + digest(string(pod.UID)+v.Name), Mode: ephemeral})
	if err != nil {
		return "", again, err
	}
	// A driver that has not opted in would let any pod name any of its volumes.
	if !slices.Contains(u.spec.VolumeLifecycleModes, storagev1.VolumeLifecycleEphemeral) {
		return "", again, fmt.Errorf("the CSIDriver %s does not list Ephemeral in its volumeLifecycleModes", u.Driver)
	}
	u.fsType, u.readOnly, u.attributes = ptr.Deref(v.CSI.FSType, ""), ptr.Deref(v.CSI.ReadOnly, false), v.CSI.VolumeAttributes
	var secret *corev1.SecretReference
	if ref := v.CSI.NodePublishSecretRef; ref != nil {
		secret = &corev1.SecretReference{Namespace: pod.Namespace, Name: ref.Name}
	}
	if ptr.Deref(u.spec.RequiresRepublish, false) {
		again = time.Now().Add(recheck)
	} else if repeat {
		return u.target(), again, nil
	}
	defer d.lock(u.record)()
	if err = u.save(); err == nil {
		err = d.publish(ctx, u, secret, repeat)
	}
	if err != nil {
		return "", again, err
	}
	return u.target(), again, nil
}

// Publish sets up a PersistentVolume for a pod, and grows its filesystem when the volume has grown.
func (d *Drivers) Publish(ctx context.Context, pod *corev1.Pod, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume, readOnly, repeat bool) (path string, again time.Time, err error) {
	source := pv.Spec.CSI
	u, err := d.begin(ctx, pod, record{Name: pv.Name, Driver: source.Driver, Handle: source.VolumeHandle, Mode: persistent})
	if err != nil {
		return "", again, err
	}
	u.fsType, u.flags, u.readOnly, u.attributes = source.FSType, pv.Spec.MountOptions, readOnly, source.VolumeAttributes
	if len(pv.Spec.AccessModes) > 0 {
		u.access = pv.Spec.AccessModes[0]
	}
	if u.driver.can[csiapi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME] {
		u.staged = d.staging(u.record)
	}
	if ptr.Deref(u.spec.AttachRequired, true) {
		u.AttachmentID = "csi-" + digest(u.Handle+u.Driver+u.Node)
	}
	defer d.lock(u.record)()
	if !repeat || ptr.Deref(u.spec.RequiresRepublish, false) {
		if err := d.stage(ctx, u, source.NodeStageSecretRef, repeat); err != nil {
			return "", again, err
		}
		if err := d.publish(ctx, u, source.NodePublishSecretRef, repeat); err != nil {
			return "", again, err
		}
	}
	return u.target(), time.Now().Add(recheck), d.expand(ctx, u, claim, pv)
}

func (d *Drivers) stage(ctx context.Context, u *use, secret *corev1.SecretReference, repeat bool) error {
	if err := u.save(); err != nil {
		return err
	}
	if err := d.awaitAttachment(ctx, u); err != nil || u.staged == "" || repeat {
		return err
	}
	secrets, err := d.secrets(ctx, u.pod, secret)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(u.staged, 0o750); err != nil {
		return err
	}
	if err := (record{Driver: u.Driver, Handle: u.Handle, dir: filepath.Dir(u.staged)}).save(); err != nil {
		return err
	}
	_, err = u.driver.NodeStageVolume(ctx, &csiapi.NodeStageVolumeRequest{
		VolumeId: u.Handle, StagingTargetPath: u.staged, VolumeCapability: u.capability(),
		PublishContext: u.attachment, VolumeContext: u.attributes, Secrets: secrets,
	})
	return err
}

// awaitAttachment returns once the Node says that the volume is in use, which keeps the controller
// from detaching it, and the volume is attached.
func (d *Drivers) awaitAttachment(ctx context.Context, u *use) error {
	if u.AttachmentID == "" {
		return nil
	}
	d.node.Update()
	for pause := 50 * time.Millisecond; ; pause *= 2 {
		n := d.node.Known()
		if n != nil && slices.Contains(n.Status.VolumesInUse, u.uniqueName()) &&
			slices.ContainsFunc(n.Status.VolumesAttached, func(v corev1.AttachedVolume) bool { return v.Name == u.uniqueName() }) {
			break
		}
		if pause > 5*time.Second || ctx.Err() != nil {
			return fmt.Errorf("it is not attached to the node yet; see the VolumeAttachment %s", u.AttachmentID)
		}
		time.Sleep(pause)
	}
	attachment, err := objects.Get[storagev1.VolumeAttachment](ctx, d.objects, u.pod, "", u.AttachmentID, false)
	if err == nil && (!attachment.Status.Attached || attachment.DeletionTimestamp != nil) {
		err = fmt.Errorf("the VolumeAttachment %s is not attached", u.AttachmentID)
	}
	u.attachment = attachment.Status.AttachmentMetadata
	return err
}

func (d *Drivers) publish(ctx context.Context, u *use, secret *corev1.SecretReference, repeat bool) error {
	secrets, err := d.secrets(ctx, u.pod, secret)
	if err != nil {
		return err
	}
	attributes, err := d.volumeContext(ctx, u)
	if err != nil {
		return err
	}
	_, err = u.driver.NodePublishVolume(ctx, &csiapi.NodePublishVolumeRequest{
		VolumeId: u.Handle, StagingTargetPath: u.staged, TargetPath: u.target(), VolumeCapability: u.capability(), Readonly: u.readOnly,
		PublishContext: u.attachment, VolumeContext: attributes, Secrets: secrets,
	})
	security := ptr.Deref(u.pod.Spec.SecurityContext, corev1.PodSecurityContext{})
	if err != nil || repeat || u.readOnly || security.FSGroup == nil || u.driver.can[csiapi.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP] {
		return err
	}
	exclusive := u.access == corev1.ReadWriteOnce || u.access == corev1.ReadWriteOncePod
	if policy := ptr.Deref(u.spec.FSGroupPolicy, ""); policy == storagev1.NoneFSGroupPolicy || policy != storagev1.FileFSGroupPolicy && (u.fsType == "" || !exclusive) {
		return nil
	}
	return mounts.GiveToGroup(u.target(), *security.FSGroup, ptr.Deref(security.FSGroupChangePolicy, "") == corev1.FSGroupChangeOnRootMismatch)
}

func (d *Drivers) volumeContext(ctx context.Context, u *use) (map[string]string, error) {
	const prefix = "csi.storage.k8s.io/"
	attributes := map[string]string{}
	maps.Copy(attributes, u.attributes)
	if ptr.Deref(u.spec.PodInfoOnMount, false) {
		attributes[prefix+"pod.name"], attributes[prefix+"pod.namespace"] = u.pod.Name, u.pod.Namespace
		attributes[prefix+"pod.uid"], attributes[prefix+"serviceAccount.name"] = string(u.pod.UID), u.pod.Spec.ServiceAccountName
		attributes[prefix+"ephemeral"] = strconv.FormatBool(u.Mode == ephemeral)
	}
	tokens := map[string]authnv1.TokenRequestStatus{}
	for _, request := range u.spec.TokenRequests {
		token, err := d.objects.Token(ctx, u.pod, request.Audience, request.ExpirationSeconds)
		if err != nil {
			return nil, err
		}
		tokens[request.Audience] = authnv1.TokenRequestStatus{Token: token.Value, ExpirationTimestamp: metav1.NewTime(token.Expires)}
	}
	if len(tokens) > 0 {
		text, _ := json.Marshal(tokens)
		attributes[prefix+"serviceAccount.tokens"] = string(text)
	}
	return attributes, nil
}

func (d *Drivers) secrets(ctx context.Context, pod *corev1.Pod, ref *corev1.SecretReference) (map[string]string, error) {
	if ref == nil {
		return nil, nil
	}
	secret, err := d.objects.Secret(ctx, pod, ref.Namespace, ref.Name, false)
	values := map[string]string{}
	for key, value := range secret.Data {
		values[key] = string(value)
	}
	return values, err
}

func (u *use) capability() *csiapi.VolumeCapability {
	modes := map[corev1.PersistentVolumeAccessMode]csiapi.VolumeCapability_AccessMode_Mode{
		corev1.ReadOnlyMany:  csiapi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY,
		corev1.ReadWriteMany: csiapi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER,
	}
	if u.driver.can[csiapi.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER] {
		modes[corev1.ReadWriteOnce] = csiapi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER
		modes[corev1.ReadWriteOncePod] = csiapi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
	}
	mount := &csiapi.VolumeCapability_MountVolume{FsType: u.fsType, MountFlags: u.flags}
	if s := u.pod.Spec.SecurityContext; s != nil && s.FSGroup != nil && u.driver.can[csiapi.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP] {
		mount.VolumeMountGroup = strconv.FormatInt(*s.FSGroup, 10)
	}
	return &csiapi.VolumeCapability{
		AccessType: &csiapi.VolumeCapability_Mount{Mount: mount},
		AccessMode: &csiapi.VolumeCapability_AccessMode{Mode: cmp.Or(modes[u.access], csiapi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER)},
	}
}

// expand does the node's part of a resize, once the controller has done its own.
func (d *Drivers) expand(ctx context.Context, u *use, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) error {
	size, stage := pv.Spec.Capacity.Storage(), claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage]
	waiting := stage == corev1.PersistentVolumeClaimNodeResizePending || stage == corev1.PersistentVolumeClaimNodeResizeInProgress ||
		slices.ContainsFunc(claim.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool {
			return c.Type == corev1.PersistentVolumeClaimFileSystemResizePending
		})
	if !waiting || u.readOnly || size.Cmp(*claim.Status.Capacity.Storage()) <= 0 {
		return nil
	}
	if u.driver.can[csiapi.NodeServiceCapability_RPC_EXPAND_VOLUME] {
		secrets, err := d.secrets(ctx, u.pod, pv.Spec.CSI.NodeExpandSecretRef)
		if err != nil {
			return err
		}
		if _, err := u.driver.NodeExpandVolume(ctx, &csiapi.NodeExpandVolumeRequest{
			VolumeId: u.Handle, VolumePath: u.target(), StagingTargetPath: u.staged, VolumeCapability: u.capability(),
			CapacityRange: &csiapi.CapacityRange{RequiredBytes: size.Value()}, Secrets: secrets,
		}); err != nil {
			return fmt.Errorf("expanding to %s: %w", size, err)
		}
	}
	others := slices.DeleteFunc(claim.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool {
		return c.Type == corev1.PersistentVolumeClaimFileSystemResizePending || c.Type == corev1.PersistentVolumeClaimResizing
	})
	conditions, _ := json.Marshal(others)
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q},"status":{"capacity":{"storage":%q},"conditions":%s,"allocatedResourceStatuses":null}}`,
		claim.ResourceVersion, size, conditions)
	_, err := kube.For[corev1.PersistentVolumeClaim](d.node.Conn).In(claim.Namespace).Patch(ctx, claim.Name, types.MergePatchType, patch, "status")
	return err
}
