package volumes

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

const driver = "csi.example.com"

func key(name string) types.NamespacedName { return types.NamespacedName{Name: name} }

func nodeIn(zone string) *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-" + zone, Labels: map[string]string{corev1.LabelTopologyZone: zone}}}
}

type fixture struct {
	*Catalog
	t *testing.T
}

func newFixture(t *testing.T, provisioner string) fixture {
	c := NewCatalog()
	c.Classes[key("class")] = &storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{Name: "class"}, Provisioner: provisioner, VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer),
	}
	return fixture{c, t}
}

func (f fixture) claim(name, size string) *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: name}}
	claim.Spec.StorageClassName, claim.Spec.Resources.Requests = new("class"), corev1.ResourceList{"storage": resource.MustParse(size)}
	f.Claims[key(name)] = claim
	return claim
}

func (f fixture) volume(name, size string) *corev1.PersistentVolume {
	v := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: corev1.PersistentVolumeStatus{Phase: corev1.VolumeAvailable}}
	v.Spec.StorageClassName, v.Spec.Capacity = "class", corev1.ResourceList{"storage": resource.MustParse(size)}
	v.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: driver, VolumeHandle: name}
	f.Volumes[key(name)] = v
	return v
}

func (f fixture) bound(name string) *corev1.PersistentVolume {
	claim := f.claim(name, "1Gi")
	claim.Spec.VolumeName, claim.Annotations = name, map[string]string{BindCompleted: "yes"}
	return f.volume(name, "1Gi")
}

func refs(names ...string) (claims []Claim) {
	for _, name := range names {
		claims = append(claims, Claim{NamespacedName: key(name)})
	}
	return claims
}

func (f fixture) request(names ...string) *Request {
	r, err := f.Request(refs(names...), true)
	if err != nil {
		f.t.Fatal(err)
	}
	return r
}

// want checks an obstacle's detail; empty means that there must be none.
func (f fixture) want(o *Obstacle, detail string) {
	f.t.Helper()
	if (o == nil) != (detail == "") || o != nil && !strings.Contains(o.Detail, detail) {
		f.t.Errorf("the obstacle is %v, not %q", o, detail)
	}
}

func TestAVolumeIsPlannedForOneClaimAtATime(t *testing.T) {
	f := newFixture(t, noProvisioner)
	f.volume("small", "2Gi")
	f.volume("large", "9Gi")
	f.claim("a", "5Gi")
	f.claim("b", "1Gi")
	f.claim("c", "1Gi")
	plan, _ := f.request("a", "b").Bind(nodeIn("a"))
	if len(plan) != 2 || plan[0].Volume != "small" || plan[1].Volume != "large" {
		t.Fatalf("the plan is %v", plan)
	}
	f.Reserve(plan)
	_, o := f.request("c").Bind(nodeIn("a"))
	f.want(o, "no free volume")
	if again, _ := f.request("a").Bind(nodeIn("a")); !slices.Equal(again, plan[1:]) {
		t.Errorf("a second pod of the claim plans %v", again)
	}
	f.Release(plan)
	_, o = f.request("c").Bind(nodeIn("a"))
	f.want(o, "")
}

func TestProvisioningNeedsCapacityAndSticksToItsNode(t *testing.T) {
	f := newFixture(t, driver)
	f.claim("data", "5Gi")
	f.Drivers[key(driver)] = &storagev1.CSIDriver{Spec: storagev1.CSIDriverSpec{StorageCapacity: new(true)}}
	for zone, size := range map[string]string{"a": "1Gi", "b": "5Gi", "c": "5Gi"} {
		f.Capacities[key(zone)] = &storagev1.CSIStorageCapacity{
			StorageClassName: "class", Capacity: new(resource.MustParse(size)), NodeTopology: &metav1.LabelSelector{MatchLabels: nodeIn(zone).Labels},
		}
	}
	_, o := f.request("data").Bind(nodeIn("a"))
	f.want(o, "no room")
	plan, o := f.request("data").Bind(nodeIn("b"))
	f.want(o, "")
	f.Reserve(plan)
	_, o = f.request("data").Bind(nodeIn("c"))
	f.want(o, "provisioned for node node-b")
}

func TestAttachLimitsCountEachDeviceOnce(t *testing.T) {
	f := newFixture(t, driver)
	f.bound("used")
	f.bound("new")
	f.volume("lingering", "1Gi")
	f.CSINodes[key("n")] = &storagev1.CSINode{Spec: storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{
		{Name: driver, Allocatable: &storagev1.VolumeNodeResources{Count: new(int32(2))}},
	}}}
	inUse := slices.Values(refs("used", "used"))
	f.want(f.request("new", "used").Attachable("n", inUse), "")
	f.SetAttachment("x", &storagev1.VolumeAttachment{Spec: storagev1.VolumeAttachmentSpec{
		NodeName: "n", Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: new("lingering")},
	}})
	f.want(f.request("new").Attachable("n", inUse), "2 of 2 are attached")
	f.want(f.request("used").Attachable("n", inUse), "")
	f.SetAttachment("x", nil)
	f.want(f.request("new").Attachable("n", inUse), "")
}

func TestZonesAndExclusiveUseConfineABoundVolume(t *testing.T) {
	f := newFixture(t, driver)
	f.bound("data").Labels = map[string]string{corev1.LabelFailureDomainBetaZone: "a__b"}
	f.Claims[key("data")].Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOncePod}
	r := f.request("data")
	f.want(r.InZone(nodeIn("b")), "")
	f.want(r.InZone(&corev1.Node{}), "")
	f.want(r.InZone(nodeIn("c")), `the node has "c"`)
	f.want(r.Exclusive(nil), "")
	f.want(r.Exclusive(map[types.NamespacedName]int{key("data"): 1}), "another pod uses it")
}

func TestOnlyReadersShareADisk(t *testing.T) {
	f := newFixture(t, driver)
	disks := func(readOnly bool) []Disk {
		source := corev1.VolumeSource{ISCSI: &corev1.ISCSIVolumeSource{IQN: "iqn.1", ReadOnly: readOnly}}
		_, disks := Of(&corev1.Pod{Spec: corev1.PodSpec{Volumes: []corev1.Volume{{VolumeSource: source}}}})
		return disks
	}
	f.want(Clash(disks(true), disks(true)), "")
	f.want(Clash(disks(true), disks(false)), "iqn.1")
}

func TestAClaimThatCannotBeUsedSaysWhy(t *testing.T) {
	f := newFixture(t, driver)
	f.claim("immediate", "1Gi").Spec.StorageClassName = nil
	f.claim("leaving", "1Gi").DeletionTimestamp = new(metav1.Now())
	f.claim("foreign", "1Gi")
	for want, claim := range map[string]Claim{
		"not found": refs("absent")[0], "unbound immediate": refs("immediate")[0], "being deleted": refs("leaving")[0],
		"does not own it": {NamespacedName: key("foreign"), Owner: "pod"},
	} {
		if _, err := f.Request([]Claim{claim}, true); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v gives %v", claim, err)
		}
	}
}
