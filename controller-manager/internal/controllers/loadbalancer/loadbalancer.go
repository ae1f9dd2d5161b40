// Package loadbalancer has the provider serve the Services of type LoadBalancer that name no class, and writes the
// outcome into their status.
//
// All Services share one key, so the shell's promise that a plan sees the last plan's writes is what keeps an address
// from being given out twice.
package loadbalancer

import (
	"cmp"
	"context"
	"reflect"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cloud"
	"kermo.dev/controller-manager/internal/loop"
)

// recheck is how soon a Service with a problem is tried again, and its Event renewed.
const recheck = time.Minute

// Setup makes c the controller of load balancers.
func Setup(c *loop.Controller, provider cloud.Provider) {
	key := api.Named[*corev1.Service]("", "")
	services, nodes := loop.Read[*corev1.Service](c), loop.Read[*corev1.Node](c)
	services.OnEither(func(svc *corev1.Service) {
		if served(svc) || announced(svc) {
			c.Enqueue(key)
		}
	})
	nodes.OnChange(func(before, after *corev1.Node) {
		if before == nil || after == nil || !reflect.DeepEqual(before.Labels, after.Labels) || !slices.Equal(before.Status.Addresses, after.Status.Addresses) {
			c.Enqueue(key)
		}
	})
	c.Enqueue(key) // there may be load balancers to remove
	c.Plan = func(p *loop.Plan, _ api.Ref) {
		for _, svc := range services.Filter("", func(svc *corev1.Service) bool { return announced(svc) && !served(svc) }) {
			write(p, svc, cloud.Balancer{})
		}
		plan(p, provider, services.Filter("", served), nodes.All())
	}
}

func served(svc *corev1.Service) bool {
	return svc.Spec.Type == corev1.ServiceTypeLoadBalancer && svc.Spec.LoadBalancerClass == nil
}

func announced(svc *corev1.Service) bool {
	return meta.FindStatusCondition(svc.Status.Conditions, cloud.AnnouncedByNodes) != nil
}

func plan(p *loop.Plan, provider cloud.Provider, services []*corev1.Service, nodes []*corev1.Node) {
	slices.SortStableFunc(services, func(a, b *corev1.Service) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	ctx, _ := p.Live()
	ctx, cancel := context.WithTimeout(ctx, cloud.Timeout)
	defer cancel()
	balancers, err := provider.Balance(ctx, services, nodes)
	if err != nil {
		p.Fail(err)
		return
	}
	for i, b := range balancers {
		if write(p, services[i], b); b.Problem != nil {
			p.WarnAbout(services[i], "SyncLoadBalancerFailed", "%v", b.Problem)
			p.After(recheck)
		}
	}
}

func write(p *loop.Plan, svc *corev1.Service, b cloud.Balancer) {
	next := svc.DeepCopy()
	next.Status.LoadBalancer.Ingress = b.Ingress
	if !b.ByNodes {
		meta.RemoveStatusCondition(&next.Status.Conditions, cloud.AnnouncedByNodes)
	} else {
		var addresses []string
		for _, ingress := range b.Ingress {
			addresses = append(addresses, cmp.Or(ingress.IP, ingress.Hostname))
		}
		meta.SetStatusCondition(&next.Status.Conditions, metav1.Condition{
			Type: cloud.AnnouncedByNodes, Status: metav1.ConditionTrue, LastTransitionTime: p.Time(), Reason: "AddressGiven",
			Message: "A node on the same subnet answers for " + strings.Join(addresses, " and ") + ".",
		})
	}
	p.Patch(svc, next, "status")
}
