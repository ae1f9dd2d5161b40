package remote

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/staging/kube"
)

const tokenLifetime = time.Hour

// account is a service account of kube-system. It and its token are made when they are first needed.
type account struct {
	name string
	conn *kube.Conn

	mu      sync.Mutex
	token   string
	renewAt time.Time
}

type accountKey struct{}

func (a *account) bearer(ctx context.Context) (string, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if time.Now().Before(a.renewAt) {
		return a.token, nil
	}
	accounts := kube.For[corev1.ServiceAccount](a.conn).In(metav1.NamespaceSystem)
	var issued authenticationv1.TokenRequest
	request := func() error {
		spec := authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(tokenLifetime.Seconds()))}
		return accounts.Subresource(ctx, http.MethodPost, a.name, "token", &authenticationv1.TokenRequest{Spec: spec}, &issued)
	}
	err := request()
	if apierrors.IsNotFound(err) {
		if _, err = accounts.Create(ctx, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: a.name}}); err == nil || apierrors.IsAlreadyExists(err) {
			err = request()
		}
	}
	if err != nil {
		// Only the text is passed on: a NotFound here must not read as the answer to the caller's request.
		return "", fmt.Errorf("getting a token for the service account %s: %s", a.name, err.Error())
	}
	a.token, a.renewAt = "Bearer "+issued.Status.Token, time.Now().Add(tokenLifetime/2)
	return a.token, nil
}

func (a *account) forget() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.renewAt = time.Time{}
}

// accountTransport sends each request as the account in its context.
type accountTransport struct{ next http.RoundTripper }

func (t accountTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	a := request.Context().Value(accountKey{}).(*account)
	token, err := a.bearer(request.Context())
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", token) // the request is kube.Conn's own, made for this one attempt
	response, err := t.next.RoundTrip(request)
	if err == nil && response.StatusCode == http.StatusUnauthorized {
		a.forget()
	}
	return response, err
}
