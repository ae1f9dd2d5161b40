package kubelet

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	deviceapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

// serveOnNode serves gRPC on a socket below the node's /var/lib/kubelet.
func (s *scene) serveOnNode(socket string, register func(*grpc.Server)) {
	path := s.node.Path("lib/kubelet", socket)
	harness.Must(s, os.MkdirAll(filepath.Dir(path), 0o750))
	server, listener := grpc.NewServer(), made(net.Listen("unix", path))(s)
	register(server)
	go server.Serve(listener) //nolint:errcheck // it ends with Stop
	s.Cleanup(server.Stop)
}

// folderDriver is a CSI driver whose volumes are folders on the node's disk. It really mounts them.
type folderDriver struct {
	csiapi.UnimplementedNodeServer
	registration.UnimplementedRegistrationServer
	node *nodes.Node
	name string

	mu     sync.Mutex
	calls  []string
	refuse bool // to unpublish
}

func (s *scene) startDriver(spec string) *folderDriver {
	d := &folderDriver{node: s.node, name: s.namespace + ".example.test"}
	s.apply(fmt.Sprintf("apiVersion: storage.k8s.io/v1\nkind: CSIDriver\nmetadata: {name: %s}\nspec: %s", d.name, spec))
	s.serveOnNode("plugins_registry/"+s.namespace+".sock", func(server *grpc.Server) {
		csiapi.RegisterNodeServer(server, d)
		registration.RegisterRegistrationServer(server, d)
	})
	return d
}

func (d *folderDriver) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: d.name, SupportedVersions: []string{"1.0.0"}}, nil
}

func (d *folderDriver) NotifyRegistrationStatus(context.Context, *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	return &registration.RegistrationStatusResponse{}, nil
}

func (d *folderDriver) NodeGetInfo(context.Context, *csiapi.NodeGetInfoRequest) (*csiapi.NodeGetInfoResponse, error) {
	return &csiapi.NodeGetInfoResponse{NodeId: "host-7", AccessibleTopology: &csiapi.Topology{Segments: map[string]string{"example.test/rack": "r1"}}}, nil
}

func (d *folderDriver) NodeGetCapabilities(context.Context, *csiapi.NodeGetCapabilitiesRequest) (*csiapi.NodeGetCapabilitiesResponse, error) {
	var reply csiapi.NodeGetCapabilitiesResponse
	for _, can := range []csiapi.NodeServiceCapability_RPC_Type{csiapi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME, csiapi.NodeServiceCapability_RPC_EXPAND_VOLUME} {
		reply.Capabilities = append(reply.Capabilities, &csiapi.NodeServiceCapability{Type: &csiapi.NodeServiceCapability_Rpc{Rpc: &csiapi.NodeServiceCapability_RPC{Type: can}}})
	}
	return &reply, nil
}

// do notes a call, and runs a shell script on the node for it.
func (d *folderDriver) do(call, script string, args ...string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.refuse && call == "unpublish" {
		d.calls = append(d.calls, "refused")
		return errors.New("the disk is busy")
	}
	d.calls = append(d.calls, call)
	if out, err := d.node.Command("sh", append([]string{"-ec", script, "driver"}, args...)...).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

func (d *folderDriver) history() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return strings.Join(d.calls, ", ")
}

func (d *folderDriver) setRefusing(refuse bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.refuse = refuse
}

const (
	bindScript   = `mkdir -p "$1" "$2"; mountpoint -q "$2" || mount --bind "$1" "$2"`
	unbindScript = `! mountpoint -q "$1" || umount "$1"`
)

func (d *folderDriver) NodeStageVolume(_ context.Context, r *csiapi.NodeStageVolumeRequest) (*csiapi.NodeStageVolumeResponse, error) {
	return &csiapi.NodeStageVolumeResponse{}, d.do("stage"+r.PublishContext["device"], bindScript, d.node.Path("disks", r.VolumeId), r.StagingTargetPath)
}

func (d *folderDriver) NodePublishVolume(_ context.Context, r *csiapi.NodePublishVolumeRequest) (*csiapi.NodePublishVolumeResponse, error) {
	call := "publish " + r.VolumeContext["csi.storage.k8s.io/pod.name"] + r.Secrets["password"]
	return &csiapi.NodePublishVolumeResponse{}, d.do(call, bindScript, cmp.Or(r.StagingTargetPath, d.node.Path("disks", r.VolumeContext["folder"])), r.TargetPath)
}

func (d *folderDriver) NodeExpandVolume(_ context.Context, r *csiapi.NodeExpandVolumeRequest) (*csiapi.NodeExpandVolumeResponse, error) {
	return &csiapi.NodeExpandVolumeResponse{}, d.do(fmt.Sprint("expand ", r.CapacityRange.RequiredBytes>>30), `mountpoint -q "$1"`, r.VolumePath)
}

