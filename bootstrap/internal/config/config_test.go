package config

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const clusterHead = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n"

const kermoHead = "apiVersion: " + KermoAPIVersion + "\nkind: " + KermoKind + "\n"

func load(t *testing.T, text string) (*Settings, []error, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "kubeadm.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	settings := Default()
	settings.Init.Node.Name, settings.Init.LocalAPIEndpoint.AdvertiseAddress = "cp1", "192.0.2.10"
	warnings, err := settings.Load(path)
	if err == nil {
		err = settings.ValidateInit()
	}
	return settings, warnings, err
}

// The file is what `kubeadm config print init-defaults` of 1.34.3 prints.
func TestKubeadmsDefaultsLoadWithAWarningForEachFieldNotActedOn(t *testing.T) {
	text, err := os.ReadFile("testdata/init-defaults.yaml")
	if err != nil {
		t.Fatal(err)
	}
	settings, warnings, err := load(t, string(text))
	if err != nil {
		t.Fatal(err)
	}
	want := []string{"imagePullPolicy", "imagePullSerial", "upgradeManifests", "imageRepository"}
	if !slices.EqualFunc(warnings, want, func(warning error, field string) bool { return strings.Contains(warning.Error(), field) }) {
		t.Errorf("the warnings are %v, want them about %v", warnings, want)
	}
	if settings.Init.BootstrapTokens[0].Token != "abcdef.0123456789abcdef" || settings.Cluster.ImageRepository != DefaultRepository {
		t.Errorf("loaded %+v", settings)
	}
}

func TestABadFileIsRefusedWithItsCause(t *testing.T) {
	for text, want := range map[string]string{
		"# nothing\n": "holds no configuration",
		strings.Replace(clusterHead, "Cluster", "Init", 1) + "loadBalancerPool: [a-]\n": "not a range",
		kermoHead + "runAs: docker\n":                                                       "neither static-pods nor systemd",
		kermoHead + "floatingAddress: '2001:db8::1'\n":                                      "not an IPv4 address",
		kermoHead + "registries: [{name: ../etc, mirrors: ['https://m.example']}]\n":        "is not HOST or HOST:PORT",
		kermoHead + "registries: [{name: r.example, mirrors: [m.example]}]\n":               "mirror 1 of r.example",
		kermoHead + "registries: [{name: r.example, mirrors: ['https://a:b@m.example']}]\n": "without a password",
		kermoHead + "registries: [{name: r.example, ca: /etc/ca.crt}]\n":                    "certificates in PEM",
		clusterHead + "apiServer:\n  extraArg: []\n":                                        "kubeadm.yaml:4",
		clusterHead + "---\n" + clusterHead:                                                 "a second ClusterConfiguration",
		strings.Replace(clusterHead, "v1beta4", "v1beta3", 1):                               "must be kubeadm.k8s.io/v1beta4",
		"apiVersion: v1\nkind: Pod\n":                                                       `"Pod" is not`,
		strings.Replace(clusterHead, "Cluster", "Init", 1) + "patches: {directory: /p}\n":   "patches",
		clusterHead + "kubernetesVersion: v1.3.4\n":                                         "implements 1.34",
		clusterHead + "networking: {podSubnet: 10.96.0.0/16}\n":                             "overlaps",
		clusterHead + "networking: {podSubnet: 192.0.2.0/24}\n":                             "lies in the pod or Service range",
		clusterHead + "networking: {serviceSubnet: 10.96.0.0/30}\n":                         "fewer than 16",
		clusterHead + "networking: {serviceSubnet: '10.1.0.0/16,10.2.0.0/16'}\n":            "one range of each",
		clusterHead + "networking: {serviceSubnet: ''}\n":                                   "is not a range",
		clusterHead + "controlPlaneEndpoint: https://api.example\n":                         "is not HOST or HOST:PORT",
		clusterHead + "scheduler: {extraArgs: [{name: --v, value: '2'}]}\n":                 "without its dashes",
		clusterHead + "etcd: {external: {endpoints: []}}\n":                                 "endpoints is empty",
		clusterHead + "etcd: {local: {dataDir: /d}, external: {endpoints: [x]}}\n":          "either local or external",
	} {
		if _, _, err := load(t, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives the error %v, want one that says %q", text, err, want)
		}
	}
}

func TestJoinNeedsAPinAndNeverRepeatsAToken(t *testing.T) {
	settings := Default()
	settings.Join.Node.Name = "w1"
	settings.Join.Discovery.BootstrapToken.APIServerEndpoint = "192.0.2.10:6443"
	settings.Join.Discovery.BootstrapToken.Token = "abcdef.0123456789abcdeF"
	err := settings.ValidateJoin()
	if err == nil || !strings.Contains(err.Error(), "--discovery-token-ca-cert-hash is missing") || strings.Contains(err.Error(), "0123456789") {
		t.Errorf("the error is %v", err)
	}
}

func TestTheOperatorsFlagsReplaceOursAndMayRepeat(t *testing.T) {
	got := Flags(map[string]string{"b": "1", "a": "1", "issuer": "ours", "unset": ""}, []Arg{{"issuer", "x"}, {"issuer", "y"}})
	if want := []string{"--a=1", "--b=1", "--issuer=x", "--issuer=y"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestTheSharedEndpointGetsAPort(t *testing.T) {
	for shared, want := range map[string]string{"": "192.0.2.10:8443", "api.example": "api.example:8443", "api.example:443": "api.example:443", "2001:db8::1": "[2001:db8::1]:8443"} {
		if got := (Cluster{ControlPlaneEndpoint: shared}).Endpoint(Endpoint{"192.0.2.10", 8443}); got != want {
			t.Errorf("%q gives %s, want %s", shared, got, want)
		}
	}
}
