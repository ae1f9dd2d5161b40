package service

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

var here = Node{Name: "here", Zone: "east", Addresses: []netip.Addr{netip.MustParseAddr("192.0.2.1")}}

func web() *corev1.Service {
	return &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web"},
		Spec:       corev1.ServiceSpec{ClusterIPs: []string{"10.96.0.9"}, Ports: []corev1.ServicePort{{Port: 80, NodePort: 30080}}},
	}
}

// sliceOf reads endpoints such as "1 here draining zone=east", whose address is 10.244.0.1.
func sliceOf(endpoints ...string) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{AddressType: discoveryv1.AddressTypeIPv4, Ports: []discoveryv1.EndpointPort{{Port: new(int32(8080))}}}
	for _, text := range endpoints {
		words := strings.Fields(text)
		e := discoveryv1.Endpoint{Addresses: []string{"10.244.0." + words[0]}, NodeName: &words[1], Hints: &discoveryv1.EndpointHints{}}
		for _, word := range words[2:] {
			switch key, value, _ := strings.Cut(word, "="); key {
			case "draining", "dead":
				e.Conditions = discoveryv1.EndpointConditions{Ready: new(false), Serving: new(key == "draining"), Terminating: new(true)}
			case "zone":
				e.Hints.ForZones = []discoveryv1.ForZone{{Name: value}}
			case "node":
				e.Hints.ForNodes = []discoveryv1.ForNode{{Name: value}}
			}
		}
		slice.Endpoints = append(slice.Endpoints, e)
	}
	return slice
}

func outcome(f *Frontend) string {
	if f.Drop {
		return "drop"
	}
	var numbers []int
	for _, target := range f.Targets {
		numbers = append(numbers, int(target.Addr().As4()[3]))
	}
	return fmt.Sprint(numbers)
}

func TestTargetsFollowPolicyHintsAndTermination(t *testing.T) {
	for name, test := range map[string]struct {
		endpoints      []string
		cluster, local string
	}{
		"none is refused":              {nil, "[]", "[]"},
		"dead ones are refused":        {[]string{"1 here dead"}, "[]", "[]"},
		"only distant ones":            {[]string{"2 there", "1 there"}, "[1 2]", "drop"},
		"ready before draining":        {[]string{"1 here draining", "2 there"}, "[2]", "[1]"},
		"draining before nothing":      {[]string{"1 there draining", "2 here dead"}, "[1]", "drop"},
		"of two copies the ready one":  {[]string{"1 there draining", "1 there", "2 there"}, "[1 2]", "drop"},
		"zone hints":                   {[]string{"1 here zone=west", "2 there zone=east"}, "[2]", "[1]"},
		"half-written hints":           {[]string{"1 there", "2 there zone=east"}, "[1 2]", "drop"},
		"no hint for this zone":        {[]string{"1 there zone=west", "2 there zone=north"}, "[1 2]", "drop"},
		"a draining one needs no hint": {[]string{"1 there draining", "2 there zone=east", "3 there zone=west"}, "[2]", "drop"},
		"node hints before zone hints": {[]string{"1 here node=here zone=east", "2 there node=there zone=east"}, "[1]", "[1]"},
		"zone hints after node hints":  {[]string{"1 there node=there zone=east", "2 far node=far zone=west"}, "[1]", "drop"},
		"leading zeros are decimal":    {[]string{"010 there"}, "[10]", "drop"},
	} {
		svc := web()
		svc.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
		frontends, _ := Resolve(svc, []*discoveryv1.EndpointSlice{sliceOf(test.endpoints...)}, here)
		if cluster, local := outcome(frontends[0]), outcome(frontends[1]); cluster != test.cluster || local != test.local {
			t.Errorf("%s: got %s and locally %s, want %s and %s", name, cluster, local, test.cluster, test.local)
		}
	}
}

func TestHeadlessServicesHaveNoFrontends(t *testing.T) {
	svc := web()
	svc.Spec.ClusterIPs = []string{"None"}
	if frontends, _ := Resolve(svc, nil, here); len(frontends) != 0 {
		t.Errorf("got %v", frontends)
	}
}

func TestSourceRangesNeverOpenMoreThanWasAsked(t *testing.T) {
	for ranges, want := range map[string]string{
		" 203.0.113.9/24": "[203.0.113.0/24]",
		"192.0.2.0/24":    "[192.0.2.0/24 198.51.100.1/32]", // the node is in it
		"2001:db8::/32":   "[]",
		"nonsense":        "[]",
	} {
		svc := web()
		svc.Spec.LoadBalancerSourceRanges = []string{ranges}
		svc.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{
			{IP: "198.51.100.1"}, {Hostname: "lb.example"}, {IP: "198.51.100.2", IPMode: new(corev1.LoadBalancerIPModeProxy)}}
		frontends, _ := Resolve(svc, nil, here)
		if f := frontends[2]; len(frontends) != 3 || !f.Restricted || fmt.Sprint(f.Sources) != want {
			t.Errorf("%q: got %d front ends and %+v, want 3 and the sources %s", ranges, len(frontends), f, want)
		}
	}
}
