package serve

import (
	"context"
	"crypto/x509"
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"kermo.dev/staging/kube"
	"kermo.dev/staging/revocation"
)

const (
	revokedListTTL     = time.Second
	revokedListTimeout = 3 * time.Second
	// Where the list may not be read, as on an upstream cluster, it is asked for only this often.
	revokedListRetry = time.Minute
)

// ErrUndecided says that a certificate is neither accepted nor refused: answer 503.
var ErrUndecided = errors.New("the list of revoked certificates has not been read yet")

// revokedList is the cluster's list of revoked certificates. It is read when a caller presents one, so
// an idle daemon costs the API nothing. While the API does not answer, the last list stays in force,
// and before the first one no certificate passes.
type revokedList struct {
	client kube.Client[corev1.ConfigMap]

	mu      sync.Mutex
	keys    map[string]string
	read    bool // the API has given the list, or said that there is none
	closed  bool // it has forbidden us the list
	expires time.Time
	warned  bool
}

// RefuseRevoked makes the authenticator refuse the certificates that `kermoadm certs revoke` has listed
// in the cluster at conn. Call it before the first request.
func (a *Authenticator) RefuseRevoked(conn *kube.Conn) {
	a.revoked = &revokedList{client: kube.For[corev1.ConfigMap](conn).In(revocation.Namespace)}
}

func (l *revokedList) check(chains [][]*x509.Certificate) error {
	if l == nil {
		return nil
	}
	keys, known := l.current()
	if !known {
		return ErrUndecided
	}
	for _, chain := range chains {
		for _, cert := range chain {
			if _, revoked := keys[revocation.Key(cert)]; revoked {
				return errors.New("the client certificate has been revoked")
			}
		}
	}
	return nil
}

func (l *revokedList) current() (keys map[string]string, known bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Now().Before(l.expires) {
		return l.keys, l.read || l.closed
	}
	// Not under the caller's context: hanging up must not be a way to skip the read for the next request.
	ctx, cancel := context.WithTimeout(context.Background(), revokedListTimeout)
	defer cancel()
	list, err := l.client.Get(ctx, revocation.ConfigMap)
	l.expires = time.Now().Add(revokedListTTL)
	switch {
	case err == nil:
		l.keys, l.read, l.warned = list.Data, true, false
	case apierrors.IsNotFound(err):
		l.keys, l.read, l.warned = nil, true, false
	case !l.warned:
		l.warned = true
		zap.L().Warn("cannot read the list of revoked certificates, so new revocations have no effect here", zap.Error(err))
	}
	if apierrors.IsForbidden(err) && !l.read {
		l.closed, l.expires = true, time.Now().Add(revokedListRetry)
	}
	return l.keys, l.read || l.closed
}
