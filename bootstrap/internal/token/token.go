// Package token converts bootstrap tokens to and from the Secrets that hold them.
package token

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	tokenapi "k8s.io/cluster-bootstrap/token/api"
	tokenutil "k8s.io/cluster-bootstrap/token/util"

	"kermo.dev/bootstrap/internal/config"
)

// NodeGroup is the group whose members may join as nodes.
const NodeGroup = "system:bootstrappers:kubeadm:default-node-token"

// WithDefaults fills in what a token that joins nodes needs, making up the token itself if need be.
func WithDefaults(token config.Token) (config.Token, error) {
	if token.TTL == nil {
		token.TTL = &metav1.Duration{Duration: config.DefaultTokenTTL}
	}
	if token.Usages == nil {
		token.Usages = tokenapi.KnownTokenUsages
	}
	if token.Groups == nil {
		token.Groups = []string{NodeGroup}
	}
	var err error
	if token.Token == "" {
		token.Token, err = tokenutil.GenerateBootstrapToken()
	}
	return token, err
}

// Secret returns the object that makes a token valid from now on.
func Secret(token config.Token, now time.Time) *corev1.Secret {
	id, secret, _ := strings.Cut(token.Token, ".")
	data := map[string][]byte{}
	set := func(key, value string) {
		if value != "" {
			data[key] = []byte(value)
		}
	}
	set(tokenapi.BootstrapTokenIDKey, id)
	set(tokenapi.BootstrapTokenSecretKey, secret)
	set(tokenapi.BootstrapTokenDescriptionKey, token.Description)
	set(tokenapi.BootstrapTokenExtraGroupsKey, strings.Join(token.Groups, ","))
	if token.TTL.Duration > 0 {
		set(tokenapi.BootstrapTokenExpirationKey, now.Add(token.TTL.Duration).UTC().Format(time.RFC3339))
	}
	for _, usage := range token.Usages {
		set(tokenapi.BootstrapTokenUsagePrefix+usage, "true")
	}
	return &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: tokenutil.BootstrapTokenSecretName(id), Namespace: metav1.NamespaceSystem},
		Type:       tokenapi.SecretTypeBootstrapToken,
		Data:       data,
	}
}

// Read returns the token in a Secret, and when it expires, which is empty for never.
func Read(secret *corev1.Secret) (token config.Token, expires string) {
	get := func(key string) string { return string(secret.Data[key]) }
	token.Token = tokenutil.TokenFromIDAndSecret(get(tokenapi.BootstrapTokenIDKey), get(tokenapi.BootstrapTokenSecretKey))
	token.Description = get(tokenapi.BootstrapTokenDescriptionKey)
	token.Groups = strings.Split(get(tokenapi.BootstrapTokenExtraGroupsKey), ",")
	for key := range secret.Data {
		if usage, found := strings.CutPrefix(key, tokenapi.BootstrapTokenUsagePrefix); found && get(key) == "true" {
			token.Usages = append(token.Usages, usage)
		}
	}
	slices.Sort(token.Usages)
	return token, get(tokenapi.BootstrapTokenExpirationKey)
}
