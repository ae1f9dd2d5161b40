package networking

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

type ingress = networkingv1.Ingress

const classAnnotation = "kubernetes.io/ingress.class"

// Ingresses declares the routes of HTTP into the cluster.
var Ingresses = rest.Resource[ingress]{
	Names:       declare.Namespaced(v1, "ingresses", "ing"),
	Policy:      rest.Policy{StoragePrefix: "ingress", Incompatible: []string{"extensions/v1beta1", "networking.k8s.io/v1beta1"}},
	SpecChanged: func(i, old *ingress) bool { return !check.Equal(&i.Spec, &old.Spec) },
	Validate: declare.Rules[ingress]{
		Always: checkIngress,
		OnCreate: func(f check.Field, i *ingress) {
			if class, ok := i.Annotations[classAnnotation]; ok && i.Spec.IngressClassName == nil {
				f.At("metadata.annotations").Key(classAnnotation).Warn("is deprecated; set spec.ingressClassName")
			} else if ok && class != *i.Spec.IngressClassName {
				f.At("annotations").At(classAnnotation).Invalid(class, "must agree with spec.ingressClassName")
			}
		},
	}.Validate,
	Status: &rest.Part[*ingress]{Validate: declare.Always(func(f check.Field, i *ingress) {
		for f, point := range check.Each(f.At("status.loadBalancer.ingress"), i.Status.LoadBalancer.Ingress) {
			f.BalancerAddress(point.IP, point.Hostname)
		}
	})},
	Columns: column.Table(
		column.Text("Class", "Who serves it.", func(i *ingress) string { return ptr.Deref(i.Spec.IngressClassName, column.None) }),
		column.Text("Hosts", "The names that it answers to.", hostsCell),
		column.Text("Address", "Where it is reached.", func(i *ingress) string {
			return strings.Join(column.Addresses(i.Status.LoadBalancer.Ingress, func(p networkingv1.IngressLoadBalancerIngress) (string, string) {
				return p.IP, p.Hostname
			}), ",")
		}),
		column.Text("Ports", "The ports that it is reached on.", func(i *ingress) string {
			if len(i.Spec.TLS) > 0 {
				return "80, 443"
			}
			return "80"
		}),
	),
}

func hostsCell(i *ingress) string {
	var hosts []string
	for _, rule := range i.Spec.Rules {
		if len(hosts) == 3 {
			return fmt.Sprintf("%s + %d more...", strings.Join(hosts, ","), len(i.Spec.Rules)-3)
		}
		if rule.Host != "" {
			hosts = append(hosts, rule.Host)
		}
	}
	return cmp.Or(strings.Join(hosts, ","), "*")
}

func orWildcard(format check.Format) check.Format {
	return func(host string) []string {
		if strings.Contains(host, "*") {
			return validation.IsWildcardDNS1123Subdomain(host)
		}
		return format(host)
	}
}

func checkIngress(f check.Field, i *ingress) {
	f, spec := f.At("spec"), &i.Spec
	if spec.DefaultBackend != nil {
		checkBackend(f.At("defaultBackend"), spec.DefaultBackend)
	} else if len(spec.Rules) == 0 {
		f.Invalid(spec.Rules, "needs rules or a defaultBackend")
	}
	f.At("ingressClassName").NilOr(spec.IngressClassName, check.Subdomain)
	for f, tls := range check.Each(f.At("tls"), spec.TLS) {
		for f, host := range check.Each(f.At("hosts"), tls.Hosts) {
			f.Is(*host, orWildcard(check.Subdomain))
		}
		f.At("secretName").EmptyOr(tls.SecretName, check.Subdomain)
	}
	for f, rule := range check.Each(f.At("rules"), spec.Rules) {
		f.At("host").EmptyOr(rule.Host, orWildcard(check.Hostname))
		if rule.HTTP != nil && f.At("http.paths").NeedIf(len(rule.HTTP.Paths) == 0) {
			for f, path := range check.Each(f.At("http.paths"), rule.HTTP.Paths) {
				checkPath(f, path)
			}
		}
	}
}

func checkPath(f check.Field, p *networkingv1.HTTPIngressPath) {
	if !f.At("pathType").NeedIf(p.PathType == nil) {
		return
	}
	checkBackend(f.At("backend"), &p.Backend)
	if !check.OneOf(f.At("pathType"), *p.PathType, "Exact", "ImplementationSpecific", "Prefix") {
		return
	}
	portable := *p.PathType != networkingv1.PathTypeImplementationSpecific
	if !strings.HasPrefix(p.Path, "/") && (portable || p.Path != "") {
		f.At("path").Invalid(p.Path, "must start with a slash")
	}
	if portable && (strings.Contains(p.Path, "//") || strings.Contains(strings.ToLower(p.Path), "%2f") ||
		slices.ContainsFunc(strings.Split(p.Path, "/")[1:], func(part string) bool { return part == "." || part == ".." })) {
		f.At("path").Invalid(p.Path, `must have no "//", "%2f", "." or ".." part`)
	}
}

func checkBackend(f check.Field, b *networkingv1.IngressBackend) {
	switch {
	case (b.Service == nil) == (b.Resource == nil):
		f.Invalid("", "needs exactly one of service and resource")
	case b.Resource != nil:
		checkReference(f.At("resource"), b.Resource.APIGroup, b.Resource.Kind, b.Resource.Name)
	default:
		f.At("service.name").NeedIs(b.Service.Name, validation.IsDNS1035Label)
		switch port := b.Service.Port; {
		case port.Name != "" && port.Number != 0:
			f.Invalid("", "the port has a name or a number, not both")
		case port.Name != "":
			f.At("service.port.name").Is(port.Name, validation.IsValidPortName)
		case port.Number != 0:
			f.At("service.port.number").Port(port.Number)
		default:
			f.Required("the port needs a name or a number")
		}
	}
}

func checkReference(f check.Field, group *string, kind, name string) {
	f.At("apiGroup").NilOr(group, check.Subdomain)
	f.At("kind").NeedIs(kind, check.PathSegment)
	f.At("name").NeedIs(name, check.PathSegment)
}
