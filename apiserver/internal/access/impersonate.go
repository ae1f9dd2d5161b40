package access

import (
	"context"
	"net/http"
	"slices"
	"strings"

	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/apiserver/pkg/authentication/user"

	"kermo.dev/apiserver/internal/authn"
	"kermo.dev/apiserver/internal/authz"
	"kermo.dev/apiserver/internal/request"
)

// impersonate replaces the request's user by the one whom its Impersonate-* headers describe, if the
// caller may take on each part of that identity.
func (g *Guard) impersonate(ctx context.Context, info *request.Info, header http.Header) error {
	wanted := takeImpersonation(header)
	if wanted == nil {
		return nil
	}
	if wanted.Name == "" {
		return apierrors.NewBadRequest("impersonating a group, a UID or an extra value needs an Impersonate-User header too")
	}
	parts := []authz.Attributes{{Resource: "users", Name: wanted.Name}}
	for _, group := range wanted.Groups {
		parts = append(parts, authz.Attributes{Resource: "groups", Name: group})
	}
	if namespace, name, err := serviceaccount.SplitUsername(wanted.Name); err == nil {
		parts[0] = authz.Attributes{Resource: "serviceaccounts", Namespace: namespace, Name: name}
		if len(wanted.Groups) == 0 {
			wanted.Groups = serviceaccount.MakeGroupNames(namespace)
		}
	}
	for key, values := range wanted.Extra {
		for _, value := range values {
			parts = append(parts, authz.Attributes{APIGroup: authenticationv1.GroupName, APIVersion: "v1", Resource: "userextras", Subresource: key, Name: value})
		}
	}
	if wanted.UID != "" {
		parts = append(parts, authz.Attributes{APIGroup: authenticationv1.GroupName, APIVersion: "v1", Resource: "uids", Name: wanted.UID})
	}
	for _, part := range parts {
		part.User, part.Verb, part.ResourceRequest = info.User, "impersonate", true
		if err := g.authorize(ctx, &part); err != nil {
			return err
		}
	}

	implied := user.AllAuthenticated
	if wanted.Name == user.Anonymous {
		implied = user.AllUnauthenticated
	}
	if !slices.Contains(wanted.Groups, implied) && !slices.Contains(wanted.Groups, user.AllUnauthenticated) {
		wanted.Groups = append(wanted.Groups, implied)
	}
	info.User = wanted
	return nil
}

// takeImpersonation removes the headers, so that nothing behind us acts on them. It returns nil if
// they ask for nothing.
func takeImpersonation(header http.Header) *user.DefaultInfo {
	var asked http.Header
	for name, values := range header {
		if strings.HasPrefix(name, "Impersonate-") {
			if asked == nil {
				asked = http.Header{}
			}
			asked[name] = values
			delete(header, name)
		}
	}
	if asked == nil {
		return nil
	}
	wanted := &user.DefaultInfo{
		Name: asked.Get(authenticationv1.ImpersonateUserHeader), UID: asked.Get(authenticationv1.ImpersonateUIDHeader),
		Groups: asked.Values(authenticationv1.ImpersonateGroupHeader),
		Extra:  authn.ExtraFromHeaders(asked, authenticationv1.ImpersonateUserExtraHeaderPrefix),
	}
	if wanted.Name == "" && wanted.UID == "" && len(wanted.Groups)+len(wanted.Extra) == 0 {
		return nil
	}
	return wanted
}