func (d *folderDriver) NodeUnpublishVolume(_ context.Context, r *csiapi.NodeUnpublishVolumeRequest) (*csiapi.NodeUnpublishVolumeResponse, error) {
	return &csiapi.NodeUnpublishVolumeResponse{}, d.do("unpublish", unbindScript, r.TargetPath)
}

func (d *folderDriver) NodeUnstageVolume(_ context.Context, r *csiapi.NodeUnstageVolumeRequest) (*csiapi.NodeUnstageVolumeResponse, error) {
	return &csiapi.NodeUnstageVolumeResponse{}, d.do("unstage", unbindScript, r.StagingTargetPath)
}

func (s *scene) awaitCalls(d *folderDriver, suffix string) {
	s.Helper()
	harness.Eventually(s, "the driver's calls end in "+suffix, func() error {
		if calls := d.history(); !strings.HasSuffix(calls, suffix) {
			return fmt.Errorf("they are %s", calls)
		}
		return nil
	})
}

const claimUser = `{volumes: [{name: data, persistentVolumeClaim: {claimName: data}}], containers: [{volumeMounts: [{name: data, mountPath: /data}]}]}`

func TestCSIVolumeIsAttachedStagedPublishedExpandedAndReleased(t *testing.T) {
	s := onCommonNode(t)
	d := s.startDriver(`{attachRequired: true, podInfoOnMount: true}`)
	s.awaitNode("has the driver's topology", func(n *corev1.Node) bool { return n.Labels["example.test/rack"] == "r1" })
	harness.Eventually(t, "the CSINode lists the driver", func() error {
		object, err := s.client.StorageV1().CSINodes().Get(t.Context(), s.node.Name, metav1.GetOptions{})
		if err == nil && !strings.Contains(fmt.Sprint(object.Spec.Drivers), d.name+" host-7") {
			err = fmt.Errorf("it lists %v", object.Spec.Drivers)
		}
		return err
	})
	s.claim("data", fmt.Sprintf("csi: {driver: %s, volumeHandle: disk1}", d.name))
	s.create("user", claimUser)

	// The test plays the attach controller and the driver's attacher.
	volume, unique := s.namespace+"-data", corev1.UniqueVolumeName("kubernetes.io/csi/"+d.name+"^disk1")
	s.awaitNode("says that the volume is in use", func(n *corev1.Node) bool { return slices.Contains(n.Status.VolumesInUse, unique) })
	equal(t, "the calls before the volume is attached", d.history(), "")
	attachment := fmt.Sprintf("csi-%x", sha256.Sum256([]byte("disk1"+d.name+s.node.Name)))
	s.apply(fmt.Sprintf("apiVersion: storage.k8s.io/v1\nkind: VolumeAttachment\nmetadata: {name: %s}\nspec: {attacher: %s, nodeName: %s, source: {persistentVolumeName: %s}}",
		attachment, d.name, s.node.Name, volume))
	s.patchStatus("volumeattachment", attachment, `{"attached":true,"attachmentMetadata":{"device":" vdb"}}`)
	s.patchStatus("node", s.node.Name, fmt.Sprintf(`{"volumesAttached":[{"name":%q,"devicePath":""}]}`, unique))
	s.await("user", "is ready", ready)
	equal(t, "the calls", d.history(), "stage vdb, publish user")
	s.kubectl("exec", "user", "--", "demo", "write", "/data/file", "kept")

	// And the resizer. A change to the pod spares the wait for the kubelet's next look.
	s.kubectl("patch", "pv", volume, "-p", `{"spec":{"capacity":{"storage":"2Gi"}}}`)
	s.patchStatus("pvc", "data", `{"allocatedResources":{"storage":"2Gi"},"allocatedResourceStatuses":{"storage":"NodeResizePending"},"conditions":[{"type":"FileSystemResizePending","status":"True"}]}`)
	s.kubectl("annotate", "pod", "user", "poke=1")
	harness.Eventually(t, "the claim has grown", func() error {
		claim, err := s.client.CoreV1().PersistentVolumeClaims(s.namespace).Get(t.Context(), "data", metav1.GetOptions{})
		if err == nil && (claim.Status.Capacity.Storage().String() != "2Gi" || len(claim.Status.Conditions) > 0) {
			err = fmt.Errorf("its status is %+v", claim.Status)
		}
		return err
	})
	s.contains("the calls", d.history(), "expand 2")

	s.delete("user")
	s.awaitCalls(d, "unpublish, unstage")
	s.awaitNode("has let go of the volume", func(n *corev1.Node) bool { return !slices.Contains(n.Status.VolumesInUse, unique) })
	s.awaitFile(s.node.Path("disks/disk1/file"), "kept")
}

