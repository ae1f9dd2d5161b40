// Package cloudroute has the provider's network lead to every node's pods, and says in each node's NetworkUnavailable
// condition whether it does.
package cloudroute

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cloud"
	"kermo.dev/controller-manager/internal/loop"
)

// Setup makes c the controller of routes. They are checked on each change, and once a period.
func Setup(c *loop.Controller, provider cloud.Provider, period time.Duration) {
	key, nodes := api.Named[*corev1.Node]("", ""), loop.Read[*corev1.Node](c)
	nodes.OnChange(func(before, after *corev1.Node) {
		if before == nil || after == nil || !slices.Equal(routesTo(before), routesTo(after)) {
			c.Enqueue(key)
		}
	})
	c.Enqueue(key) // there may be routes to remove
	c.Plan = func(p *loop.Plan, _ api.Ref) {
		all := nodes.All()
		var routes []cloud.Route
		for _, node := range all {
			routes = append(routes, routesTo(node)...)
		}
		ctx, _ := p.Live()
		ctx, cancel := context.WithTimeout(ctx, cloud.Timeout)
		defer cancel()
		problems, err := provider.Route(ctx, routes)
		if errors.Is(err, errors.ErrUnsupported) {
			return
		} else if err != nil {
			p.Fail(err)
			return
		}
		outcomes := map[string]error{}
		for i, route := range routes {
			outcomes[route.Node] = errors.Join(outcomes[route.Node], problems[i])
		}
		for _, node := range all {
			if problem, routed := outcomes[node.Name]; routed {
				report(p, node, problem)
			}
		}
		p.After(period)
	}
}

func routesTo(node *corev1.Node) (routes []cloud.Route) {
	for _, text := range node.Spec.PodCIDRs {
		pods, err := netip.ParsePrefix(text)
		for _, address := range node.Status.Addresses {
			via, _ := netip.ParseAddr(address.Address)
			if err == nil && address.Type == corev1.NodeInternalIP && via.BitLen() == pods.Addr().BitLen() {
				routes = append(routes, cloud.Route{Node: node.Name, To: pods.Masked(), Via: via})
				break
			}
		}
	}
	return routes
}

func report(p *loop.Plan, node *corev1.Node, problem error) {
	want := corev1.NodeCondition{
		Type: corev1.NodeNetworkUnavailable, Status: corev1.ConditionFalse, Reason: "RouteCreated", Message: "The network leads to this node's pods",
		LastHeartbeatTime: p.Time(), LastTransitionTime: p.Time(),
	}
	if problem != nil {
		want.Status, want.Reason, want.Message = corev1.ConditionTrue, "NoRouteCreated", problem.Error()
		p.WarnAbout(node, "FailedToCreateRoute", "%v", problem)
	}
	next := node.DeepCopy()
	if i := slices.IndexFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == want.Type }); i < 0 {
		next.Status.Conditions = append(next.Status.Conditions, want)
	} else if node.Status.Conditions[i].Status != want.Status {
		next.Status.Conditions[i] = want
	}
	p.Patch(node, next, "status")
}
