package core

import (
	"crypto/tls"
	"encoding/json"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

// ConfigMaps declares ConfigMaps.
var ConfigMaps = rest.Resource[corev1.ConfigMap]{
	Names:    declare.Namespaced(v1, "configmaps", "cm"),
	Validate: declare.Rules[corev1.ConfigMap]{Always: checkConfigMap, OnUpdate: checkConfigMapUpdate}.Validate,
	Columns: column.Table(column.Untyped(column.Number("Data", "The number of keys.", func(m *corev1.ConfigMap) int {
		return len(m.Data) + len(m.BinaryData)
	}))),
}

// Secrets declares Secrets.
var Secrets = rest.Resource[corev1.Secret]{
	Names:    declare.Namespaced(v1, "secrets"),
	Default:  defaultSecret,
	Validate: declare.Rules[corev1.Secret]{Always: checkSecret, OnUpdate: checkSecretUpdate, Warnings: warnSecret}.Validate,
	Fields:   map[string]func(*corev1.Secret) string{"type": secretType},
	Columns: column.Table(
		column.Text("Type", "What the secret is for.", secretType),
		column.Untyped(column.Number("Data", "The number of keys.", func(s *corev1.Secret) int { return len(s.Data) })),
	),
}

// ServiceAccounts declares service accounts.
var ServiceAccounts = rest.Resource[corev1.ServiceAccount]{
	Names:  declare.Namespaced(v1, "serviceaccounts", "sa"),
	Policy: rest.Policy{ReturnDeleted: true},
	Prepare: func(_ *rest.Call, account, _ *corev1.ServiceAccount) {
		for i, secret := range account.Secrets { // a reference cannot reach beyond the namespace
			account.Secrets[i] = corev1.ObjectReference{Name: secret.Name}
		}
	},
	Validate: declare.Rules[corev1.ServiceAccount]{}.Validate,
	Columns: column.Table(column.Untyped(column.Number("Secrets", "The number of secrets that it lists.", func(a *corev1.ServiceAccount) int {
		return len(a.Secrets)
	}))),
}

// checkKeys checks the keys of a ConfigMap or Secret, and returns the size of the values.
func checkKeys[V string | []byte](f check.Field, data map[string]V) (size int) {
	for key, value := range data {
		f.Key(key).Is(key, validation.IsConfigMapKey)
		size += len(value)
	}
	return size
}

func checkConfigMap(f check.Field, m *corev1.ConfigMap) {
	f.At("").MaxBytes(checkKeys(f.At("data"), m.Data)+checkKeys(f.At("binaryData"), m.BinaryData), corev1.MaxSecretSize)
	for key := range m.BinaryData {
		if _, ok := m.Data[key]; ok {
			f.At("data").Key(key).Invalid(key, "is in binaryData too")
		}
	}
}

// kubectl apply --force and Helm recognise this wording.
const frozen = "field is immutable when `immutable` is set"

func checkConfigMapUpdate(f check.Field, m, old *corev1.ConfigMap) {
	if ptr.Deref(old.Immutable, false) {
		f.At("immutable").ForbidIf(!ptr.Deref(m.Immutable, false), frozen)
		f.At("data").ForbidIf(!check.Equal(m.Data, old.Data), frozen)
		f.At("binaryData").ForbidIf(!check.Equal(m.BinaryData, old.BinaryData), frozen)
	}
}

func secretType(s *corev1.Secret) string { return string(s.Type) }

func defaultSecret(s *corev1.Secret) {
	check.Default(&s.Type, corev1.SecretTypeOpaque)
	if len(s.StringData) > 0 && s.Data == nil {
		s.Data = make(map[string][]byte, len(s.StringData))
	}
	for key, value := range s.StringData {
		s.Data[key] = []byte(value)
	}
	s.StringData = nil
}

func checkSecret(top check.Field, s *corev1.Secret) {
	f := top.At("data")
	f.MaxBytes(checkKeys(f, s.Data), corev1.MaxSecretSize)
	has := func(key string) bool { _, ok := s.Data[key]; return ok }
	needJSON := func(key string) {
		var object map[string]json.RawMessage
		if f.Key(key).NeedIf(!has(key)) && json.Unmarshal(s.Data[key], &object) != nil {
			f.Key(key).Invalid("<not shown>", "must be a JSON object")
		}
	}
	switch s.Type {
	case corev1.SecretTypeServiceAccountToken:
		top.At("metadata.annotations").Key(corev1.ServiceAccountNameKey).Need(s.Annotations[corev1.ServiceAccountNameKey])
	case corev1.SecretTypeDockercfg:
		needJSON(corev1.DockerConfigKey)
	case corev1.SecretTypeDockerConfigJson:
		needJSON(corev1.DockerConfigJsonKey)
	case corev1.SecretTypeBasicAuth:
		if !has(corev1.BasicAuthUsernameKey) && !has(corev1.BasicAuthPasswordKey) {
			f.Key(corev1.BasicAuthUsernameKey).Required("needs a username or a password")
			f.Key(corev1.BasicAuthPasswordKey).Required("needs a username or a password")
		}
	case corev1.SecretTypeSSHAuth:
		f.Key(corev1.SSHAuthPrivateKey).NeedIf(len(s.Data[corev1.SSHAuthPrivateKey]) == 0)
	case corev1.SecretTypeTLS:
		f.Key(corev1.TLSCertKey).NeedIf(!has(corev1.TLSCertKey))
		f.Key(corev1.TLSPrivateKeyKey).NeedIf(!has(corev1.TLSPrivateKeyKey))
	}
}

func checkSecretUpdate(f check.Field, s, old *corev1.Secret) {
	check.Immutable(f.At("type"), s.Type, old.Type)
	if ptr.Deref(old.Immutable, false) {
		f.At("immutable").ForbidIf(!ptr.Deref(s.Immutable, false), frozen)
		f.At("data").ForbidIf(!check.Equal(s.Data, old.Data), frozen)
	}
}

func warnSecret(f check.Field, s *corev1.Secret) {
	if s.Type != corev1.SecretTypeTLS {
		return
	}
	if _, err := tls.X509KeyPair(s.Data[corev1.TLSCertKey], s.Data[corev1.TLSPrivateKeyKey]); err != nil {
		f.AddWarnings(err.Error())
	}
}
