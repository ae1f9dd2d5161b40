package check

import (
	"net/netip"
	"path"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	netutils "k8s.io/utils/net"
)

// Format returns what is wrong with a string, as the Is functions of apimachinery do.
type Format func(string) []string

// The formats that most names have.
var (
	Label         = orPlain(validation.IsDNS1123Label)
	Subdomain     = orPlain(validation.IsDNS1123Subdomain)
	QualifiedName = orPlain(content.IsLabelKey)
	LabelValue    = orPlain(content.IsLabelValue)
	PathSegment   = Format(content.IsPathSegmentName)
)

// orPlain spares format, which runs a regular expression, the usual lower-case word that all of them accept.
func orPlain(format Format) Format {
	return func(s string) []string {
		if s == "" || len(s) > 63 || s[0] == '-' || s[len(s)-1] == '-' {
			return format(s)
		}
		for _, c := range []byte(s) {
			if (c < 'a' || c > 'z') && (c < '0' || c > '9') && c != '-' {
				return format(s)
			}
		}
		return nil
	}
}

// Is requires a format, and reports whether the value has it.
func (f Field) Is(value string, format Format) bool {
	faults := format(value)
	for _, why := range faults {
		f.Invalid(value, why)
	}
	return len(faults) == 0
}

// NeedIs is Is, but an empty value counts as missing.
func (f Field) NeedIs(value string, format Format) bool { return f.Need(value) && f.Is(value, format) }

// EmptyOr is Is for a string that may be empty.
func (f Field) EmptyOr(value string, format Format) bool { return value == "" || f.Is(value, format) }

// NilOr is Is for an optional field.
func (f Field) NilOr(value *string, format Format) bool { return value == nil || f.Is(*value, format) }

// MaxItems limits a list's length, and reports whether it is within the limit.
func (f Field) MaxItems(length, limit int) bool {
	if length > limit {
		f.Add(field.TooMany(f.Path(), length, limit))
	}
	return length <= limit
}

// IP requires an address in a field that has always allowed leading zeros, and reports whether it is one.
func (f Field) IP(value string) bool {
	errs := validation.IsValidIPForLegacyField(f.Path(), value, false, nil)
	f.Add(errs...)
	return len(errs) == 0
}

// CIDR is IP for a range.
func (f Field) CIDR(value string) bool {
	errs := validation.IsValidCIDRForLegacyField(f.Path(), value, false, nil)
	f.Add(errs...)
	return len(errs) == 0
}

// NoBacksteps refuses a path with a ".." part.
func (f Field) NoBacksteps(value string) {
	if strings.Contains(value, "..") && slices.Contains(strings.Split(value, "/"), "..") {
		f.Invalid(value, `must not have a ".." part`)
	}
}

// Descending requires a path that stays below the folder that it starts from.
func (f Field) Descending(value string) {
	if path.IsAbs(value) {
		f.Invalid(value, "must be relative")
	}
	f.NoBacksteps(value)
}

// DriverName requires the name of a CSI or device driver.
func (f Field) DriverName(name string) {
	f.Need(name)
	f.MaxBytes(len(name), 63)
	f.Is(strings.ToLower(name), Subdomain)
}

// WarnIP warns of an address that programs may read in different ways.
func (f Field) WarnIP(value string) {
	if ip, err := netip.ParseAddr(value); value != "" && (err != nil || !ip.Is4()) {
		f.AddWarnings(validation.GetWarningsForIP(f.Path(), value)...)
	}
}

// WarnCIDR is WarnIP for a range.
func (f Field) WarnCIDR(value string) {
	f.AddWarnings(validation.GetWarningsForCIDR(f.Path(), value)...)
}

// ReachableIP requires an address that another host can send to.
func (f Field) ReachableIP(value string) {
	switch ip := netutils.ParseIPSloppy(value); {
	case ip == nil:
		f.Invalid(value, "must be an IP address")
	case ip.IsUnspecified(), ip.IsLoopback(), ip.IsLinkLocalUnicast(), ip.IsLinkLocalMulticast():
		f.Invalid(value, "must not be unspecified, loopback or link-local")
	}
}

// OnePerFamily requires that a list of addresses or ranges has no more than one for IPv4 and one for IPv6.
func (f Field) OnePerFamily(values []string) {
	isV6 := func(s string) bool { return netutils.IsIPv6String(s) || netutils.IsIPv6CIDRString(s) }
	if len(values) > 2 || len(values) == 2 && isV6(values[0]) == isV6(values[1]) {
		f.Invalid(values, "can have one entry for IPv4 and one for IPv6, no more")
	}
}

// BalancerAddress checks where a load balancer says it can be reached.
func (f Field) BalancerAddress(ip, hostname string) {
	if ip != "" {
		f.At("ip").IP(ip)
	}
	f.At("hostname").EmptyOr(hostname, Hostname)
}

// Hostname is the format of a DNS name that cannot be taken for an address.
func Hostname(name string) []string {
	if netutils.ParseIPSloppy(name) != nil {
		return []string{"must be a DNS name, not an IP address"}
	}
	return Subdomain(name)
}
