// Package baremetal is the provider for machines that no cloud manages. It knows what its file says: a pool of addresses
// for load balancers, and where the machines stand. It keeps no state: the Services are the table of given addresses.
package baremetal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"kermo.dev/controller-manager/internal/cloud"
	"kermo.dev/staging/configfile"
)

// config is the file of --cloud-config.
type config struct {
	AddressPool []string           `json:"addressPool"`
	Machines    map[string]machine `json:"machines"` // by node name
	// RouteOnThisHost is for running on the site's router: that host gets a route to each node's pods.
	RouteOnThisHost bool `json:"routeOnThisHost"`
}

type machine struct {
	State       cloud.State `json:"state"`
	Type        string      `json:"type"`
	Zone        string      `json:"zone"`
	Region      string      `json:"region"`
	InternalIPs []string    `json:"internalIPs"`
	ExternalIPs []string    `json:"externalIPs"`
}

// Provider implements cloud.Provider.
type Provider struct {
	config
	pool pool
}

// New reads the provider's file.
func New(path string) (_ cloud.Provider, warnings []error, err error) {
	if path == "" {
		return nil, nil, errors.New("the baremetal provider needs --cloud-config, a file with its addressPool")
	}
	doc, err := configfile.ReadOne(path)
	if err != nil {
		return nil, nil, err
	}
	p := &Provider{}
	if warnings, err = doc.Decode(&p.config); err != nil {
		return nil, warnings, err
	}
	fail := func(field, format string, args ...any) { err = errors.Join(err, doc.Problem(field, format, args...)) }
	for _, text := range p.AddressPool {
		if s, problem := parseSpan(text); problem != nil {
			fail("addressPool", "%v", problem)
		} else {
			p.pool = append(p.pool, s)
		}
	}
	for name, m := range p.Machines {
		if !slices.Contains([]cloud.State{"", cloud.Running, cloud.Stopped, cloud.Retired}, m.State) {
			fail("machines", "the state of %s is %q, and not running, stopped or retired", name, m.State)
		}
		for _, value := range []string{m.Type, m.Zone, m.Region} {
			if len(validation.IsValidLabelValue(value)) > 0 {
				fail("machines", "%q of %s cannot be a label's value: use up to 63 letters, digits, dots and dashes", value, name)
			}
		}
		for _, text := range slices.Concat(m.InternalIPs, m.ExternalIPs) {
			if _, problem := netip.ParseAddr(text); problem != nil {
				fail("machines", "%q of %s is not an IP address", text, name)
			}
		}
	}
	return p, warnings, err
}

// Machine implements cloud.Provider. A machine that the file does not name is running, where its kubelet says.
func (p *Provider) Machine(_ context.Context, node *corev1.Node) (cloud.Machine, error) {
	m := p.Machines[node.Name]
	found := cloud.Machine{ID: "baremetal://" + node.Name, State: cmp.Or(m.State, cloud.Running), Type: m.Type, Zone: m.Zone, Region: m.Region}
	if id := node.Spec.ProviderID; id != "" && id != found.ID {
		return cloud.Machine{State: cloud.Running}, nil // another provider's, in a mixed cluster
	}
	add := func(kind corev1.NodeAddressType, texts []string) {
		for _, text := range texts {
			found.Addresses = append(found.Addresses, corev1.NodeAddress{Type: kind, Address: text})
		}
		for _, reported := range node.Status.Addresses {
			if len(texts) == 0 && reported.Type == kind {
				found.Addresses = append(found.Addresses, reported)
			}
		}
	}
	if provided := node.Annotations[cloud.ProvidedAddresses]; len(m.InternalIPs) == 0 && provided != "" {
		m.InternalIPs = strings.Split(provided, ",")
	}
	add(corev1.NodeInternalIP, m.InternalIPs)
	add(corev1.NodeExternalIP, m.ExternalIPs)
	if len(found.Addresses) == 0 && found.State == cloud.Running {
		return found, fmt.Errorf("no address of %s is known: give its kubelet --node-ip, or list it under machines", node.Name)
	}
	add(corev1.NodeHostName, nil)
	return found, nil
}
