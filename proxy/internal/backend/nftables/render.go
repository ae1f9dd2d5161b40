package nftables

import (
	"fmt"
	"math"
	"slices"
	"strconv"

	"kermo.dev/proxy/internal/backend"
	"kermo.dev/proxy/internal/nft"
	"kermo.dev/proxy/internal/service"
)

// A rendering gathers what one front end needs in the table.
type rendering struct {
	*Backend
	nft.Part
	frontend *service.Frontend
	space    space
	key      string // the front end as an element of its space
}

func (b *Backend) render(f *service.Frontend) nft.Part {
	r := rendering{Backend: b, frontend: f, space: b.port, key: f.Transport() + " . " + strconv.Itoa(int(f.Port))}
	if !f.IsNodePort() {
		r.space, r.key = b.address, f.Addr.String()+" . "+r.key
	}
	if f.Kind == service.ClusterIP {
		r.element("cluster-addresses", f.Addr.String(), "")
	}
	if f.Restricted {
		r.restrict()
	}
	switch f.Masquerade {
	case service.Always:
		r.element(r.space.name+"-masquerade", r.key, "")
	case service.UnlessFromPod:
		r.element(r.space.name+"-masquerade-unless-pod", r.key, "")
	}
	if len(f.Inside) > 0 {
		r.route(r.space.name+"-inside", f.Inside, "fib saddr type local "+b.mark)
	}
	switch verdicts := r.space.name + "-any"; {
	case len(f.Targets) > 0 && b.ipvs && f.Affinity == 0:
		r.hairpins(f.Targets)
		r.element(verdicts, r.key, "accept")
	case len(f.Targets) > 0:
		r.route(verdicts, f.Targets)
	case f.Drop:
		r.element(verdicts, r.key, "drop")
	default:
		r.element(verdicts, r.key, "goto refuse")
	}
	return r.Part
}

func (r *rendering) element(set, key, value string) {
	r.Elements = append(r.Elements, nft.Element{Set: set, Key: key, Value: value})
}

func (r *rendering) chain(name string, rules []string) {
	r.Chains = append(r.Chains, nft.Chain{Name: name, Rules: rules})
}

func (r *rendering) ownName(purpose string) string {
	return fmt.Sprintf("%s-%016x", purpose, backend.Hash(r.frontend.String()))
}

func (r *rendering) restrict() {
	var rules []string
	for _, prefix := range r.frontend.Sources {
		rules = append(rules, fmt.Sprintf("%s saddr %s return", r.ip, prefix))
	}
	name := r.ownName("sources")
	r.chain(name, append(rules, "drop"))
	r.element("address-sources", r.key, "jump "+name)
}

// route leads from the front end's element in a verdict map, through the first rules, to one of the targets.
func (r *rendering) route(verdicts string, targets []service.Target, first ...string) {
	// Each count has a map of its own, made in the same transaction as its chain: nft 1.0.6 cannot add a
	// rule that refers to an existing map of this type.
	pick := verdicts + "-of-" + strconv.Itoa(len(targets))
	r.Sets = append(r.Sets, nft.Set{Name: pick, Map: true,
		Spec: "typeof " + r.space.key + " . numgen random mod 1 : " + r.ip + " daddr . th dport"})
	r.chain(pick, append(first,
		fmt.Sprintf("%s dnat %s to %s . numgen random mod %d map @%s", anyTransport, r.ip, r.space.key, len(targets), pick),
		// Only a packet that straddles a transaction gets here. Its retransmission will be translated.
		"drop"))
	for i, target := range targets {
		r.element(pick, r.key+" . "+strconv.Itoa(i), target.Addr().String()+" . "+strconv.Itoa(int(target.Port())))
	}
	r.hairpins(targets)
	if r.frontend.Affinity == 0 {
		r.element(verdicts, r.key, "goto "+pick)
		return
	}
	sticky := r.ownName(verdicts + "-sticky")
	r.chain(sticky, slices.Concat(first, r.stickyRules(targets), []string{"goto " + pick}))
	r.element(verdicts, r.key, "goto "+sticky)
}

func (r *rendering) hairpins(targets []service.Target) {
	for _, target := range targets {
		if target.Hairpin {
			r.element("hairpins", fmt.Sprintf("%s . %[1]s", target.Addr()), "")
		}
	}
}

// stickyRules send a known client to its target, and an unknown one to a random target that is then remembered.
func (r *rendering) stickyRules(targets []service.Target) []string {
	var known, unknown []string
	for i, target := range targets {
		pair := fmt.Sprintf("%s saddr . numgen random mod 1 offset %d", r.ip, backend.AffinityID(r.frontend, target)&math.MaxInt32)
		send := fmt.Sprintf("update @sticky-clients { %s timeout %ds } meta l4proto %s dnat to %s",
			pair, r.frontend.Affinity, r.frontend.Transport(), target)
		known = append(known, pair+" @sticky-clients "+send)
		unknown = append(unknown, fmt.Sprintf("numgen random mod %d 0 %s", len(targets)-i, send))
	}
	return append(known, unknown...)
}
