package config

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func load(t *testing.T, settings string, args ...string) (*Config, []error, error) {
	t.Helper()
	file := filepath.Join(t.TempDir(), "config.yaml")
	if err := os.WriteFile(file, []byte("apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"+settings), 0o600); err != nil {
		t.Fatal(err)
	}
	c, flags := &Config{}, pflag.NewFlagSet("", pflag.ContinueOnError)
	c.AddFlags(flags)
	if err := flags.Parse(append(args, "--config="+file)); err != nil {
		t.Fatal(err)
	}
	warnings, err := c.Load()
	return c, warnings, err
}

func TestKubeadmsZerosMeanDefaultsAndCauseNoWarning(t *testing.T) {
	c, warnings, err := load(t, `
authentication: {anonymous: {enabled: false}, webhook: {cacheTTL: 0s, enabled: true}, x509: {clientCAFile: pki/ca.crt}}
containerRuntimeEndpoint: ""
cpuManagerReconcilePeriod: 0s
crashLoopBackOff: {}
httpCheckFrequency: 0s
logging: {flushFrequency: 0, options: {json: {infoBufferSize: "0"}, text: {infoBufferSize: "0"}}, verbosity: 0}
memorySwap: {}
nodeStatusUpdateFrequency: 0s
shutdownGracePeriod: 0s
syncFrequency: 0s`)
	if err != nil || len(warnings) > 0 {
		t.Fatal(err, warnings)
	}
	if c.NodeStatusUpdateFrequency.Duration != 10*time.Second || c.ContainerRuntimeEndpoint != "unix:///run/containerd/containerd.sock" {
		t.Errorf("got %v and %q", c.NodeStatusUpdateFrequency, c.ContainerRuntimeEndpoint)
	}
	if want := filepath.Join(filepath.Dir(c.file), "pki/ca.crt"); c.Authentication.X509.ClientCAFile != want {
		t.Errorf("the CA is at %s, want %s", c.Authentication.X509.ClientCAFile, want)
	}
}

func TestFlagsWinOverTheFile(t *testing.T) {
	c, _, err := load(t, "maxPods: 10\nfailSwapOn: true\nclusterDomain: kept\nkubeReserved: {memory: 1Gi}",
		"--max-pods=20", "--fail-swap-on=false", "--anonymous-auth", "--cluster-dns=10.0.0.1", "--cluster-dns=10.0.0.2",
		"--eviction-hard=memory.available<25%", "--register-with-taints=a=b:NoSchedule", "--authorization-mode=AlwaysAllow")
	if err != nil {
		t.Fatal(err)
	}
	allocatable := c.Allocatable(corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("8Gi")})
	got := fmt.Sprintln(c.MaxPods, *c.FailSwapOn, *c.Authentication.Anonymous.Enabled, c.ClusterDomain, c.ClusterDNS,
		c.RegisterWithTaints[0].ToString(), c.Authorization.Mode, len(c.Thresholds), allocatable.Memory())
	if want := "20 false true kept [10.0.0.1 10.0.0.2] a=b:NoSchedule AlwaysAllow 1 5Gi\n"; got != want {
		t.Errorf("got  %swant %s", got, want)
	}
}

func TestWhatHasNoEffectIsNamed(t *testing.T) {
	_, warnings, err := load(t, "cpuManagerPolicy: static\nmemoryManagerPolicy: None\nmaxPod: 3", "--read-only-port=10255")
	if text := fmt.Sprint(warnings); err != nil || len(warnings) != 3 ||
		!strings.Contains(text, "cpuManagerPolicy") || !strings.Contains(text, "maxPod") || !strings.Contains(text, "readOnlyPort") {
		t.Errorf("got %v, %v", warnings, err)
	}
}

func TestBadValuesAreRefusedByName(t *testing.T) {
	for settings, want := range map[string]string{
		"imagePullCredentialsVerificationPolicy: AlwaysVerify": "imagePullCredentialsVerificationPolicy is refused",
		"authorization: {mode: webhook}":                       `authorization.mode "webhook"`,
		"evictionHard: {memory.available: lots}":               `"lots"`,
		"evictionSoft: {memory.available: 1Gi}":                "evictionSoftGracePeriod",
		"clusterDNS: [dns.example]":                            `"dns.example"`,
		"shutdownGracePeriodCriticalPods: 10s":                 "a part of shutdownGracePeriod",
		"maxPods: many":                                        "config.yaml:3",
	} {
		if _, _, err := load(t, settings); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %s", settings, err, want)
		}
	}
}

func TestTablesNameRealSettings(t *testing.T) {
	var c Config
	for _, path := range slices.AppendSeq(slices.Collect(maps.Keys(inert)), maps.Values(flagFields)) {
		if value := field(&c.KubeletConfiguration, path); value.Kind() == reflect.Struct && value.Type().Name() != "Duration" {
			t.Errorf("%s is not a setting", path)
		}
	}
}

func TestAMisspeltSignalIsNamed(t *testing.T) {
	_, warnings, err := load(t, "evictionMinimumReclaim: {memory.availabel: 1Gi, nodefs.available: 1Gi}\nevictionSoftGracePeriod: {memory: 1m}")
	if said := fmt.Sprint(warnings); err != nil || len(warnings) != 2 || !strings.Contains(said, `"memory.availabel"`) || !strings.Contains(said, `"memory"`) {
		t.Errorf("got the warnings %v and the error %v", warnings, err)
	}
}
