package callout

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/json"
)

// maxReply bounds a webhook's reply. It leaves room for a patch, in base64,
// that replaces an object of the largest size.
const maxReply = 8 << 20

// Webhook is a server that answers a JSON review with another.
type Webhook struct {
	url       string
	transport func() (*http.Transport, error)
}

// Webhook prepares calls to a URL or, if service is set, to that path on it.
func (d *Dialer) Webhook(service *Service, address string, caBundle []byte) *Webhook {
	if service != nil {
		address = service.URL() + "/" + address
	}
	// Servers expect the path as upstream cleans it: envtest's own starts with two slashes.
	if parsed, err := url.Parse(address); err == nil {
		parsed.Path = path.Clean("/" + parsed.Path)
		address = parsed.String()
	}
	return &Webhook{url: address, transport: sync.OnceValues(func() (*http.Transport, error) {
		config, err := Trusting(caBundle)
		return d.Transport(service, config), err
	})}
}

// Trusting returns a TLS configuration that trusts the authorities of a
// caBundle, or the system's if it is empty.
func Trusting(caBundle []byte) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if len(caBundle) > 0 {
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(caBundle) {
			return nil, errors.New("its caBundle holds no PEM certificate")
		}
	}
	return config, nil
}

// staysOnServer lets a web framework add its trailing slash, and no review go elsewhere.
func staysOnServer(next *http.Request, via []*http.Request) error {
	if len(via) > 2 || next.URL.Scheme != "https" || next.URL.Host != via[0].URL.Host {
		return http.ErrUseLastResponse
	}
	return nil
}

// Post sends a review and returns the reply.
func Post[Review any](ctx context.Context, w *Webhook, timeout time.Duration, review *Review) (*Review, error) {
	transport, err := w.transport()
	if err != nil {
		return nil, err
	}
	body, err := json.Marshal(review)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, w.url+"?timeout="+timeout.String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("Accept", "application/json")
	// This unsent header lets the transport repeat a call that met a connection
	// which the server had just closed. Reviews may be repeated anyway.
	request.Header["Idempotency-Key"] = nil
	response, err := (&http.Client{Transport: transport, CheckRedirect: staysOnServer}).Do(request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	body, err = io.ReadAll(io.LimitReader(response.Body, maxReply+1))
	switch {
	case err != nil:
		return nil, fmt.Errorf("reading the reply of %s: %w", w.url, err)
	case len(body) > maxReply:
		return nil, fmt.Errorf("the reply of %s is longer than %d bytes", w.url, maxReply)
	case response.StatusCode/100 != 2:
		return nil, fmt.Errorf("%s answered %s: %.200q", w.url, response.Status, body)
	}
	reply := new(Review)
	if err := json.Unmarshal(body, reply); err != nil {
		return nil, fmt.Errorf("the reply of %s is not a review: %w", w.url, err)
	}
	return reply, nil
}
