package streams

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/proxy"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/rest"
)

// OfNodes returns the proxy to a node's kubelet, or to another of its ports.
func (r *Relay) OfNodes() rest.Subresource {
	return proxyStream("NodeProxyOptions", func(path string) runtime.Object { return &corev1.NodeProxyOptions{Path: path} }, r.nodeTarget)
}

// OfServices returns the proxy to one of a Service's pods.
func (r *Relay) OfServices() rest.Subresource {
	return proxyStream("ServiceProxyOptions", func(path string) runtime.Object { return &corev1.ServiceProxyOptions{Path: path} }, r.serviceTarget)
}

// A locator finds the host and port behind a name and an optional port, and how to get there. It leaves the
// scheme empty unless it knows better than the client.
type locator func(c *rest.Call, name, port string) (*url.URL, http.RoundTripper, error)

func proxyStream(kind string, options func(path string) runtime.Object, locate locator) rest.Stream {
	return rest.Stream{
		Name: "proxy", Kind: kind, Verbs: []string{"create", "delete", "get", "patch", "update"},
		Options: func(_ url.Values, tail string) (runtime.Object, error) { return options(tail), nil },
		Serve: func(c *rest.Call, _ runtime.Object, w http.ResponseWriter, req *http.Request) error {
			scheme, name, port, ok := utilnet.SplitSchemeNamePort(c.Name)
			if !ok {
				return apierrors.NewBadRequest(fmt.Sprintf("%q is not NAME, NAME:PORT or SCHEME:NAME:PORT", c.Name))
			}
			target, transport, err := locate(c, name, port)
			if err != nil {
				return err
			}
			target.Scheme, target.Path, target.RawQuery = cmp.Or(target.Scheme, scheme, "http"), request.From(c.Context).Tail, req.URL.RawQuery
			handler := newHandler(target, transport)
			handler.WrapTransport = true // rewrites links and redirects so that they lead through the proxy
			handler.ServeHTTP(w, withoutCredentials(req))
			return nil
		},
	}
}

func newHandler(target *url.URL, transport http.RoundTripper) *proxy.UpgradeAwareHandler {
	return proxy.NewUpgradeAwareHandler(target, transport, false, false, failure{})
}

type failure struct{}

func (failure) Error(w http.ResponseWriter, req *http.Request, err error) { request.Fail(w, req, err) }

// withoutCredentials keeps from a backend what it could use to act as the client.
func withoutCredentials(req *http.Request) *http.Request {
	req = req.Clone(req.Context())
	for name := range req.Header {
		if name == "Authorization" || strings.HasPrefix(name, "Impersonate-") || strings.HasPrefix(name, "X-Remote-") {
			delete(req.Header, name)
		}
	}
	return req
}

// reachable keeps the proxy from being turned on the apiserver's own host or its link.
func reachable(ip string) error {
	if addr, err := netip.ParseAddr(ip); err != nil || !addr.IsGlobalUnicast() {
		return apierrors.NewBadRequest(fmt.Sprintf("the proxy does not connect to the address %q", ip))
	}
	return nil
}

func (r *Relay) podTarget(c *rest.Call, name, port string) (*url.URL, http.RoundTripper, error) {
	pod, err := rest.ClientFor[corev1.Pod](c.Registry).Get(c.Context, c.Namespace, name)
	if err != nil {
		return nil, nil, err
	}
	for _, container := range pod.Spec.Containers {
		if port == "" && len(container.Ports) > 0 {
			port = strconv.Itoa(int(container.Ports[0].ContainerPort))
		}
	}
	// Without a port, the address ends in a colon, which stands for the scheme's own.
	return &url.URL{Host: net.JoinHostPort(pod.Status.PodIP, port)}, r.workload, reachable(pod.Status.PodIP)
}

func (r *Relay) nodeTarget(c *rest.Call, name, port string) (*url.URL, http.RoundTripper, error) {
	kubelet, err := r.kubeletOf(c, name)
	if err != nil {
		return nil, nil, err
	}
	ips, err := net.DefaultResolver.LookupHost(c.Context, kubelet.Hostname())
	if err != nil {
		return nil, nil, apierrors.NewBadRequest(fmt.Sprintf("finding the address of node %s: %v", name, err))
	}
	for _, ip := range ips {
		if err := reachable(ip); err != nil {
			return nil, nil, err
		}
	}
	if port == "" || port == kubelet.Port() {
		return kubelet, r.kubelet, nil
	}
	return &url.URL{Host: net.JoinHostPort(ips[0], port)}, r.workload, nil
}

func (r *Relay) serviceTarget(c *rest.Call, name, port string) (*url.URL, http.RoundTripper, error) {
	svc, err := rest.ClientFor[corev1.Service](c.Registry).Get(c.Context, c.Namespace, name)
	if err != nil {
		return nil, nil, err
	}
	for _, p := range svc.Spec.Ports {
		if strconv.Itoa(int(p.Port)) == port {
			port = p.Name
			break
		}
	}
	owned := labels.SelectorFromSet(labels.Set{discoveryv1.LabelServiceName: name})
	list, err := rest.ClientFor[discoveryv1.EndpointSlice](c.Registry).List(c.Context, c.Namespace, owned)
	if err != nil {
		return nil, nil, err
	}
	for _, i := range rand.Perm(len(list)) {
		slice := list[i]
		p := slices.IndexFunc(slice.Ports, func(p discoveryv1.EndpointPort) bool { return *p.Name == port && p.Port != nil })
		for _, j := range rand.Perm(len(slice.Endpoints)) {
			if e := &slice.Endpoints[j]; p >= 0 && ptr.Deref(e.Conditions.Ready, true) && isPod(c, e) {
				return &url.URL{Host: net.JoinHostPort(e.Addresses[0], strconv.Itoa(int(*slice.Ports[p].Port)))}, r.workload, nil
			}
		}
	}
	return nil, nil, apierrors.NewServiceUnavailable(fmt.Sprintf("no endpoints available for service %q", c.Name)) // clients wait on these words
}

// isPod confirms an endpoint, because whoever can write one could otherwise aim the proxy anywhere.
func isPod(c *rest.Call, e *discoveryv1.Endpoint) bool {
	if e.TargetRef == nil || e.TargetRef.Kind != "Pod" || reachable(e.Addresses[0]) != nil {
		return false
	}
	pod, err := rest.ClientFor[corev1.Pod](c.Registry).Get(c.Context, c.Namespace, e.TargetRef.Name)
	return err == nil && slices.Contains(pod.Status.PodIPs, corev1.PodIP{IP: e.Addresses[0]})
}
