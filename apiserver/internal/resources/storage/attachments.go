package storage

import (
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/resources/volumes"
	"kermo.dev/apiserver/internal/rest"
)

type attachment = storagev1.VolumeAttachment

// Attachments declares the wishes to have a volume attached to a node.
var Attachments = rest.Resource[attachment]{
	Names:  declare.ClusterWide(v1, "volumeattachments"),
	Policy: rest.Policy{ReturnDeleted: true, RequireResourceVersion: true},
	Default: func(a *attachment) {
		if spec := a.Spec.Source.InlineVolumeSpec; spec != nil {
			volumes.DefaultPersistentSource(&spec.PersistentVolumeSource)
		}
	},
	Validate: declare.Rules[attachment]{
		Always: checkAttachment,
		OnCreate: func(f check.Field, a *attachment) {
			f.At("spec.attacher").DriverName(a.Spec.Attacher)
			f.At("spec.source.persistentVolumeName").NilOr(a.Spec.Source.PersistentVolumeName, check.Subdomain)
		},
		OnUpdate: func(f check.Field, a, old *attachment) { check.Immutable(f.At("spec"), a.Spec, old.Spec) },
	}.Validate,
	Status: &rest.Part[*attachment]{
		Prepare: func(c *rest.Call, a, old *attachment) {
			declare.KeepMetadata(c, a, old)
			attachmentGates.Drop(c, a, old)
		},
		Validate: declare.Always(func(f check.Field, a *attachment) {
			f.At("status.attachmentMetadata").MaxBytes(sizeOf(a.Status.AttachmentMetadata), 256<<10)
			f.At("status.attachError.message").MaxBytes(len(ptr.Deref(a.Status.AttachError, storagev1.VolumeError{}).Message), 1024)
			f.At("status.detachError.message").MaxBytes(len(ptr.Deref(a.Status.DetachError, storagev1.VolumeError{}).Message), 1024)
		}),
		Ignored: [][]string{{"spec"}, {"metadata"}},
	},
	Columns: column.Table(
		column.AsName(column.Text("Attacher", "The driver that attaches it.", func(a *attachment) string { return a.Spec.Attacher })),
		column.Text("PV", "The volume.", func(a *attachment) string { return ptr.Deref(a.Spec.Source.PersistentVolumeName, "") }),
		column.Text("Node", "The node.", func(a *attachment) string { return a.Spec.NodeName }),
		column.Flag("Attached", "Whether it is attached.", func(a *attachment) bool { return a.Status.Attached }),
	),
}

var attachmentGates = gate.Off[attachment]{{Name: "MutableCSINodeAllocatableCount", Fields: "errorCode", Sweep: func(s *gate.Sweep, a *attachment) {
	for _, failure := range [...]*storagev1.VolumeError{a.Status.AttachError, a.Status.DetachError} {
		if failure != nil {
			gate.Value(s, &failure.ErrorCode)
		}
	}
}}}

func checkAttachment(f check.Field, a *attachment) {
	f = f.At("spec")
	f.At("attacher").Need(a.Spec.Attacher)
	f.At("nodeName").Is(a.Spec.NodeName, check.Subdomain)
	f, source := f.At("source"), a.Spec.Source
	switch {
	case source.PersistentVolumeName != nil:
		f.ForbidIf(source.InlineVolumeSpec != nil, "takes persistentVolumeName or inlineVolumeSpec, not both")
		f.At("persistentVolumeName").NeedIf(*source.PersistentVolumeName == "" && source.InlineVolumeSpec == nil)
	case source.InlineVolumeSpec != nil:
		volumes.InlineSpec(f.At("inlineVolumeSpec"), source.InlineVolumeSpec)
	default:
		f.Required("needs persistentVolumeName or inlineVolumeSpec")
	}
}

type capacity = storagev1.CSIStorageCapacity

// Capacities declares how much room a driver has left in a part of the cluster.
var Capacities = rest.Resource[capacity]{
	Names:  declare.Namespaced(v1, "csistoragecapacities"),
	Policy: rest.Policy{RequireResourceVersion: true},
	Validate: declare.Rules[capacity]{
		Always: func(f check.Field, c *capacity) {
			f.At("nodeTopology").Selector(c.NodeTopology)
			f.At("storageClassName").Is(c.StorageClassName, check.Subdomain)
			if c.Capacity != nil {
				f.At("capacity").NonNegativeQuantity(*c.Capacity)
			}
		},
		OnUpdate: func(f check.Field, c, old *capacity) {
			check.Immutable(f.At("nodeTopology"), c.NodeTopology, old.NodeTopology)
			check.Immutable(f.At("storageClassName"), c.StorageClassName, old.StorageClassName)
		},
	}.Validate,
}