func (s *scene) patchStatus(kind, name, status string) {
	s.Helper()
	s.kubectl("patch", kind, name, "--subresource=status", "--type=merge", "-p", `{"status":`+status+`}`)
}

func TestKubeletKilledWhileUnmountingFinishesLaterAndDeletesNoData(t *testing.T) {
	s := onOwnNode(t, harness.Default, "")
	d := s.startDriver(`{attachRequired: false, volumeLifecycleModes: [Ephemeral]}`)
	s.apply(settings)
	data := harness.WriteFile(t, s.node.Path("disks/inline/file"), "kept")
	s.run("user", fmt.Sprintf(`
volumes: [{name: data, csi: {driver: %s, volumeAttributes: {folder: inline}, nodePublishSecretRef: {name: login}}}]
containers: [{volumeMounts: [{name: data, mountPath: /data}]}]`, d.name))
	equal(t, "the calls", d.history(), "publish sesame")
	d.setRefusing(true)
	s.kubectl("delete", "pod", "user", "--force")
	s.awaitCalls(d, "refused")
	s.node.Kubelet.End(t, syscall.SIGKILL)
	d.setRefusing(false)
	s.node.Kubelet.Start(t)
	s.awaitCalls(d, "unpublish")
	s.awaitClean()
	s.awaitFile(data, "kept")
}

// dongles is a device plugin with two healthy devices and a broken one.
type dongles struct {
	deviceapi.UnimplementedDevicePluginServer
}

func (dongles) GetDevicePluginOptions(context.Context, *deviceapi.Empty) (*deviceapi.DevicePluginOptions, error) {
	return &deviceapi.DevicePluginOptions{}, nil
}

func (dongles) ListAndWatch(_ *deviceapi.Empty, stream deviceapi.DevicePlugin_ListAndWatchServer) error {
	err := stream.Send(&deviceapi.ListAndWatchResponse{Devices: []*deviceapi.Device{
		{ID: "a", Health: deviceapi.Unhealthy}, {ID: "b", Health: deviceapi.Healthy}, {ID: "c", Health: deviceapi.Healthy},
	}})
	<-stream.Context().Done()
	return err
}

func (dongles) Allocate(_ context.Context, r *deviceapi.AllocateRequest) (*deviceapi.AllocateResponse, error) {
	return &deviceapi.AllocateResponse{ContainerResponses: []*deviceapi.ContainerAllocateResponse{{
		Envs:    map[string]string{"DONGLE": strings.Join(r.ContainerRequests[0].DevicesIds, ""), "GRANTED": time.Now().String()},
		Devices: []*deviceapi.DeviceSpec{{HostPath: "/dev/null", ContainerPath: "/dev/dongle", Permissions: "rw"}},
	}}}, nil
}

const (
	dongle    = "example.test/dongle"
	oneDongle = `resources: {limits: {` + dongle + `: "1"}}`
)

// startDongles registers the plugin, as one must again after each start of the kubelet.
func (s *scene) startDongles() {
	s.Helper()
	s.awaitNode("is ready", nodeIs(corev1.NodeReady))
	socket := fmt.Sprintf("dongle%d.sock", harness.Port())
	s.serveOnNode("device-plugins/"+socket, func(server *grpc.Server) { deviceapi.RegisterDevicePluginServer(server, dongles{}) })
	conn := made(grpc.NewClient("unix://"+s.node.Path("lib/kubelet/device-plugins/kubelet.sock"), grpc.WithTransportCredentials(insecure.NewCredentials())))(s)
	defer conn.Close()
	made(deviceapi.NewRegistrationClient(conn).Register(s.Context(), &deviceapi.RegisterRequest{Version: deviceapi.Version, Endpoint: socket, ResourceName: dongle}))(s)
	s.awaitNode("offers two of three", func(n *corev1.Node) bool {
		return n.Status.Capacity.Name(dongle, "").Value() == 3 && n.Status.Allocatable.Name(dongle, "").Value() == 2
	})
}

func (s *scene) dongleOf(pod string) string {
	s.Helper()
	s.await(pod, "is ready", ready)
	return strings.TrimSpace(s.kubectl("exec", pod, "-c", "main", "--", "demo", "env", "DONGLE"))
}

func TestEachDeviceGoesToOnePod(t *testing.T) {
	s := onCommonNode(t)
	s.startDongles()
	s.create("one", `{initContainers: [{name: init, args: [write, /dev/dongle, hello], `+oneDongle+`}], containers: [{`+oneDongle+`}]}`)
	s.create("two", `containers: [{`+oneDongle+`}]`)
	ids := []string{s.dongleOf("one"), s.dongleOf("two")}
	slices.Sort(ids)
	equal(t, "the pods' devices", fmt.Sprint(ids), "[b c]")
	s.create("three", `containers: [{`+oneDongle+`}]`)
	s.await("three", "is refused", inPhase(corev1.PodFailed))
}
