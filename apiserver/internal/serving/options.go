// Package serving is the apiserver's port: TLS, the deadline and the metrics of each request, and
// a stop that lets requests finish.
package serving

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/pflag"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"kermo.dev/staging/serve"
)

// Options are upstream's flags for the port.
type Options struct {
	BindAddress       net.IP
	SecurePort        int
	CertFile, KeyFile string
	CertDir           string
	MinVersion        string
	CipherSuites      []string
	DisableHTTP2      bool
	MaxStreams        int
	StrictTransport   []string
	RequestTimeout    time.Duration
}

// AddFlags declares them.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	flags.IPVar(&o.BindAddress, "bind-address", net.IPv4zero, "Address to listen on.")
	flags.IntVar(&o.SecurePort, "secure-port", 6443, "Port to serve HTTPS on.")
	flags.StringVar(&o.CertFile, "tls-cert-file", "", "Serving certificate, followed by its intermediates. It is reloaded when it changes.")
	flags.StringVar(&o.KeyFile, "tls-private-key-file", "", "Key of the serving certificate.")
	flags.StringVar(&o.CertDir, "cert-dir", "/var/run/kubernetes",
		"Folder with apiserver.crt and apiserver.key, used without --tls-cert-file. A self-signed pair is made if there is none.")
	flags.StringVar(&o.MinVersion, "tls-min-version", "", "Oldest TLS version to accept: VersionTLS12 (the default) or VersionTLS13.")
	flags.StringSliceVar(&o.CipherSuites, "tls-cipher-suites", nil, "Cipher suites to accept for TLS 1.2. The default is Go's.")
	flags.BoolVar(&o.DisableHTTP2, "disable-http2-serving", false, "Serve only HTTP/1.1.")
	flags.IntVar(&o.MaxStreams, "http2-max-streams-per-connection", 0, "Most requests at once on one HTTP/2 connection. 0 means 1000.")
	flags.StringSliceVar(&o.StrictTransport, "strict-transport-security-directives", nil, "Directives of the Strict-Transport-Security header.")
	flags.DurationVar(&o.RequestTimeout, "request-timeout", time.Minute, "Deadline of every request but watches, logs, exec and proxies.")
}

func (o *Options) check() error {
	switch {
	case o.SecurePort < 1 || o.SecurePort > 65535:
		return fmt.Errorf("--secure-port %d is not between 1 and 65535", o.SecurePort)
	case (o.CertFile == "") != (o.KeyFile == ""):
		return errors.New("--tls-cert-file and --tls-private-key-file must be given together")
	case o.RequestTimeout <= 0:
		return errors.New("--request-timeout must be positive")
	}
	return nil
}

func (o *Options) tlsConfig() (*tls.Config, error) {
	certFile, keyFile := o.CertFile, o.KeyFile
	if certFile == "" {
		certFile, keyFile = filepath.Join(o.CertDir, "apiserver.crt"), filepath.Join(o.CertDir, "apiserver.key")
		if err := o.selfSignIfMissing(certFile, keyFile); err != nil {
			return nil, fmt.Errorf("making a self-signed certificate in --cert-dir: %w", err)
		}
	}
	certificate, err := serve.LoadCertificate(certFile, keyFile)
	if err != nil {
		return nil, fmt.Errorf("loading the serving certificate: %w", err)
	}
	config, err := serve.TLSConfig(certificate.Get, o.MinVersion, o.CipherSuites)
	if err == nil && o.DisableHTTP2 {
		config.NextProtos = []string{"http/1.1"}
	}
	return config, err
}

func (o *Options) selfSignIfMissing(certFile, keyFile string) error {
	if _, err := os.Stat(certFile); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	addresses := []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback}
	if !o.BindAddress.IsUnspecified() {
		addresses = append(addresses, o.BindAddress)
	}
	cert, key, err := certutil.GenerateSelfSignedCertKey("localhost", addresses, []string{"kubernetes", "kubernetes.default", "kubernetes.default.svc"})
	if err != nil {
		return err
	}
	if err := keyutil.WriteKey(keyFile, key); err != nil {
		return err
	}
	return certutil.WriteCert(certFile, cert)
}
