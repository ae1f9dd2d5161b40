package iptables

import (
	"fmt"

	"kermo.dev/proxy/internal/backend"
	"kermo.dev/proxy/internal/service"
)

// A rendering gathers what one front end needs.
type rendering struct {
	*Backend
	frontend                  *service.Frontend
	natChains, filterChains   map[string][]string
	natEntries, filterEntries []rule
}

// render translates what may pass in the nat table. That table cannot drop, so what must not pass is left
// untranslated, and the filter table stops whatever is still addressed to the front end.
func (b *Backend) render(f *service.Frontend) rendering {
	r := rendering{Backend: b, frontend: f, natChains: map[string][]string{}, filterChains: map[string][]string{}}
	port := fmt.Sprintf("-p %s -m %[1]s --dport %d", f.Transport(), f.Port)
	list, match := nodePorts, port
	if !f.IsNodePort() {
		list, match = addresses, "-d "+f.Addr.String()+" "+port
	}
	if len(f.Targets)+len(f.Inside) > 0 {
		r.natEntries = append(r.natEntries, rule{list, match + " -j " + r.entryChain()})
	}
	if len(f.Targets) > 0 && !f.Restricted {
		return r
	}
	stop := " -m conntrack ! --ctstate DNAT -j " + r.verdict()
	if !f.IsNodePort() {
		r.filterEntries = append(r.filterEntries, rule{firewall, match + stop})
		return r
	}
	for _, own := range b.nodePortMatches() {
		r.filterEntries = append(r.filterEntries, rule{firewall, own + " " + match + stop})
	}
	return r
}

// verdict returns the target for a packet that was left untranslated.
func (r *rendering) verdict() string {
	f, refuse := r.frontend, "REJECT"
	if f.Protocol == "TCP" {
		refuse += " --reject-with tcp-reset"
	}
	switch {
	case f.Drop || len(f.Targets) > 0:
		return "DROP"
	case !f.Restricted:
		return refuse
	}
	// Only clients that may connect learn that there is no endpoint. That takes rules in an order, and so a chain.
	name := r.ownName("FW")
	for _, prefix := range f.Sources {
		r.filterChains[name] = append(r.filterChains[name], fmt.Sprintf("-s %s -p %s -j %s", prefix, f.Transport(), refuse))
	}
	r.filterChains[name] = append(r.filterChains[name], "-j DROP")
	return name
}

func (r *rendering) ownName(prefix string) string {
	return fmt.Sprintf("KUBE-%s-%016X", prefix, backend.Hash(r.frontend.String()))
}

func (r *rendering) chain(prefix string, rules []string) string {
	name := r.ownName(prefix)
	r.natChains[name] = rules
	return name
}

func (r *rendering) entryChain() string {
	f := r.frontend
	var rules []string
	switch {
	case f.Masquerade == service.Always:
		rules = append(rules, r.mark)
	case f.Masquerade == service.UnlessFromPod && r.fromPod != "":
		rules = append(rules, r.notFromPod+" "+r.mark)
	}
	if len(f.Inside) > 0 {
		const fromNode = "-m addrtype --src-type LOCAL "
		inside := r.chain("EXT", r.pick(f.Inside))
		if r.fromPod != "" {
			rules = append(rules, r.fromPod+" -j "+inside)
		}
		rules = append(rules, fromNode+r.mark, fromNode+"-j "+inside)
	}
	main := r.chain("SVC", append(rules, r.pick(f.Targets)...))
	if !f.Restricted {
		return main
	}
	var allowed []string
	for _, prefix := range f.Sources {
		allowed = append(allowed, "-s "+prefix.String()+" -j "+main)
	}
	return r.chain("FW", allowed)
}

// pick returns rules that translate to one of the targets.
func (r *rendering) pick(targets []service.Target) []string {
	f := r.frontend
	var known, random []string
	for i, target := range targets {
		if target.Hairpin {
			r.natEntries = append(r.natEntries, rule{hairpins, fmt.Sprintf("-s %s -d %[1]s -j MASQUERADE --random-fully", target.Addr())})
		}
		match, send := "-p "+f.Transport(), " -j DNAT --to-destination "+target.String()
		if f.Affinity > 0 {
			list := fmt.Sprintf(" -m recent --name KERMO-%016X", backend.AffinityID(f, target))
			known = append(known, fmt.Sprintf("%s%s --update --seconds %d --reap%s", match, list, f.Affinity, send))
			send = list + " --set" + send
		}
		if left := len(targets) - i; left > 1 {
			match += fmt.Sprintf(" -m statistic --mode random --probability %.10f", 1/float64(left))
		}
		random = append(random, match+send)
	}
	return append(known, random...)
}
