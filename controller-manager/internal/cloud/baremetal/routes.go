package baremetal

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"

	"kermo.dev/controller-manager/internal/cloud"
)

const routeProtocol = 108 // marks the routes as ours: ip route show proto 108

// Route implements cloud.Provider.
func (p *Provider) Route(_ context.Context, routes []cloud.Route) ([]error, error) {
	if !p.RouteOnThisHost {
		return nil, errors.ErrUnsupported
	}
	found, err := netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Protocol: routeProtocol}, netlink.RT_FILTER_PROTOCOL)
	if err != nil {
		return nil, fmt.Errorf("listing this host's routes: %w", err)
	}
	wanted, problems := map[string]netip.Addr{}, make([]error, len(routes))
	for _, route := range routes {
		wanted[route.To.String()] = route.Via
	}
	present := map[string]bool{}
	for _, route := range found {
		if to := route.Dst.String(); route.Gw.Equal(wanted[to].AsSlice()) {
			present[to] = true
		} else if err := netlink.RouteDel(&route); err != nil {
			return nil, fmt.Errorf("deleting the route to %s: %w", to, err)
		}
	}
	for i, route := range routes {
		if present[route.To.String()] {
			continue
		}
		to := &net.IPNet{IP: route.To.Addr().AsSlice(), Mask: net.CIDRMask(route.To.Bits(), route.To.Addr().BitLen())}
		if err := netlink.RouteAdd(&netlink.Route{Dst: to, Gw: route.Via.AsSlice(), Protocol: routeProtocol}); err != nil {
			problems[i] = fmt.Errorf("adding a route to %s via %s, which must be on a subnet of this host: %w", route.To, route.Via, err)
		}
	}
	return problems, nil
}
