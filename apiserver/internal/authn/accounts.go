package authn

import (
	"context"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/go-jose/go-jose/v4/jwt"
	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/apiserver/pkg/authentication/user"

	"kermo.dev/apiserver/internal/reload"
	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/rest"
)

const (
	legacyIssuer      = "kubernetes/serviceaccount"
	legacyLastUsed    = "kubernetes.io/legacy-token-last-used"
	legacyInvalidated = "kubernetes.io/legacy-token-invalid-since"

	// leeway allows for clocks that differ, and lets a terminating pod use its token to the end.
	leeway = time.Minute
)

// Accounts issues and verifies the tokens of service accounts.
type Accounts struct {
	options *accountOptions
	keys    *reload.Value[accountKeys]
	log     *zap.Logger

	accounts rest.Client[*corev1.ServiceAccount]
	pods     rest.Client[*corev1.Pod]
	secrets  rest.Client[*corev1.Secret]
	nodes    rest.Client[*corev1.Node]
}

// claims are the content of a token, in upstream's format.
type claims struct {
	jwt.Claims
	Kubernetes struct {
		Namespace      string           `json:"namespace"`
		Node           *boundTo         `json:"node,omitempty"`
		Pod            *boundTo         `json:"pod,omitempty"`
		Secret         *boundTo         `json:"secret,omitempty"`
		ServiceAccount boundTo          `json:"serviceaccount"`
		WarnAfter      *jwt.NumericDate `json:"warnafter,omitempty"`
	} `json:"kubernetes.io"`
}

type boundTo struct {
	Name string `json:"name"`
	UID  string `json:"uid,omitempty"`
}

func (a *Accounts) review(ctx context.Context, token bearer) (none tokenResult, _ error) {
	if token.issuer != legacyIssuer && !slices.Contains(a.options.issuers, token.issuer) {
		return none, nil
	}
	payload, err := a.keys.Get().verify(token.raw)
	if err != nil {
		return none, err
	}
	if token.issuer == legacyIssuer {
		return a.reviewLegacy(ctx, token.raw, payload)
	}
	var c claims
	if err := json.Unmarshal(payload, &c); err != nil || c.Expiry == nil {
		return none, errors.New("the service account token has malformed claims")
	}
	if err := c.ValidateWithLeeway(jwt.Expected{Time: time.Now()}, leeway); err != nil {
		return none, fmt.Errorf("the token of %q: %w", c.Subject, err)
	}
	audiences := common(token.audiences, c.Audience)
	if len(audiences) == 0 {
		return none, fmt.Errorf("the token of %q is meant for %q, not for %q", c.Subject, []string(c.Audience), token.audiences)
	}
	k := &c.Kubernetes
	info := serviceaccount.ServiceAccountInfo{Namespace: k.Namespace, Name: k.ServiceAccount.Name, UID: k.ServiceAccount.UID}
	if c.ID != "" {
		info.CredentialID = "JTI=" + c.ID
	}
	if k.Node != nil {
		info.NodeName, info.NodeUID = k.Node.Name, k.Node.UID
	}
	err = stillThere(ctx, a.accounts, k.Namespace, k.ServiceAccount)
	switch {
	case err != nil:
	case k.Pod != nil: // its node is named for information only
		info.PodName, info.PodUID = k.Pod.Name, k.Pod.UID
		err = stillThere(ctx, a.pods, k.Namespace, *k.Pod)
	case k.Secret != nil:
		err = stillThere(ctx, a.secrets, k.Namespace, *k.Secret)
	case k.Node != nil:
		err = stillThere(ctx, a.nodes, "", *k.Node)
	}
	if err != nil {
		return none, fmt.Errorf("the token of %q: %w", c.Subject, err)
	}
	if k.WarnAfter != nil && time.Now().After(k.WarnAfter.Time()) {
		request.Annotate(ctx, "authentication.k8s.io/stale-token", "subject: "+c.Subject)
	}
	return tokenResult{user: info.UserInfo().(*user.DefaultInfo), audiences: audiences, expires: c.Expiry.Time().Add(leeway)}, nil
}

// stillThere checks that the very object that a token was issued for has not been deleted.
func stillThere[P metav1.Object](ctx context.Context, client rest.Client[P], namespace string, bound boundTo) error {
	obj, err := client.Cached(ctx, namespace, bound.Name)
	if err != nil || string(obj.GetUID()) != bound.UID {
		obj, err = lookUpLive(ctx, client, namespace, bound.Name)
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	if err != nil || string(obj.GetUID()) != bound.UID || obj.GetDeletionTimestamp() != nil && time.Since(obj.GetDeletionTimestamp().Time) > leeway {
		return fmt.Errorf("it is bound to %q, which has been deleted", bound.Name)
	}
	return nil
}

// reviewLegacy accepts a token that does not expire, for as long as its Secret holds it.
func (a *Accounts) reviewLegacy(ctx context.Context, token string, payload []byte) (none tokenResult, _ error) {
	var c struct {
		Subject   string `json:"sub"`
		Namespace string `json:"kubernetes.io/serviceaccount/namespace"`
		Secret    string `json:"kubernetes.io/serviceaccount/secret.name"`
		Name      string `json:"kubernetes.io/serviceaccount/service-account.name"`
		UID       string `json:"kubernetes.io/serviceaccount/service-account.uid"`
	}
	if err := json.Unmarshal(payload, &c); err != nil || c.Secret == "" || c.UID == "" || !serviceaccount.MatchesUsername(c.Namespace, c.Name, c.Subject) {
		return none, errors.New("the service account token has malformed claims")
	}
	result := tokenResult{user: serviceaccount.UserInfo(c.Namespace, c.Name, c.UID).(*user.DefaultInfo)}
	if !a.options.lookup {
		return result, nil
	}
	secret, err := lookUp(ctx, a.secrets, c.Namespace, c.Secret)
	if err != nil {
		return none, fmt.Errorf("the token of %q: %w", c.Subject, err)
	}
	if secret.DeletionTimestamp != nil || subtle.ConstantTimeCompare(secret.Data[corev1.ServiceAccountTokenKey], []byte(token)) != 1 {
		return none, fmt.Errorf("the token of %q is no longer in the Secret %q", c.Subject, c.Secret)
	}
	if err := stillThere(ctx, a.accounts, c.Namespace, boundTo{c.Name, c.UID}); err != nil {
		return none, fmt.Errorf("the token of %q: %w", c.Subject, err)
	}
	a.noteUse(ctx, secret)
	if secret.Labels[legacyInvalidated] != "" {
		return none, fmt.Errorf("the token in the Secret %s/%s was retired as unused; remove the label %s to use it again", c.Namespace, c.Secret, legacyInvalidated)
	}
	return result, nil
}

// noteUse keeps the controller that retires unused tokens away from this one.
func (a *Accounts) noteUse(ctx context.Context, secret *corev1.Secret) {
	today := time.Now().UTC().Format(time.DateOnly)
	if secret.Labels[legacyLastUsed] == today {
		return
	}
	_, err := a.secrets.Update(ctx, secret.Namespace, secret.Name, rest.WriteOptions{}, func(secret *corev1.Secret) error {
		metav1.SetMetaDataLabel(&secret.ObjectMeta, legacyLastUsed, today)
		return nil
	})
	if err != nil {
		a.log.Warn("cannot note the use of a legacy token", zap.String("secret", secret.Namespace+"/"+secret.Name), zap.Error(err))
	}
}
