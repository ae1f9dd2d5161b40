package service

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// randomService draws from so few addresses and ports that Services often fight over one.
func randomService(random *rand.Rand, name string) *corev1.Service {
	return &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name, CreationTimestamp: metav1.Unix(random.Int64N(2), 0)},
		Spec: corev1.ServiceSpec{
			ClusterIP:             pick(random, "10.96.0.1", "10.96.0.2", "None"),
			ExternalIPs:           pick(random, nil, []string{"10.96.0.1"}, []string{"198.51.100.1", "198.51.100.1"}),
			Ports:                 []corev1.ServicePort{{Port: 80, NodePort: pick[int32](random, 0, 30080, 30081)}},
			ExternalTrafficPolicy: pick[corev1.ServiceExternalTrafficPolicy](random, "Cluster", "Local"),
			HealthCheckNodePort:   pick[int32](random, 0, 31000),
		},
	}
}

func randomSlice(random *rand.Rand, name string) *discoveryv1.EndpointSlice {
	var endpoints []string
	for range random.IntN(4) {
		endpoints = append(endpoints, fmt.Sprintln(random.IntN(4), pick(random, "here", "there"),
			pick(random, "", "", "draining", "dead"), pick(random, "zone=east", "zone=west")))
	}
	slice := sliceOf(endpoints...)
	slice.Name, slice.Labels = name, map[string]string{discoveryv1.LabelServiceName: pick(random, "a", "b", "c")}
	return slice
}

func apply(t *testing.T, state map[Key]*Frontend, changes []Change) map[Key]*Frontend {
	for _, change := range changes {
		key := cmp.Or(change.New, change.Old).Key
		if !reflect.DeepEqual(state[key], change.Old) || reflect.DeepEqual(change.Old, change.New) {
			t.Fatalf("a change from %+v to %+v meets %+v", change.Old, change.New, state[key])
		}
		if state[key] = change.New; change.New == nil {
			delete(state, key)
		}
	}
	return state
}

func TestIncrementalChangesEqualARebuild(t *testing.T) {
	random, model, node := rand.New(rand.NewPCG(1, 1)), NewModel(), here
	model.SetNode(node)
	services, slices, state := map[string]*corev1.Service{}, map[string]*discoveryv1.EndpointSlice{}, map[Key]*Frontend{}
	for step := range 5000 {
		switch name := pick(random, "a", "b", "c"); random.IntN(8) {
		case 0:
			node.Zone = pick(random, "east", "west")
			model.SetNode(node)
		case 1:
			if services[name] != nil {
				model.UpdateService(services[name], nil)
				delete(services, name)
			}
		case 2:
			model.UpdateSlice(slices[name], nil)
			delete(slices, name)
		case 3, 4:
			svc := randomService(random, name)
			model.UpdateService(services[name], svc)
			services[name] = svc
		default:
			slice := randomSlice(random, name)
			model.UpdateSlice(slices[name], slice)
			slices[name] = slice
		}
		if random.IntN(2) == 0 {
			continue
		}
		apply(t, state, model.Flush())
		fresh := NewModel()
		fresh.SetNode(node)
		for _, slice := range slices {
			fresh.UpdateSlice(nil, slice)
		}
		for _, svc := range services {
			fresh.UpdateService(nil, svc)
		}
		want := apply(t, map[Key]*Frontend{}, fresh.Flush())
		if !reflect.DeepEqual(state, want) || !reflect.DeepEqual(model.HealthChecks(), fresh.HealthChecks()) {
			t.Fatalf("step %d: got %v, want %v", step, state, want)
		}
		if len(model.services) != len(fresh.services) {
			t.Fatalf("step %d: %d records are kept, want %d", step, len(model.services), len(fresh.services))
		}
	}
}

func TestAnExternalIPCannotTakeAClusterIP(t *testing.T) {
	owner, other := web(), web()
	owner.CreationTimestamp = metav1.Unix(100, 0)
	other.Name, other.Spec.ClusterIPs, other.Spec.ExternalIPs = "older", []string{"10.96.0.10"}, owner.Spec.ClusterIPs
	model := NewModel()
	model.UpdateService(nil, other)
	model.UpdateService(nil, owner)
	key := Key{netip.MustParseAddr("10.96.0.9"), corev1.ProtocolTCP, 80}
	if f := apply(t, map[Key]*Frontend{}, model.Flush())[key]; f.Service.Name != "web" {
		t.Errorf("%s leads to %s", key, f.Service)
	}
}
