// Package csi has CSI drivers stage, publish and expand volumes. What is in use is recorded on disk
// in upstream's vol_data.json files, before the driver is called, and nowhere else.
package csi

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
	"k8s.io/utils/keymutex"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/layout"
	"kermo.dev/kubelet/internal/node"
	"kermo.dev/kubelet/internal/objects"
	"kermo.dev/staging/kube"
)

const (
	callTimeout      = 2 * time.Minute
	nodeIDAnnotation = "csi.volume.kubernetes.io/nodeid"
)

// Drivers are the CSI drivers on this node.
type Drivers struct {
	log     *zap.Logger
	dirs    layout.Dirs
	node    *node.Node
	objects *objects.Store
	volumes keymutex.KeyMutex // one operation on a volume at a time, as CSI asks

	listing sync.Mutex // held while the CSINode is written
	mu      sync.Mutex
	drivers map[string]*driver
}

type driver struct {
	csiapi.NodeClient
	info *csiapi.NodeGetInfoResponse
	can  map[csiapi.NodeServiceCapability_RPC_Type]bool
}

// New returns a set without drivers.
func New(log *zap.Logger, dirs layout.Dirs, n *node.Node, store *objects.Store) *Drivers {
	return &Drivers{log: log, dirs: dirs, node: n, objects: store, volumes: keymutex.NewHashed(256), drivers: map[string]*driver{}}
}

func (d *Drivers) driver(name string) (*driver, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if found := d.drivers[name]; found != nil {
		return found, nil
	}
	return nil, fmt.Errorf("the CSI driver %s has not registered on this node", name)
}

// Register takes a driver into use until ctx ends.
func (d *Drivers) Register(ctx context.Context, plugin *registration.PluginInfo) error {
	conn, err := cri.Dial(plugin.Endpoint, callTimeout)
	if err != nil {
		return err
	}
	found := &driver{NodeClient: csiapi.NewNodeClient(conn), can: map[csiapi.NodeServiceCapability_RPC_Type]bool{}}
	var capabilities *csiapi.NodeGetCapabilitiesResponse
	if found.info, err = found.NodeGetInfo(ctx, &csiapi.NodeGetInfoRequest{}); err == nil {
		capabilities, err = found.NodeGetCapabilities(ctx, &csiapi.NodeGetCapabilitiesRequest{})
	}
	if err != nil {
		conn.Close()
		return fmt.Errorf("asking the CSI driver %s about the node: %w", plugin.Name, err)
	}
	for _, c := range capabilities.Capabilities {
		found.can[c.GetRpc().GetType()] = true
	}
	d.mu.Lock()
	d.drivers[plugin.Name] = found
	d.mu.Unlock()
	d.node.Update()
	go d.Announce(ctx)
	context.AfterFunc(ctx, func() {
		d.mu.Lock()
		if d.drivers[plugin.Name] == found {
			delete(d.drivers, plugin.Name)
		}
		d.mu.Unlock()
		conn.Close()
	})
	return nil
}

func (d *Drivers) snapshot() map[string]*driver {
	d.mu.Lock()
	defer d.mu.Unlock()
	return maps.Clone(d.drivers)
}

// Announce lists the drivers in the node's CSINode, trying until that is done or ctx ends. A
// driver that has gone stays listed, since it is most likely being restarted.
func (d *Drivers) Announce(ctx context.Context) {
	select {
	case <-ctx.Done():
		return
	case <-d.node.Registered:
	}
	for pause := time.Second; ; pause = min(2*pause, time.Minute) {
		err := d.writeCSINode(ctx)
		if err == nil || ctx.Err() != nil {
			return
		}
		d.log.Warn("cannot write the CSINode; trying again", zap.Error(err))
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
}

func (d *Drivers) writeCSINode(ctx context.Context) error {
	d.listing.Lock()
	defer d.listing.Unlock()
	client, owner := kube.For[storagev1.CSINode](d.node.Conn), d.node.Known()
	object, err := client.Get(ctx, owner.Name)
	if apierrors.IsNotFound(err) {
		object, err = client.Create(ctx, &storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{
			Name: owner.Name, OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: owner.Name, UID: owner.UID}},
		}})
	}
	if err != nil {
		return err
	}
	for name, found := range d.snapshot() {
		entry := storagev1.CSINodeDriver{
			Name: name, NodeID: found.info.NodeId, TopologyKeys: slices.Sorted(maps.Keys(found.info.GetAccessibleTopology().GetSegments())),
		}
		if limit := found.info.MaxVolumesPerNode; limit > 0 {
			entry.Allocatable = &storagev1.VolumeNodeResources{Count: ptr.To(int32(min(limit, math.MaxInt32)))}
		}
		if i := slices.IndexFunc(object.Spec.Drivers, func(e storagev1.CSINodeDriver) bool { return e.Name == name }); i >= 0 {
			if equality.Semantic.DeepEqual(object.Spec.Drivers[i], entry) {
				continue
			}
			// An entry cannot be changed, only removed and added again.
			object.Spec.Drivers = slices.Delete(object.Spec.Drivers, i, i+1)
			if object, err = client.Update(ctx, object); err != nil {
				return err
			}
		}
		object.Spec.Drivers = append(object.Spec.Drivers, entry)
		if object, err = client.Update(ctx, object); err != nil {
			return err
		}
	}
	return nil
}

// Describe adds the drivers' IDs and topology to the Node, and the volumes that must not be detached.
func (d *Drivers) Describe(n *corev1.Node) {
	ids := map[string]string{}
	_ = json.Unmarshal([]byte(n.Annotations[nodeIDAnnotation]), &ids) // what cannot be read is replaced
	for name, found := range d.snapshot() {
		ids[name] = found.info.NodeId
		for key, value := range found.info.GetAccessibleTopology().GetSegments() {
			metav1.SetMetaDataLabel(&n.ObjectMeta, key, value)
		}
	}
	if len(ids) > 0 {
		text, _ := json.Marshal(ids)
		metav1.SetMetaDataAnnotation(&n.ObjectMeta, nodeIDAnnotation, string(text))
	}
	n.Status.VolumesInUse = nil
	for _, r := range d.records("*") {
		if r.AttachmentID != "" && r.Mode == persistent {
			n.Status.VolumesInUse = append(n.Status.VolumesInUse, r.uniqueName())
		}
	}
	slices.Sort(n.Status.VolumesInUse)
	n.Status.VolumesInUse = slices.Compact(n.Status.VolumesInUse)
}
