package iptables

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"kermo.dev/proxy/internal/command"
)

// A tool is the name of an iptables program, which also stands for its -save and -restore companions.
type tool string

func toolFor(ipv6 bool, variant string) tool {
	if ipv6 {
		return tool("ip6tables" + variant)
	}
	return tool("iptables" + variant)
}

// saved is what any proxy, ours or upstream's, has in one table of the kernel.
type saved struct {
	chains []string
	jumps  []rule // to those chains from others
	rules  int    // within those chains

	guardsLoopback bool
}

// ownedByProxy leaves out the chains of the kubelet and of CNI plugins, which start with KUBE- too.
func ownedByProxy(chain string) bool {
	fixed := []string{services, nodePorts, postrouting, firewall, forward, "KUBE-EXTERNAL-SERVICES", "KUBE-PROXY-CANARY",
		"KUBE-NODE-PORT", "KUBE-LOAD-BALANCER", "KUBE-SOURCE-RANGES-FIREWALL", "KUBE-IPVS-FILTER", "KUBE-IPVS-OUT-FILTER"}
	prefixes := []string{"KUBE-SVC-", "KUBE-SVL-", "KUBE-SEP-", "KUBE-EXT-", "KUBE-FW-"}
	return slices.Contains(fixed, chain) || slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(chain, p) })
}

func (t tool) save(ctx context.Context, table string) (saved, error) {
	listing, err := command.Run(ctx, nil, string(t)+"-save", "-t", table)
	return parseSaved(listing), err
}

func parseSaved(listing string) (found saved) {
	for line := range strings.Lines(listing) {
		line = strings.TrimSpace(line)
		if declared, ok := strings.CutPrefix(line, ":"); ok {
			if name, _, _ := strings.Cut(declared, " "); ownedByProxy(name) {
				found.chains = append(found.chains, name)
			}
		} else if appended, ok := strings.CutPrefix(line, "-A "); ok {
			chain, text, _ := strings.Cut(appended, " ")
			if ownedByProxy(chain) {
				found.rules++
				found.guardsLoopback = found.guardsLoopback || strings.HasPrefix(text, toLoopback)
			} else if leadsToProxy(text) {
				found.jumps = append(found.jumps, rule{chain, text})
			}
		}
	}
	return found
}

// leadsToProxy tells a jump to a proxy's chain from a rule that ends in the same word, as a comment or a log prefix may.
func leadsToProxy(text string) bool {
	words := strings.Split(text, " ")
	last := len(words) - 1
	return last > 0 && (words[last-1] == "-j" || words[last-1] == "-g") && ownedByProxy(words[last])
}

func (t tool) restore(ctx context.Context, script string) error {
	_, err := command.Run(ctx, []byte(script), string(t)+"-restore", "--wait", "30", "--noflush")
	return err
}

// write appends the table's input for iptables-restore, if there is anything to do. A whole write also takes
// away what was found in the kernel.
func (t *table) write(out *strings.Builder, whole bool, found saved) {
	var emptied, deleted []string
	var body strings.Builder
	for _, jump := range found.jumps {
		fmt.Fprintf(&body, "-D %s %s\n", jump.chain, jump.text)
	}
	if whole {
		for _, jump := range t.jumps {
			fmt.Fprintf(&body, "-I %s %s\n", jump.chain, jump.text)
		}
	}
	for _, name := range found.chains {
		if !t.chains.Has(name) {
			emptied, deleted = append(emptied, name), append(deleted, name)
		}
	}
	for c := range t.chains.Changes(whole) {
		emptied = append(emptied, c.Key)
		if !c.Is {
			deleted = append(deleted, c.Key)
		}
		for text := range strings.Lines(c.Value) {
			fmt.Fprintf(&body, "-A %s %s\n", c.Key, strings.TrimSuffix(text, "\n"))
		}
	}
	for e := range t.entries.Changes(whole) {
		verb := "-A"
		if !e.Is {
			verb = "-D"
		}
		fmt.Fprintf(&body, "%s %s %s\n", verb, e.Key.chain, e.Key.text)
	}
	if body.Len()+len(emptied) == 0 {
		return
	}
	fmt.Fprintf(out, "*%s\n", t.name)
	// iptables-nft keeps chains in a sorted list, and finds the place at once only in this order.
	slices.Sort(emptied)
	for _, name := range slices.Backward(emptied) {
		fmt.Fprintf(out, ":%s - [0:0]\n", name)
	}
	out.WriteString(body.String())
	for _, name := range deleted {
		fmt.Fprintf(out, "-X %s\n", name)
	}
	out.WriteString("COMMIT\n")
}

// Available returns an error that names what is missing if iptables cannot be used for a family on this host.
func Available(ctx context.Context, ipv6 bool) error {
	t := toolFor(ipv6, "")
	if !command.Exists(string(t) + "-restore") {
		return fmt.Errorf("the %s-restore program is not on the PATH: install iptables", t)
	}
	if _, err := command.Run(ctx, nil, string(t), "--wait", "30", "-t", "nat", "-S", "OUTPUT"); err != nil {
		return fmt.Errorf("the kernel has no nat table for %s, or CAP_NET_ADMIN is missing: %w", t, err)
	}
	return nil
}
