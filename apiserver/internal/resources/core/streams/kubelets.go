// Package streams serves the subresources that relay a connection: a pod's log, exec, attach and port-forward,
// which go to its kubelet, and the proxies to pods, Services and nodes.
package streams

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/transport"

	"kermo.dev/apiserver/internal/rest"
)

// Options say how to reach kubelets.
type Options struct {
	// CertFile and KeyFile are read again when they change. Without a CAFile, kubelets are not verified.
	CertFile, KeyFile, CAFile string
	// AddressTypes are the types of a node's addresses to use, the best first.
	AddressTypes []string
	// Port is for a node that does not report its kubelet's.
	Port int32
	// Timeout bounds the making of a connection.
	Timeout time.Duration
}

// Relay declares the streams.
type Relay struct {
	options Options
	// Only these two present the apiserver's certificate.
	kubelet, unverifiedKubelet http.RoundTripper
	// workload reaches pods and other ports of nodes, whose certificates nothing vouches for.
	workload http.RoundTripper
}

// New checks the options and returns a relay.
func New(o Options) (*Relay, error) {
	// A kept connection must be dropped before the certificate that opened it ends, however short its life.
	transport.CertCallbackRefreshDuration = 10 * time.Second
	dialer := &transport.DialHolder{Dial: (&net.Dialer{Timeout: o.Timeout, KeepAlive: 30 * time.Second}).DialContext}
	connect := func(caFile string) (http.RoundTripper, error) {
		return transport.New(&transport.Config{DialHolder: dialer, DisableCompression: true, TLS: transport.TLSConfig{
			NextProtos: []string{"http/1.1"}, // HTTP/2 cannot upgrade a connection
			CertFile:   o.CertFile, KeyFile: o.KeyFile, ReloadTLSFiles: o.CertFile != "", CAFile: caFile, Insecure: caFile == "",
		}})
	}
	r := &Relay{options: o, workload: &http.Transport{
		DialContext: dialer.Dial, TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
		TLSHandshakeTimeout: 10 * time.Second, IdleConnTimeout: 90 * time.Second, DisableCompression: true,
	}}
	var err error
	if r.kubelet, err = connect(o.CAFile); err == nil {
		r.unverifiedKubelet, err = connect("")
	}
	if err != nil {
		return nil, fmt.Errorf("loading the --kubelet-client-* and --kubelet-certificate-authority files: %w", err)
	}
	return r, nil
}

// kubeletOf returns the URL of a node's kubelet.
func (r *Relay) kubeletOf(c *rest.Call, name string) (*url.URL, error) {
	node, err := rest.ClientFor[corev1.Node](c.Registry).Get(c.Context, "", name)
	if err != nil {
		return nil, err
	}
	port := strconv.Itoa(int(cmp.Or(node.Status.DaemonEndpoints.KubeletEndpoint.Port, r.options.Port)))
	for _, kind := range r.options.AddressTypes {
		for _, address := range node.Status.Addresses {
			if string(address.Type) == kind {
				return &url.URL{Scheme: "https", Host: net.JoinHostPort(address.Address, port)}, nil
			}
		}
	}
	return nil, apierrors.NewInternalError(fmt.Errorf("node %s has no address of the types in --kubelet-preferred-address-types, %v", name, r.options.AddressTypes))
}
