// Package nodeinfo reads the network's facts from Node objects and settings, the same way for the proxy and netd.
package nodeinfo

import (
	"fmt"
	"net/netip"
	"os"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// Name returns this node's name as the kubelet derives it.
func Name(override string) (name string, err error) {
	if name = override; name == "" {
		if name, err = os.Hostname(); err != nil {
			return "", fmt.Errorf("reading the host's name (--hostname-override replaces it): %w", err)
		}
	}
	return strings.ToLower(strings.TrimSpace(name)), nil
}

// Addresses returns a node's main address and, on a dual-stack node, the first one of the other family.
func Addresses(node *corev1.Node) (found []netip.Addr) {
	for _, kind := range []corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP} {
		for _, a := range node.Status.Addresses {
			addr, err := netip.ParseAddr(a.Address)
			if a.Type == kind && err == nil && (len(found) == 0 || len(found) == 1 && found[0].Is4() != addr.Is4()) {
				found = append(found, addr)
			}
		}
	}
	return found
}

// PodRanges returns the ranges from which a node's pods get their addresses.
func PodRanges(node *corev1.Node) (found []netip.Prefix) {
	texts := node.Spec.PodCIDRs
	if len(texts) == 0 {
		texts = []string{node.Spec.PodCIDR}
	}
	for _, text := range texts {
		if prefix, err := netip.ParsePrefix(text); err == nil {
			found = append(found, prefix.Masked())
		}
	}
	return found
}

// ParseClusterCIDR reads one range, or one of each family with a comma between. Empty text has none.
func ParseClusterCIDR(text string) (ranges []netip.Prefix, err error) {
	if strings.TrimSpace(text) == "" {
		return nil, nil
	}
	for part := range strings.SplitSeq(text, ",") {
		prefix, err := netip.ParsePrefix(strings.TrimSpace(part))
		if err != nil {
			return nil, fmt.Errorf("%q is not an address range such as 10.244.0.0/16", part)
		}
		if OfFamily(ranges, prefix.Addr().Is6()).IsValid() {
			return nil, fmt.Errorf("%q has two ranges of one address family", text)
		}
		ranges = append(ranges, prefix.Masked())
	}
	return ranges, nil
}

// OfFamily returns the first range of a family, or an invalid one.
func OfFamily(ranges []netip.Prefix, ipv6 bool) netip.Prefix {
	for _, prefix := range ranges {
		if prefix.Addr().Is6() == ipv6 {
			return prefix
		}
	}
	return netip.Prefix{}
}
