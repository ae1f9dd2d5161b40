package services

import (
	"testing"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
)

func TestAPortIsFreedByTheTimeThatItWasUnusedAndNotByTheNumberOfRepairs(t *testing.T) {
	const port = 30001
	a := &Allocator{ports: nodePorts{span: utilnet.PortRange{Base: 30000, Size: 10}}, log: zap.NewNop()}
	user := &corev1.Service{Spec: corev1.ServiceSpec{Type: corev1.ServiceTypeNodePort, Ports: []corev1.ServicePort{{NodePort: port}}}}
	var set portSet
	set.add(port)
	start := time.Now()
	repair := func(at time.Duration, taken bool, services ...*corev1.Service) {
		t.Helper()
		if a.idlePorts = a.repairPorts(&set, services, start.Add(at)); set.has(port) != taken {
			t.Fatalf("after %v, taken is %v", at, !taken)
		}
	}
	for retry := range 10 { // as after failures
		repair(time.Duration(retry)*50*time.Millisecond, true)
	}
	repair(time.Minute, true, user)
	repair(leakAge, true)
	repair(2*leakAge-time.Second, true)
	repair(2*leakAge, false)
	set.add(port) // the next request's
	repair(2*leakAge+time.Second, true)
}
