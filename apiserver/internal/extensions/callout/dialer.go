// Package callout reaches the servers that extend the API: admission webhooks,
// conversion webhooks and aggregated apiservers. Each is named by a URL or by a
// Service, and is always spoken to over TLS.
package callout

import (
	"context"
	"crypto/tls"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/rest"
)

// Service names one port of a Service.
type Service struct {
	Namespace, Name string
	Port            int32
}

// Host is the name for which the server's certificate must be valid.
func (s Service) Host() string { return s.Name + "." + s.Namespace + ".svc" }

// URL is the address of the server for a transport made by Dialer.Transport.
func (s Service) URL() string { return "https://" + hostPort(s.Host(), s.Port) }

func hostPort(host string, port int32) string { return net.JoinHostPort(host, strconv.Itoa(int(port))) }

// Dialer finds Services without DNS, which a control-plane host may not have.
type Dialer struct {
	Registry *rest.Registry
	// ViaEndpoints dials a ready endpoint, for hosts that run no Service proxy.
	ViaEndpoints bool
}

// Transport returns a transport that leads to service or, if that is nil, to
// the host of each request. It speaks HTTP/1.1, so that concurrent calls spread
// over a Service's endpoints.
func (d *Dialer) Transport(service *Service, config *tls.Config) *http.Transport {
	dialer := &net.Dialer{Timeout: 10 * time.Second, KeepAlive: 15 * time.Second}
	transport := &http.Transport{
		TLSClientConfig: config, TLSHandshakeTimeout: 10 * time.Second,
		MaxIdleConnsPerHost: 32, IdleConnTimeout: 90 * time.Second,
		DialContext: dialer.DialContext, Proxy: http.ProxyFromEnvironment,
	}
	if service != nil {
		transport.Proxy = nil
		transport.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
			address, err := d.resolve(ctx, *service)
			if err != nil {
				return nil, err
			}
			return dialer.DialContext(ctx, network, address)
		}
	}
	return transport
}

// UnreachableError says why a Service leads nowhere, with the reason that an
// APIService's condition gives for it.
type UnreachableError struct{ Reason, Message string }

func (e *UnreachableError) Error() string { return e.Message }

func unreachable(reason string, s Service, problem string) error {
	return &UnreachableError{reason, fmt.Sprintf("service %s/%s %s", s.Namespace, s.Name, problem)}
}

// Check returns an error if the Service is missing or has no ready endpoint.
func (d *Dialer) Check(ctx context.Context, s Service) error {
	direct := Dialer{Registry: d.Registry, ViaEndpoints: true}
	_, err := direct.resolve(ctx, s)
	return err
}

func (d *Dialer) resolve(ctx context.Context, s Service) (string, error) {
	service, err := rest.ClientFor[corev1.Service](d.Registry).Get(ctx, s.Namespace, s.Name)
	if err != nil {
		return "", unreachable("ServiceNotFound", s, "cannot be read: "+err.Error())
	}
	if service.Spec.Type == corev1.ServiceTypeExternalName {
		return hostPort(service.Spec.ExternalName, s.Port), nil
	}
	i := slices.IndexFunc(service.Spec.Ports, func(p corev1.ServicePort) bool { return p.Port == s.Port })
	if i < 0 {
		return "", unreachable("ServicePortError", s, fmt.Sprintf("has no port %d", s.Port))
	}
	if ip := service.Spec.ClusterIP; !d.ViaEndpoints && ip != corev1.ClusterIPNone {
		return hostPort(ip, s.Port), nil
	}
	return d.pickEndpoint(ctx, s, service.Spec.Ports[i].Name)
}

func (d *Dialer) pickEndpoint(ctx context.Context, s Service, portName string) (string, error) {
	owned := labels.SelectorFromSet(labels.Set{discoveryv1.LabelServiceName: s.Name})
	found, err := rest.ClientFor[discoveryv1.EndpointSlice](d.Registry).List(ctx, s.Namespace, owned)
	if err != nil {
		return "", err
	}
	if len(found) == 0 {
		return "", unreachable("EndpointsNotFound", s, "has no EndpointSlice")
	}
	var addresses []string
	for _, slice := range found {
		for _, port := range slice.Ports {
			for _, endpoint := range slice.Endpoints {
				if ptr.Deref(port.Name, "") == portName && port.Port != nil && ptr.Deref(endpoint.Conditions.Ready, true) && len(endpoint.Addresses) > 0 {
					addresses = append(addresses, hostPort(endpoint.Addresses[0], *port.Port))
				}
			}
		}
	}
	if len(addresses) == 0 {
		return "", unreachable("MissingEndpoints", s, "has no ready endpoint")
	}
	return addresses[rand.IntN(len(addresses))], nil
}
