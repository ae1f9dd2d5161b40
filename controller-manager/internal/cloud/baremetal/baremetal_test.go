package baremetal

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/cloud"
)

func load(t *testing.T, text string) (cloud.Provider, error) {
	path := filepath.Join(t.TempDir(), "cloud.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	provider, _, err := New(path)
	return provider, err
}

func TestABadFileIsRefusedWithItsPlace(t *testing.T) {
	for text, want := range map[string]string{
		"\naddressPool: [10.0.0.9-10.0.0.1]":     "cloud.yaml:2",
		"addressPool: [10.0.0.1-fd00::1]":        "not a range",
		"addressPool: [127.0.0.0/8]":             "not a range",
		"addressPool: [10.0.0.200/24]":           "write 10.0.0.0/24",
		"machines: {a: {state: gone}}":           "running, stopped or retired",
		"machines: {a: {zone: rack 1}}":          "label",
		"machines: {a: {internalIPs: [10.0.0]}}": "not an IP address",
	} {
		if _, err := load(t, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestARangeLeavesOutWhatMayBeASubnetsEnds(t *testing.T) {
	for text, want := range map[string]string{
		"10.0.0.0/24": "10.0.0.1 10.0.0.254", "10.0.0.192/27": "10.0.0.192 10.0.0.223", "10.0.0.0/32": "10.0.0.0 10.0.0.0",
		"fd00::/126": "fd00::1 fd00::3", "10.0.0.7": "10.0.0.7 10.0.0.7", "10.0.0.7 - 10.0.1.0": "10.0.0.7 10.0.1.0",
	} {
		if s, err := parseSpan(text); err != nil || fmt.Sprint(s.first, s.last) != want {
			t.Errorf("%s: got %v to %v, %v; want %s", text, s.first, s.last, err, want)
		}
	}
}

// service reads words: "has=IP" was given by us and "foreign=IP" by another, "asks=IP", and a dual-stack policy.
func service(name, words string) *corev1.Service {
	svc := &corev1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "n", Name: name}}
	svc.Spec.IPFamilies = []corev1.IPFamily{corev1.IPv4Protocol}
	for word := range strings.FieldsSeq(words) {
		switch key, value, _ := strings.Cut(word, "="); key {
		case "has":
			svc.Status.Conditions = []metav1.Condition{{Type: cloud.AnnouncedByNodes, Status: metav1.ConditionTrue}}
			fallthrough
		case "foreign":
			svc.Status.LoadBalancer.Ingress = append(svc.Status.LoadBalancer.Ingress, corev1.LoadBalancerIngress{IP: value})
		case "asks":
			svc.Spec.LoadBalancerIP = value
		default:
			svc.Spec.IPFamilyPolicy, svc.Spec.IPFamilies = new(corev1.IPFamilyPolicy(key)), append(svc.Spec.IPFamilies, corev1.IPv6Protocol)
		}
	}
	return svc
}

func TestAddressesAreGivenOnce(t *testing.T) {
	provider, err := load(t, "addressPool: [10.0.0.1-10.0.0.3, 'fd00::1']")
	if err != nil {
		t.Fatal(err)
	}
	nodes := []*corev1.Node{{ObjectMeta: metav1.ObjectMeta{Name: "w"}, Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Address: "10.0.0.2"}}}}}
	for name, services := range map[string][][2]string{
		"until none is left":               {{"", "10.0.0.1"}, {"", "10.0.0.3"}, {"", "no free IPv4"}},
		"a wish goes first":                {{"", "10.0.0.3"}, {"asks=10.0.0.1", "10.0.0.1"}},
		"a wish takes nothing away":        {{"asks=10.0.0.1", "belongs to Service n/1"}, {"has=10.0.0.1", "10.0.0.1"}, {"asks=10.0.0.2", "node w"}},
		"a bad wish costs no address":      {{"has=10.0.0.1 asks=10.9.9.9", "10.0.0.1 spec.loadBalancerIP 10.9.9.9 is not in"}, {"asks=x", "families"}},
		"what is given up is not yet free": {{"has=10.0.0.1 asks=10.0.0.3", "10.0.0.3"}, {"", "no free IPv4"}},
		"the older of two keeps it":        {{"has=10.0.0.1", "10.0.0.1"}, {"has=10.0.0.1", "10.0.0.3"}},
		"a smaller pool takes none back":   {{"has=10.9.9.9", "10.9.9.9"}},
		"another's is left or adopted":     {{"foreign=10.9.9.9", "10.9.9.9 unannounced"}, {"foreign=10.0.0.3", "10.0.0.3"}},
		"both families":                    {{"PreferDualStack", "10.0.0.1 fd00::1"}, {"PreferDualStack", "10.0.0.3"}},
		"both families or a complaint":     {{"RequireDualStack", "10.0.0.1 fd00::1"}, {"RequireDualStack", "10.0.0.3 the addressPool has no free IPv6"}},
	} {
		var objects []*corev1.Service
		for i, s := range services {
			objects = append(objects, service(fmt.Sprint(i), s[0]))
		}
		balancers, _ := provider.Balance(t.Context(), objects, nodes)
		for i, b := range balancers {
			var words []string
			for _, ingress := range b.Ingress {
				words = append(words, ingress.IP)
			}
			if len(words) > 0 && !b.ByNodes {
				words = append(words, "unannounced")
			}
			got, want := strings.Join(words, " "), services[i][1]
			if b.Problem != nil {
				got += " " + b.Problem.Error()
			}
			if complaint := strings.ContainsAny(want, "nm") && b.Problem != nil; got != want && (!complaint || !strings.Contains(got, want)) {
				t.Errorf("%s: Service %d got %q, want %q", name, i, got, want)
			}
		}
	}
}
