package node

import (
	"cmp"
	"context"
	"maps"
	"net"
	"runtime"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/machine"
)

// initial holds what the kubelet sets only when it creates the object.
func (n *Node) initial() *corev1.Node {
	c := n.Config
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: c.NodeName, Labels: maps.Clone(c.NodeLabels)},
		Spec:       corev1.NodeSpec{ProviderID: c.ProviderID, Taints: slices.Clone(c.RegisterWithTaints)},
	}
	if c.CloudProvider != "" {
		node.Spec.Taints = append(node.Spec.Taints, corev1.Taint{Key: "node.cloudprovider.kubernetes.io/uninitialized", Value: "true", Effect: corev1.TaintEffectNoSchedule})
	}
	return node
}

// describe brings the kubelet's part of the object up to date, and leaves the rest alone.
func (n *Node) describe(ctx context.Context, node *corev1.Node, now metav1.Time) {
	for key, value := range map[string]string{
		corev1.LabelHostname: n.Config.NodeName, corev1.LabelOSStable: runtime.GOOS, corev1.LabelArchStable: runtime.GOARCH,
		"beta.kubernetes.io/os": runtime.GOOS, "beta.kubernetes.io/arch": runtime.GOARCH,
	} {
		if _, set := node.Labels[key]; !set {
			metav1.SetMetaDataLabel(&node.ObjectMeta, key, value)
		}
	}
	metav1.SetMetaDataAnnotation(&node.ObjectMeta, "volumes.kubernetes.io/controller-managed-attach-detach", "true")
	s := &node.Status
	n.findIPs()
	ips := *n.ips.Load()
	if n.Config.CloudProvider != "" && len(n.Config.NodeIPs) > 0 {
		metav1.SetMetaDataAnnotation(&node.ObjectMeta, "alpha.kubernetes.io/provided-node-ip", strings.Join(ips, ","))
	}
	if n.Config.CloudProvider == "" || len(s.Addresses) == 0 {
		s.Addresses = nil
		for _, ip := range ips {
			s.Addresses = append(s.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: ip})
		}
		s.Addresses = append(s.Addresses, corev1.NodeAddress{Type: corev1.NodeHostName, Address: n.Config.NodeName})
	}
	s.NodeInfo, s.DaemonEndpoints.KubeletEndpoint.Port = n.info, n.Config.Port

	// Extended resources that someone patched into the capacity are allocatable in full.
	extended := corev1.ResourceList{}
	for name, amount := range s.Capacity {
		if strings.Contains(string(name), "/") {
			extended[name] = amount
		}
	}
	s.Capacity, s.Allocatable = maps.Clone(n.Capacity), maps.Clone(n.Allocatable)
	maps.Copy(s.Capacity, extended)
	maps.Copy(s.Allocatable, extended)

	health := n.Health.Report()
	s.RuntimeHandlers = nil
	for _, h := range health.Handlers {
		s.RuntimeHandlers = append(s.RuntimeHandlers, corev1.NodeRuntimeHandler{Name: h.Name, Features: &corev1.NodeRuntimeHandlerFeatures{
			RecursiveReadOnlyMounts: ptr.To(h.GetFeatures().GetRecursiveReadOnlyMounts()), UserNamespaces: ptr.To(false),
		}})
	}
	slices.SortFunc(s.RuntimeHandlers, func(a, b corev1.NodeRuntimeHandler) int { return cmp.Compare(a.Name, b.Name) })
	s.Features = &corev1.NodeFeatures{SupplementalGroupsPolicy: ptr.To(health.Features.GetSupplementalGroupsPolicy())}
	if images, ok := n.images(ctx); ok {
		s.Images = images
	}
	for _, contribute := range n.Contributors {
		contribute(node)
	}

	ready := corev1.NodeCondition{Type: corev1.NodeReady, Status: corev1.ConditionFalse, Reason: "KubeletNotReady"}
	switch {
	case n.ShuttingDown():
		ready.Message = shuttingDown
	case health.Runtime != "":
		ready.Message = "the container runtime is not ready: " + health.Runtime
	case health.Network != "":
		ready.Message = "the pod network is not ready: " + health.Network
	case len(ips) == 0:
		ready.Message = "the node has no address; set --node-ip"
	default:
		ready.Status, ready.Reason, ready.Message = corev1.ConditionTrue, "KubeletReady", "the kubelet can run pods"
	}
	SetCondition(node, ready, now)
}

