package network

import (
	"fmt"
	"strings"
	"testing"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
)

// A netlink attribute holds 64 KiB. A longer list of elements must be split, and counted right when read back.
func TestThousandsOfEndpointsAllReachTheKernel(t *testing.T) {
	const slices, each = 4, 1000
	w := inMode(t, "nftables")
	n, s := w.nodes[0], w.service(t, nil)
	for i := range slices {
		slice := &discoveryv1.EndpointSlice{
			ObjectMeta:  metav1.ObjectMeta{GenerateName: s.Name + "-", Labels: map[string]string{discoveryv1.LabelServiceName: s.Name}},
			AddressType: discoveryv1.AddressTypeIPv4, Ports: []discoveryv1.EndpointPort{{Name: new("tcp"), Port: new(int32(serverPort))}},
		}
		for j := i * each; j < (i+1)*each; j++ {
			slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
				Addresses: []string{fmt.Sprintf("10.244.%d.%d", 100+j/200, 1+j%200)}, NodeName: new("elsewhere")})
		}
		_, err := w.api.DiscoveryV1().EndpointSlices("default").Create(t.Context(), slice, metav1.CreateOptions{})
		harness.Must(t, err)
	}
	complete := func(when string) {
		listing := n.run(t, "nft", "list", "map", "ip", "kube-proxy", fmt.Sprint("address-any-of-", slices*each))
		if got := strings.Count(listing, ": 10.244."); got != slices*each {
			t.Errorf("%s the kernel has %d endpoints of %d", when, got, slices*each)
		}
	}
	w.settle(t, n)
	complete("after the changes")
	n.proxy.Restart(t)
	complete("after a restart")

	n.run(t, "nft", "delete", "element", "ip", "kube-proxy", fmt.Sprint("address-any-of-", slices*each), "{ "+s.Spec.ClusterIPs[0]+" . tcp . 80 . 7 }")
	harness.Eventually(t, "the loss of one is noticed", func() error {
		if want := fmt.Sprintf("has %d elements in place of %d", slices*each-1, slices*each); !strings.Contains(n.proxy.Log(), want) {
			return fmt.Errorf("the log lacks %q", want)
		}
		return nil
	})
	w.settle(t, n)
	complete("after the repair")
}
