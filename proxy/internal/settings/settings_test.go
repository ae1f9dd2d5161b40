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

func TestTheIPVSModeHasItsOwnPeriodAndMasqueradesLikeIptables(t *testing.T) {
	s, warnings, err := load(t, config(t, "mode: ipvs\niptables: {masqueradeAll: true, syncPeriod: 1h}\n"+
		"ipvs: {scheduler: lc, syncPeriod: 5s, strictARP: true, tcpTimeout: 1m, excludeCIDRs: [10.9.0.0/16]}\n"))
	if o := s.IPVS; err != nil || len(warnings) > 0 || s.Mode != IPVS || !s.MasqueradeAll || s.SyncPeriod != 5*time.Second ||
		o.Scheduler != "lc" || !o.StrictARP || o.TCPTimeout != time.Minute || len(o.Exclude) != 1 {
		t.Errorf("got %+v, %v, %v", s, warnings, err)
	}
}

func TestWhatHasNoEffectIsNamed(t *testing.T) {
	_, warnings, err := load(t, "--masquerade-all", config(t, "portRange: 1-9\nclusterCidr: 10.0.0.0/8\niptables: {localhostNodePorts: true}\n"))
	for _, want := range []string{"--masquerade-all", "portRange", "clusterCidr", "localhostNodePorts"} {
		if said := fmt.Sprint(errors.Join(warnings...)); err != nil || !strings.Contains(said, want) {
			t.Errorf("got %v and %q, want a warning about %s", err, said, want)
		}
	}
}

func TestBadSettingsAreRefusedWithTheirPlace(t *testing.T) {
	for arg, want := range map[string]string{
		config(t, "mode: userspace"):                               "proxy.yaml:3",
		config(t, "ipvs: {excludeCIDRs: [10.0.0.1]}"):              "ipvs.excludeCIDRs",
		"--ipvs-udp-timeout=10ms":                                  "a second or more",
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
