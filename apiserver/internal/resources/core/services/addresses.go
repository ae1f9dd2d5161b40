package services

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	netutils "k8s.io/utils/net"

	"kermo.dev/apiserver/internal/rest"
)

// managedByAllocator marks the IPAddresses that stand for cluster IPs.
const managedByAllocator = "ipallocator.k8s.io"

// spread yields each number below size once. Those below reserved, which people pick by hand, come last. The
// start is random, so that apiservers seldom go for the same one.
func spread(size, reserved uint64) iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		reserved = min(reserved, size)
		for _, band := range [...][2]uint64{{reserved, size - reserved}, {0, reserved}} {
			first, length := band[0], band[1]
			start := rand.Uint64N(max(length, 1))
			for i := range length {
				if !yield(first + (start+i)%length) {
					return
				}
			}
		}
	}
}

// usable leaves out a range's own address, and IPv4's broadcast address.
func usable(r netip.Prefix, ip netip.Addr) bool {
	return r.Contains(ip) && ip != r.Addr() && (ip.Is6() || r.Contains(ip.Next()))
}

// addressesOf yields the usable addresses of a range, or of its first 2^62.
func addressesOf(r netip.Prefix) iter.Seq[netip.Addr] {
	return func(yield func(netip.Addr) bool) {
		size := uint64(1) << min(r.Addr().BitLen()-r.Bits(), 62)
		for n := range spread(size, min(max(size/16, 16), 256)+1) {
			b := r.Addr().As16()
			binary.BigEndian.PutUint64(b[8:], binary.BigEndian.Uint64(b[8:])+n)
			if ip := netip.AddrFrom16(b).Unmap(); usable(r, ip) && !yield(ip) {
				return
			}
		}
	}
}

// ranges returns the ranges of a family that are open for new Services.
func (a *Allocator) ranges(ctx context.Context, family corev1.IPFamily) ([]netip.Prefix, error) {
	cidrs, err := rest.ClientFor[networkingv1.ServiceCIDR](a.registry).List(ctx, "", nil)
	var open []netip.Prefix
	for _, cidr := range cidrs {
		if cidr.DeletionTimestamp != nil || meta.IsStatusConditionFalse(cidr.Status.Conditions, networkingv1.ServiceCIDRConditionReady) {
			continue
		}
		for _, text := range cidr.Spec.CIDRs {
			if r, err := netip.ParsePrefix(text); err == nil && familyOf(r.Addr().String()) == family {
				open = append(open, r.Masked())
			}
		}
	}
	return open, err
}

// assignIPs takes an address for each of the Service's families, after the first few that it holds already.
func (a *Allocator) assignIPs(c *rest.Call, svc *corev1.Service, held int, taken *holdings) error {
	spec := &svc.Spec
	for i := held; i < len(spec.IPFamilies); i++ {
		ranges, err := a.ranges(c.Context, spec.IPFamilies[i])
		if err != nil {
			return err
		}
		if i < len(spec.ClusterIPs) {
			err = a.takeIP(c, svc, ranges, spec.ClusterIPs[i])
		} else {
			err = a.takeAnyIP(c, svc, ranges)
		}
		if err != nil {
			return err
		}
		taken.ips = append(taken.ips, spec.ClusterIPs[i])
	}
	if spec.ClusterIP == "" && len(spec.ClusterIPs) > 0 {
		spec.ClusterIP = spec.ClusterIPs[0]
	}
	return nil
}

func (a *Allocator) takeIP(c *rest.Call, svc *corev1.Service, ranges []netip.Prefix, text string) error {
	refuse := func(why string) error {
		return invalid(svc, field.Invalid(field.NewPath("spec", "clusterIPs"), svc.Spec.ClusterIPs, text+": "+why))
	}
	ip := parseIP(text)
	if !slices.ContainsFunc(ranges, func(r netip.Prefix) bool { return usable(r, ip) }) {
		// Installers read the cluster's range out of these words.
		return refuse(fmt.Sprintf("the provided IP is not in the valid range. The range of valid IPs is %s", joinRanges(ranges)))
	}
	err := a.record(c.Context, svc, ip, c.DryRun)
	if apierrors.IsAlreadyExists(err) {
		return refuse("provided IP is already allocated") // operators match on these words to retry
	}
	return err
}

func joinRanges(ranges []netip.Prefix) string {
	text := fmt.Sprint(ranges)
	return text[1 : len(text)-1]
}

func (a *Allocator) takeAnyIP(c *rest.Call, svc *corev1.Service, ranges []netip.Prefix) error {
	addresses := rest.ClientFor[networkingv1.IPAddress](a.registry)
	if err := addresses.CatchUp(c.Context); err != nil {
		return err
	}
	for _, r := range ranges {
		for ip := range addressesOf(r) {
			_, err := addresses.Cached(c.Context, "", ip.String())
			if apierrors.IsNotFound(err) {
				if err = a.record(c.Context, svc, ip, c.DryRun); err == nil {
					svc.Spec.ClusterIPs = append(svc.Spec.ClusterIPs, ip.String())
					return nil
				}
			}
			if err != nil && !apierrors.IsAlreadyExists(err) {
				return err
			}
		}
	}
	return apierrors.NewInternalError(errors.New("no cluster IP is free: the range is full; add a ServiceCIDR or delete a Service"))
}

func parseIP(text string) netip.Addr {
	ip, _ := netip.AddrFromSlice(netutils.ParseIPSloppy(text))
	return ip.Unmap()
}

func parentOf(svc *corev1.Service) networkingv1.ParentReference {
	return networkingv1.ParentReference{Resource: "services", Namespace: svc.Namespace, Name: svc.Name}
}

// record claims an address, or fails with AlreadyExists.
func (a *Allocator) record(ctx context.Context, svc *corev1.Service, ip netip.Addr, dryRun bool) error {
	_, err := rest.ClientFor[networkingv1.IPAddress](a.registry).Create(ctx, &networkingv1.IPAddress{
		ObjectMeta: metav1.ObjectMeta{Name: ip.String(), Labels: map[string]string{
			networkingv1.LabelIPAddressFamily: string(familyOf(ip.String())),
			networkingv1.LabelManagedBy:       managedByAllocator,
		}},
		Spec: networkingv1.IPAddressSpec{ParentRef: new(parentOf(svc))},
	}, rest.WriteOptions{DryRun: dryRun})
	return err
}

func (a *Allocator) releaseIP(ctx context.Context, svc *corev1.Service, ip string) error {
	address, err := rest.ClientFor[networkingv1.IPAddress](a.registry).Get(ctx, "", parseIP(ip).String())
	switch {
	case apierrors.IsNotFound(err):
		return nil
	case err != nil || *address.Spec.ParentRef != parentOf(svc):
		return err
	}
	return a.forget(ctx, address)
}

// forget deletes this very record, and no later one for the same address.
func (a *Allocator) forget(ctx context.Context, address *networkingv1.IPAddress) error {
	err := rest.ClientFor[networkingv1.IPAddress](a.registry).Delete(ctx, "", address.Name, *metav1.NewPreconditionDeleteOptions(string(address.UID)))
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return nil
	}
	return err
}
