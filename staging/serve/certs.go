package serve

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	certutil "k8s.io/client-go/util/cert"

	"kermo.dev/staging/configfile"
)

const reloadInterval = time.Second

// Reloading is a value parsed from files. It follows them as they change, and keeps the last good
// value while they are missing or half written.
type Reloading[T any] struct {
	paths []string
	parse func(contents [][]byte) (T, error)

	mu       sync.Mutex
	value    T
	contents [][]byte
	checked  time.Time
	failure  string
}

// Reload parses text files now, and again whenever Get finds that they have changed.
func Reload[T any](parse func(contents [][]byte) (T, error), paths ...string) (*Reloading[T], error) {
	r := &Reloading[T]{paths: paths, parse: parse}
	if err := r.load(); err != nil {
		return nil, err
	}
	return r, nil
}

// LoadCertificate loads a certificate and its key, which may be in one file.
func LoadCertificate(certFile, keyFile string) (*Reloading[*tls.Certificate], error) {
	return Reload(func(pems [][]byte) (*tls.Certificate, error) {
		cert, err := tls.X509KeyPair(pems[0], pems[1])
		return &cert, err
	}, certFile, keyFile)
}

// LoadCAPool loads a bundle of CA certificates.
func LoadCAPool(file string) (*Reloading[*x509.CertPool], error) {
	return Reload(func(pems [][]byte) (*x509.CertPool, error) { return certutil.NewPoolFromBytes(pems[0]) }, file)
}

// Get returns the current value. It looks at the files at most once a second.
func (r *Reloading[T]) Get() T {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.checked) < reloadInterval {
		return r.value
	}
	if err := r.load(); err == nil {
		r.failure = ""
	} else if err.Error() != r.failure {
		r.failure = err.Error()
		zap.L().Warn("cannot reload a file; its earlier content stays in use", zap.Error(err))
	}
	return r.value
}

func (r *Reloading[T]) load() (err error) {
	r.checked = time.Now()
	contents := make([][]byte, len(r.paths))
	for i, path := range r.paths {
		if contents[i], err = configfile.ReadText(path); err != nil {
			return err
		}
	}
	if slices.EqualFunc(contents, r.contents, bytes.Equal) {
		return nil
	}
	value, err := r.parse(contents)
	if err != nil {
		return fmt.Errorf("%s: %w", strings.Join(r.paths, " and "), err)
	}
	r.value, r.contents = value, contents
	return nil
}

// SelfSigned makes a serving certificate for host names and addresses. It lives in memory only.
func SelfSigned(hosts ...string) (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "kermo-self-signed"},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(10, 0, 0),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, err
}

// TLSConfig returns a server's configuration. minVersion and cipherSuites are spelled as in
// --tls-min-version and --tls-cipher-suites, and may be empty. It asks for a client certificate but
// does not verify it: an Authenticator does, on each request.
func TLSConfig(certificate func() *tls.Certificate, minVersion string, cipherSuites []string) (*tls.Config, error) {
	config := &tls.Config{
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return certificate(), nil },
		ClientAuth:     tls.RequestClientCert,
		NextProtos:     []string{"h2", "http/1.1"},
	}
	versions := map[string]uint16{
		"": tls.VersionTLS12, "VersionTLS10": tls.VersionTLS10, "VersionTLS11": tls.VersionTLS11,
		"VersionTLS12": tls.VersionTLS12, "VersionTLS13": tls.VersionTLS13,
	}
	if config.MinVersion = versions[minVersion]; config.MinVersion == 0 {
		return nil, fmt.Errorf("unknown TLS version %q; use VersionTLS12 or VersionTLS13", minVersion)
	}
	suites := slices.Concat(tls.CipherSuites(), tls.InsecureCipherSuites())
	for _, name := range cipherSuites {
		// The ChaCha20 suites have an older name, without the hash.
		i := slices.IndexFunc(suites, func(s *tls.CipherSuite) bool {
			return s.Name == strings.TrimSuffix(name, "_POLY1305")+"_POLY1305_SHA256" || s.Name == name
		})
		if i < 0 {
			return nil, fmt.Errorf("unknown TLS cipher suite %q", name)
		}
		config.CipherSuites = append(config.CipherSuites, suites[i].ID)
	}
	return config, nil
}
