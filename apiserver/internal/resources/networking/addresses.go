// Package networking declares network policies, ingresses, and the ranges and addresses of Services.
package networking

import (
	"net/netip"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

var v1 = networkingv1.SchemeGroupVersion

// IPAddresses declares the records of who has an address. An object's name is the address.
var IPAddresses = rest.Resource[networkingv1.IPAddress]{
	Names:  declare.ClusterWide(v1, "ipaddresses", "ip"),
	Policy: rest.Policy{ValidateName: isCanonicalIP},
	Validate: declare.Rules[networkingv1.IPAddress]{
		Always: func(f check.Field, a *networkingv1.IPAddress) {
			if f, parent := f.At("spec.parentRef"), a.Spec.ParentRef; f.NeedIf(parent == nil) {
				f.At("group").EmptyOr(parent.Group, check.Subdomain)
				f.At("resource").NeedIs(parent.Resource, check.PathSegment)
				f.At("name").NeedIs(parent.Name, check.PathSegment)
				f.At("namespace").Is(parent.Namespace, check.PathSegment)
			}
		},
		OnUpdate: func(f check.Field, a, old *networkingv1.IPAddress) {
			check.Immutable(f.At("spec.parentRef"), a.Spec.ParentRef, old.Spec.ParentRef)
		},
	}.Validate,
	Columns: []rest.Column[*networkingv1.IPAddress]{
		column.Name[*networkingv1.IPAddress](),
		column.Text("ParentRef", "The object that has the address.", func(a *networkingv1.IPAddress) string {
			p := a.Spec.ParentRef
			parts := []string{strings.ToLower(schema.GroupResource{Group: p.Group, Resource: p.Resource}.String()), p.Namespace, p.Name}
			return strings.Join(slices.DeleteFunc(parts, func(s string) bool { return s == "" }), "/")
		}),
	},
}

// isCanonicalIP gives each address one name, so that etcd's keys keep it from being taken twice.
func isCanonicalIP(name string, _ bool) []string {
	if ip, err := netip.ParseAddr(name); err != nil || ip.String() != name || ip.Zone() != "" || ip.Is4In6() {
		return []string{"must be an IP address in its shortest, lower-case spelling"}
	}
	return nil
}

type serviceCIDR = networkingv1.ServiceCIDR

// ServiceCIDRs declares the ranges from which Services get their addresses.
var ServiceCIDRs = rest.Resource[serviceCIDR]{
	Names:    declare.ClusterWide(v1, "servicecidrs"),
	Policy:   rest.Policy{KeepStatusOnCreate: true},
	Validate: declare.Rules[serviceCIDR]{OnCreate: checkRanges, OnUpdate: checkRangesUpdate}.Validate,
	Status:   &rest.Part[*serviceCIDR]{Prepare: declare.KeepMetadata[*serviceCIDR]},
	Columns:  column.Table(column.Text("CIDRs", "The ranges.", func(c *serviceCIDR) string { return strings.Join(c.Spec.CIDRs, ",") })),
}

func checkRanges(f check.Field, c *serviceCIDR) {
	f = f.At("spec.cidrs")
	if !f.NeedIf(len(c.Spec.CIDRs) == 0) {
		return
	}
	wellFormed := len(c.Spec.CIDRs) > 2 || f.Passes(func() {
		for f, cidr := range check.Each(f, c.Spec.CIDRs) {
			f.Add(validation.IsValidCIDR(f.Path(), *cidr)...)
		}
	})
	if wellFormed {
		f.OnePerFamily(c.Spec.CIDRs)
	}
}

// checkRangesUpdate allows only the step from one family to two.
func checkRangesUpdate(f check.Field, c, old *serviceCIDR) {
	list, cidrs, was := f.At("spec.cidrs"), c.Spec.CIDRs, old.Spec.CIDRs
	if len(cidrs) < len(was) || len(cidrs) > 2 {
		check.Immutable(list, cidrs, was)
		return
	}
	for i := range was {
		check.Immutable(list.Index(i), cidrs[i], was[i])
	}
	if len(cidrs) > len(was) {
		checkRanges(f, c)
	}
}
