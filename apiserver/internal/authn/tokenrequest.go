package authn

import (
	"fmt"
	"time"

	"github.com/go-jose/go-jose/v4/jwt"
	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"

	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/rest"
)

const (
	// InjectedTokenSeconds is the lifetime that the token volume of every pod asks for. The odd number
	// tells these tokens from others: they stay good for a year, for programs that read theirs only once.
	InjectedTokenSeconds = 3607
	extendedLifetime     = 365 * 24 * time.Hour

	minTokenSeconds = 600
	maxTokenSeconds = 1 << 32
)

var tokenRequestKind = authenticationv1.SchemeGroupVersion.WithKind("TokenRequest")

// TokenSubresource declares serviceaccounts/token.
func (a *Accounts) TokenSubresource() rest.Subresource {
	return rest.Action[authenticationv1.TokenRequest]{
		Name: "token", Kind: tokenRequestKind, Do: a.issue,
		Default: func(r *authenticationv1.TokenRequest) {
			if r.Spec.ExpirationSeconds == nil {
				r.Spec.ExpirationSeconds = new(int64(time.Hour.Seconds()))
			}
		},
	}
}

func (a *Accounts) issue(c *rest.Call, r *authenticationv1.TokenRequest) (runtime.Object, error) {
	account, err := a.accounts.Get(c.Context, c.Namespace, c.Name)
	if err != nil {
		return nil, err
	}
	if err := sameUID(r.UID, account); err != nil {
		return nil, err
	}
	seconds := r.Spec.ExpirationSeconds
	if *seconds < minTokenSeconds || *seconds > maxTokenSeconds {
		cause := field.Invalid(field.NewPath("spec", "expirationSeconds"), *seconds, "must be at least 10 minutes and at most 2^32 seconds")
		return nil, apierrors.NewInvalid(tokenRequestKind.GroupKind(), c.Name, field.ErrorList{cause})
	}
	if limit := int64(a.options.maxLifetime.Seconds()); limit > 0 && *seconds > limit {
		c.Warn(fmt.Sprintf("the token lives for %d seconds, this cluster's limit, and not for %d", limit, *seconds))
		*seconds = limit
	}
	if len(r.Spec.Audiences) == 0 {
		r.Spec.Audiences = a.options.audiences
	}

	now := time.Now().Truncate(time.Second)
	expires := now.Add(time.Duration(*seconds) * time.Second)
	token := claims{Claims: jwt.Claims{
		ID: string(uuid.NewUUID()), Issuer: a.options.issuers[0], Subject: serviceaccount.MakeUsername(c.Namespace, c.Name),
		Audience: r.Spec.Audiences, IssuedAt: jwt.NewNumericDate(now), NotBefore: jwt.NewNumericDate(now), Expiry: jwt.NewNumericDate(expires),
	}}
	token.Kubernetes.Namespace, token.Kubernetes.ServiceAccount = c.Namespace, boundTo{account.Name, string(account.UID)}
	if err := a.bind(c, &token, r.Spec.BoundObjectRef); err != nil {
		return nil, err
	}
	forAPIServer := len(common(r.Spec.Audiences, a.options.audiences)) == len(r.Spec.Audiences)
	if a.options.extend && token.Kubernetes.Pod != nil && *seconds == InjectedTokenSeconds && forAPIServer {
		token.Kubernetes.WarnAfter, token.Expiry = token.Expiry, jwt.NewNumericDate(now.Add(extendedLifetime))
	}

	r.Name, r.Namespace, r.UID, r.CreationTimestamp = c.Name, c.Namespace, account.UID, metav1.NewTime(now)
	r.Status = authenticationv1.TokenRequestStatus{ExpirationTimestamp: metav1.NewTime(expires)}
	if c.DryRun {
		return r, nil
	}
	request.Annotate(c.Context, serviceaccount.IssuedCredentialIDAuditAnnotationKey, "JTI="+token.ID)
	// The library writes a lone audience as a string, where verifiers of upstream's tokens expect a list.
	audiences := map[string]any{"aud": r.Spec.Audiences}
	r.Status.Token, err = jwt.Signed(a.keys.Get().signer).Claims(token).Claims(audiences).Serialize()
	return r, err
}

// bind makes the token die with the object that ref names.
func (a *Accounts) bind(c *rest.Call, token *claims, ref *authenticationv1.BoundObjectReference) (err error) {
	if ref == nil {
		return nil
	}
	k := &token.Kubernetes
	switch schema.FromAPIVersionAndKind(ref.APIVersion, ref.Kind).GroupKind().String() {
	case "Secret":
		_, k.Secret, err = boundObject(c, a.secrets, c.Namespace, ref)
	case "Node":
		_, k.Node, err = boundObject(c, a.nodes, "", ref)
	case "Pod":
		pod, bound, err := boundObject(c, a.pods, c.Namespace, ref)
		if err != nil {
			return err
		}
		if pod.Spec.ServiceAccountName != c.Name {
			return apierrors.NewBadRequest(fmt.Sprintf("the pod %q runs as the service account %q, not as %q", pod.Name, pod.Spec.ServiceAccountName, c.Name))
		}
		if k.Pod = bound; pod.Spec.NodeName != "" {
			k.Node = &boundTo{Name: pod.Spec.NodeName}
			if node, err := lookUp(c.Context, a.nodes, "", pod.Spec.NodeName); err == nil {
				k.Node.UID = string(node.UID)
			}
		}
	default:
		err = apierrors.NewBadRequest(fmt.Sprintf("a token can be bound to a Pod, a Secret or a Node, not to a %q of %q", ref.Kind, ref.APIVersion))
	}
	return err
}

func boundObject[P metav1.Object](c *rest.Call, client rest.Client[P], namespace string, ref *authenticationv1.BoundObjectReference) (P, *boundTo, error) {
	obj, err := client.Get(c.Context, namespace, ref.Name)
	if err != nil {
		return obj, nil, err
	}
	return obj, &boundTo{obj.GetName(), string(obj.GetUID())}, sameUID(ref.UID, obj)
}

func sameUID(wanted types.UID, obj metav1.Object) error {
	if wanted == "" || wanted == obj.GetUID() {
		return nil
	}
	cause := fmt.Errorf("its UID is %s and not %s: it has been deleted and made again", obj.GetUID(), wanted)
	return apierrors.NewConflict(schema.GroupResource{Group: tokenRequestKind.Group, Resource: "TokenRequest"}, obj.GetName(), cause)
}