// SetCondition sets a condition, and its times if its status changes.
func SetCondition(node *corev1.Node, c corev1.NodeCondition, now metav1.Time) {
	c.LastHeartbeatTime, c.LastTransitionTime = now, now
	i := slices.IndexFunc(node.Status.Conditions, func(have corev1.NodeCondition) bool { return have.Type == c.Type })
	if i < 0 {
		node.Status.Conditions = append(node.Status.Conditions, c)
		return
	}
	if have := node.Status.Conditions[i]; have.Status == c.Status {
		c.LastHeartbeatTime, c.LastTransitionTime = have.LastHeartbeatTime, have.LastTransitionTime
	}
	node.Status.Conditions[i] = c
}

func ownCondition(kind corev1.NodeConditionType) bool {
	return slices.Contains([]corev1.NodeConditionType{corev1.NodeReady, corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure}, kind)
}

// announce records an event for each of the kubelet's conditions that has changed.
func (n *Node) announce(before, after *corev1.Node) {
	for _, c := range after.Status.Conditions {
		same := func(old corev1.NodeCondition) bool { return old.Type == c.Type && old.Status == c.Status }
		if ownCondition(c.Type) && !slices.ContainsFunc(before.Status.Conditions, same) {
			n.Events.Normal("Node"+strings.TrimPrefix(c.Reason, "Kubelet"), "%s is now %s: %s", c.Type, c.Status, c.Message)
			n.Log.Info("node condition changed", zap.String(string(c.Type), string(c.Status)), zap.String("message", c.Message))
		}
	}
}

// images lists the largest images, which the scheduler prefers nodes for.
func (n *Node) images(ctx context.Context) (images []corev1.ContainerImage, ok bool) {
	const namesEach = 5
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	reply, err := n.Runtime.Images.ListImages(ctx, &runtimeapi.ListImagesRequest{})
	if err != nil {
		return nil, false
	}
	slices.SortFunc(reply.Images, func(a, b *runtimeapi.Image) int { return cmp.Or(cmp.Compare(b.Size, a.Size), cmp.Compare(a.Id, b.Id)) })
	for _, image := range reply.Images {
		if limit := int(*n.Config.NodeStatusMaxImages); len(images) == limit {
			break
		}
		names := slices.Concat(slices.Sorted(slices.Values(image.RepoDigests)), slices.Sorted(slices.Values(image.RepoTags)))
		images = append(images, corev1.ContainerImage{Names: names[:min(len(names), namesEach)], SizeBytes: int64(image.Size)})
	}
	return images, true
}

// findIPs keeps the last addresses while a link is down.
func (n *Node) findIPs() {
	given := n.Config.NodeIPs
	if len(given) == 0 || given[0].IsUnspecified() {
		var prefer net.IP
		if len(given) > 0 {
			prefer = given[0]
		}
		ip, err := machine.FindIP(prefer)
		if err != nil {
			return
		}
		given = []net.IP{ip}
	}
	var ips []string
	for _, ip := range given {
		ips = append(ips, ip.String())
	}
	n.ips.Store(&ips)
}

// IPs returns the node's addresses, at most one of each family.
func (n *Node) IPs() []string {
	if node := n.Known(); node != nil && n.Config.CloudProvider != "" && len(n.Config.NodeIPs) == 0 {
		for _, a := range node.Status.Addresses {
			if a.Type == corev1.NodeInternalIP {
				return []string{a.Address}
			}
		}
	}
	if len(*n.ips.Load()) == 0 {
		n.findIPs()
	}
	return *n.ips.Load()
}

// Hosts returns the names and addresses by which the node is reached.
func (n *Node) Hosts() []string {
	hosts := append([]string{n.Config.NodeName}, n.IPs()...)
	if node := n.Known(); node != nil {
		for _, a := range node.Status.Addresses {
			hosts = append(hosts, a.Address)
		}
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}
