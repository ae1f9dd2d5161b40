package settings

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
)

func load(t *testing.T, args ...string) (Settings, []error, error) {
	t.Helper()
	var f Flags
	fs := pflag.NewFlagSet("", pflag.ContinueOnError)
	f.Declare(fs)
	if err := fs.Parse(args); err != nil {
		t.Fatal(err)
	}
	return f.Load()
}

func config(t *testing.T, body string) string {
	path := filepath.Join(t.TempDir(), "proxy.yaml")
	if err := os.WriteFile(path, []byte("apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n"+body), 0o600); err != nil {
		t.Fatal(err)
	}
	return "--config=" + path
}

func TestKubeadmsFileGivesTheDefaultsWithoutAWarning(t *testing.T) {
	s, warnings, err := load(t, "--config=testdata/kubeadm.yaml", "--hostname-override=Node1")
	if err != nil || len(warnings) > 0 {
		t.Fatal(err, warnings)
	}
	if s.Mode != NFTables || s.NodeName != "node1" || s.Mark != 0x4000 || s.SyncPeriod != 30*time.Second || s.MinSyncPeriod != 0 ||
		s.NodePortsOnPrimary || s.HealthAddress != "0.0.0.0:10256" || s.Kubeconfig != "/var/lib/kube-proxy/kubeconfig.conf" {
		t.Errorf("got %+v", s)
	}
}

func TestFlagsReachTheNftablesMode(t *testing.T) {
	s, _, err := load(t, "--proxy-mode=nftables", "--masquerade-all", "--iptables-masquerade-bit=3", "--metrics-bind-address=::", "--healthz-bind-address=")
	if err != nil || !s.MasqueradeAll || s.Mark != 8 || !s.NodePortsOnPrimary || s.MetricsAddress != "[::]:10249" || s.HealthAddress != "" {
		t.Errorf("got %+v, %v", s, err)
	}
}

func TestWhatHasNoEffectIsNamed(t *testing.T) {
	_, warnings, err := load(t, "--masquerade-all", config(t, "ipvs: {scheduler: rr}\nclusterCidr: 10.0.0.0/8\niptables: {localhostNodePorts: true}\n"))
	for _, want := range []string{"--masquerade-all", "ipvs", "clusterCidr", "localhostNodePorts"} {
		if said := fmt.Sprint(errors.Join(warnings...)); err != nil || !strings.Contains(said, want) {
			t.Errorf("got %v and %q, want a warning about %s", err, said, want)
		}
	}
}

func TestBadSettingsAreRefusedWithTheirPlace(t *testing.T) {
	for arg, want := range map[string]string{
		config(t, "mode: ipvs"): "proxy.yaml:3",
		config(t, "mode: nftables\nnftables: {masqueradeBit: 32}"): "nftables.masqueradeBit",
		config(t, "clusterCIDR: 10.0.0.0/8,10.1.0.0/16"):           "two ranges of one address family",
		config(t, "nodePortAddresses: [primary, 10.0.0.0/8]"):      "standing alone",
		"--detect-local-mode=BridgeInterface":                      "--pod-bridge-interface",
		"--iptables-min-sync-period=1h":                            "--iptables-sync-period",
		"--metrics-bind-address=localhost":                         "not an IP address",
	} {
		if _, _, err := load(t, arg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", arg, err, want)
		}
	}
}
