//go:build faults

package faults

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

// The kubelet and the proxy are stopped meanwhile, or they would clear up what is planted.
func TestTheChecksOfHostsCatchWhatIsPlanted(t *testing.T) {
	s := newSite(t)
	harness.Must(t, s.allocationsAreExact(t.Context()))
	const host, uid = "w1", "00000000-0000-0000-0000-000000000000"
	thawKubelet, thawProxy := freeze(host, "kubelet").begin(s, t), freeze(host, "proxy").begin(s, t)
	volume := "/var/lib/kubelet/pods/" + uid + "/volumes/kubernetes.io~empty-dir/left"
	s.Exec(t, host, "sh", "-ec", fmt.Sprintf(`mkdir -p %[1]s; mount -t tmpfs left %[1]s
		for group in /sys/fs/cgroup/kubepods /sys/fs/cgroup/pids/kubepods; do [ ! -d $group ] || mkdir $group/besteffort/pod%[2]s; done
		nft add set ip kube-proxy left '{ type ipv4_addr; elements = { 10.96.0.250 }; }'`, volume, uid))
	harness.Must(t, os.WriteFile(s.OnDisk(host, "/var/lib/cni/networks/kermo/10.244.200.1"), nil, 0o600))
	found := fmt.Sprint(s.unsettled(t))
	thawKubelet()
	thawProxy()
	for _, want := range []string{"keeps the volume", "keeps a mount", "keeps a cgroup", "keeps rules for [10.96.0.250]", "10.244.200.1"} {
		if !strings.Contains(found, want) {
			t.Errorf("nothing says %q: %s", want, found)
		}
	}

	_, err := s.client.NetworkingV1().IPAddresses().Create(t.Context(), &networkingv1.IPAddress{
		ObjectMeta: metav1.ObjectMeta{Name: "10.96.0.250"},
		Spec:       networkingv1.IPAddressSpec{ParentRef: &networkingv1.ParentReference{Resource: "services", Namespace: "default", Name: "gone"}},
	}, metav1.CreateOptions{})
	harness.Must(t, err)
	if found := fmt.Sprint(s.allocationsAreExact(t.Context())); !strings.Contains(found, "10.96.0.250") {
		t.Errorf("an address without a Service gives %s", found)
	}

	s.Kubectl(t, "run", "twin", "--image="+localcluster.DemoImage, "--env=MEMBER=db-0", "--", "sleep")
	harness.Eventually(t, "the twin is found", func() error {
		var twins record[string]
		if lookForTwins(&twins); len(twins.all()) == 0 {
			return errors.New("there is none")
		}
		return nil
	})
}
