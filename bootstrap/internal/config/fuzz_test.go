package config

import (
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// Settings that pass for init give the addresses that it needs, and the file that it keeps of them can be read again.
func FuzzInitFile(f *testing.F) {
	const start = "apiVersion: " + APIVersion + "\nkind: InitConfiguration\nlocalAPIEndpoint: {advertiseAddress: 10.0.0.1}\nnodeRegistration: {name: a}\n---\n"
	const cluster = start + "apiVersion: " + APIVersion + "\nkind: ClusterConfiguration\n"
	f.Add(cluster + "networking: {serviceSubnet: 'fd00::/112,10.96.0.0/28', podSubnet: 'fd01::/48,10.244.0.0/16'}\napiServer: {extraArgs: [{name: v, value: '2'}]}\n")
	f.Add(cluster + "controlPlaneEndpoint: a:1\netcd: {external: {endpoints: ['https://a:2379']}}\n")
	f.Add(cluster + "etcd: {local: null}\n")
	f.Add(start + "apiVersion: " + KubeletAPIVersion + "\nkind: KubeletConfiguration\nmaxPods: 7\n")
	f.Fuzz(func(t *testing.T, text string) {
		load := func(text []byte) (*Settings, error) {
			path, settings := filepath.Join(t.TempDir(), "init.yaml"), Default()
			if err := os.WriteFile(path, text, 0o600); err != nil {
				t.Fatal(err)
			}
			if _, err := settings.Load(path); err != nil {
				return nil, err
			}
			return settings, settings.ValidateInit()
		}
		settings, err := load([]byte(text))
		if err != nil {
			return
		}
		if n := settings.Cluster.Networking; !n.APIAddress().IsValid() || !n.DNSAddress().IsValid() {
			t.Errorf("it takes %+v", n)
		}
		kept, err := settings.InitFile()
		if err == nil {
			_, err = load(kept)
		}
		if err != nil {
			t.Errorf("%v, in:\n%s", err, kept)
		}
	})
}

// Ranges that pass hold the addresses of the API and of DNS, and no pod's.
func FuzzRanges(f *testing.F) {
	f.Add("10.96.0.0/28,fd00::/112", "fd01::/48,10.244.0.0/16", "192.0.2.1-192.0.2.9")
	f.Add("10.96.0.15/28", "10.96.0.0/12", "192.0.2.0/27")
	f.Add("255.255.255.255/28", "", "fd00::1-10.0.0.1")
	f.Fuzz(func(t *testing.T, services, pods, pool string) {
		var p, ofPool problems
		if ofPool.pool([]string{pool}); len(ofPool) == 0 && strings.ContainsAny(pool, ", ") && !strings.Contains(pool, "%") {
			t.Errorf("it takes %q for one range", pool)
		}
		n := Networking{ServiceSubnet: services, PodSubnet: pods}
		if p.networks(n); len(p) > 0 {
			return
		}
		for _, address := range []netip.Addr{n.APIAddress(), n.DNSAddress()} {
			holds := func(r netip.Prefix) bool { return r.Contains(address) }
			if !holds(p.subnets("", services)[0]) || slices.ContainsFunc(p.subnets("", pods), holds) {
				t.Errorf("it gives out %v", address)
			}
		}
	})
}
