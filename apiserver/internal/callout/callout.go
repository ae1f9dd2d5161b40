// Package callout posts JSON to a webhook that a kubeconfig file describes, as the token,
// authorization and audit webhooks are.
package callout

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"k8s.io/client-go/rest"

	"kermo.dev/staging/kube"
)

const (
	maxAnswer    = 1 << 20
	attempts     = 3
	firstBackoff = 100 * time.Millisecond
)

// A Webhook is one remote endpoint.
type Webhook struct {
	url     string
	client  *http.Client
	timeout time.Duration
}

// New reads a kubeconfig. The timeout bounds a whole Post, with its retries.
func New(kubeconfig string, timeout time.Duration) (*Webhook, error) {
	config, err := kube.LoadConfig(kubeconfig, "")
	if err != nil {
		return nil, err
	}
	url, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", kubeconfig, err)
	}
	transport, err := rest.TransportFor(config)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", kubeconfig, err)
	}
	// A redirect would hand the body, which may hold a token, to a server that nobody configured.
	stay := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &Webhook{url: url.String(), client: &http.Client{Transport: transport, CheckRedirect: stay}, timeout: timeout}, nil
}

// ErrRefused marks an answer that asking again would not change.
var ErrRefused = errors.New("the webhook refused the request")

// Post sends question and decodes the reply into answer, unless that is nil. Its errors never quote
// either of them.
func (w *Webhook) Post(ctx context.Context, question, answer any) error {
	body, err := json.Marshal(question)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, w.timeout)
	defer cancel()
	for attempt := 1; ; attempt++ {
		err := w.post(ctx, body, answer)
		if err == nil || errors.Is(err, ErrRefused) || attempt == attempts {
			return err
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(firstBackoff << attempt):
		}
	}
}

func (w *Webhook) post(ctx context.Context, body []byte, answer any) error {
	r, err := http.NewRequestWithContext(ctx, http.MethodPost, w.url, bytes.NewReader(body))
	if err != nil {
		return err
	}
	r.Header.Set("Content-Type", "application/json")
	r.Header.Set("Accept", "application/json")
	response, err := w.client.Do(r)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	switch code := response.StatusCode; {
	case code >= http.StatusInternalServerError || code == http.StatusTooManyRequests:
		return fmt.Errorf("the webhook answered with status %d", code)
	case code >= http.StatusMultipleChoices:
		return fmt.Errorf("%w with status %d", ErrRefused, code)
	case err != nil || answer == nil:
		return err
	}
	if err := json.Unmarshal(reply, answer); err != nil {
		return fmt.Errorf("reading the webhook's answer: %w", err)
	}
	return nil
}
