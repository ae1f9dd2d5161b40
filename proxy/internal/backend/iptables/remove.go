package iptables

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"

	"kermo.dev/proxy/internal/command"
	"kermo.dev/proxy/internal/nft"
	"kermo.dev/proxy/internal/sysctl"
)

// The kernel has two engines for iptables rules. Both translate packets, and neither's programs see the other's rules.
const nftEngine, legacyEngine = "-nft", "-legacy"

// Remove deletes the rules of this back end, or of upstream's proxy in iptables or IPVS mode, from both engines.
// A program is needed only where there may be something to remove.
func Remove(ctx context.Context, ipv6 bool) error {
	return errors.Join(removeFrom(ctx, nftEngine, ipv6, false), removeFrom(ctx, legacyEngine, ipv6, false))
}

// RemoveFromOtherEngine is Remove for the engine that this back end does not write to.
func RemoveFromOtherEngine(ctx context.Context, ipv6, localhostNodePorts bool) error {
	version, err := command.Run(ctx, nil, string(toolFor(ipv6, "")), "--version")
	if err != nil {
		return err
	}
	other := nftEngine
	if strings.Contains(version, "nf_tables") {
		other = legacyEngine
	}
	return removeFrom(ctx, other, ipv6, localhostNodePorts)
}

// tablesOf returns the tables of an engine in which a proxy may have rules.
func tablesOf(engine string, ipv6 bool) []string {
	tables, family := []string{"nat", "filter", "mangle"}, "ip"
	if ipv6 {
		family = "ip6"
	}
	if engine == nftEngine {
		if !nft.HasChain(family, "nat", services) {
			return nil
		}
		return tables
	}
	names, _ := os.ReadFile("/proc/net/" + family + "_tables_names") // missing while the engine is not loaded
	present := strings.Fields(string(names))
	if !slices.Contains(present, "nat") {
		return nil
	}
	// Listing a table would create it.
	return slices.DeleteFunc(tables, func(name string) bool { return !slices.Contains(present, name) })
}

func removeFrom(ctx context.Context, engine string, ipv6, localhostNodePorts bool) error {
	t := toolFor(ipv6, engine)
	var script strings.Builder
	for _, name := range tablesOf(engine, ipv6) {
		found, err := t.save(ctx, name)
		if err != nil {
			return err
		}
		if err := found.closeLoopback(localhostNodePorts); err != nil {
			return err
		}
		(&table{name: name}).write(&script, true, found)
	}
	if script.Len() == 0 {
		return nil
	}
	return t.restore(ctx, script.String())
}

// closeLoopback comes before the saved rules go. If one of them makes route_localnet safe, and no other takes its
// place, that setting goes first.
func (s saved) closeLoopback(staysGuarded bool) error {
	if !s.guardsLoopback || staysGuarded {
		return nil
	}
	return sysctl.Set(routeLocalnet, 0)
}
