package access

import (
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

func TestABadFileOrFlagStopsStartUpWithItsCause(t *testing.T) {
	t.Parallel()
	c := withEtcd(t)
	const config = "apiVersion: apiserver.config.k8s.io/v1\n"
	for _, test := range []struct {
		flags, file string // FILE in the flags stands for a file of that content
		cause       string
	}{
		{"--client-ca-file=FILE", "not a certificate", "certificates"},
		{"--service-account-key-file=FILE", "not a key", "keys"},
		{"--token-auth-file=FILE", "good,ann,1\ntop-secret,bob\n", ":2: a line needs"},
		{"--authentication-config=FILE", config + "kind: AuthenticationConfiguration\nanonymus: {enabled: false}", ":3: anonymus: unknown field"},
		{"--authentication-token-webhook-config-file=FILE", "clusters: 7", "clusters"},
		{"!--authorization-mode --authorization-config=FILE", config + "kind: AuthorizationConfiguration\nauthorizers: [{type: Magic, name: m}]", "Magic"},
		{"--authorization-mode=ABAC --authorization-policy-file=FILE", `{"apiVersion":"abac.authorization.kubernetes.io/v1beta1","kind":"Policy","spec":{"readOnly":true}}`, "readOnly"},
		{"--audit-log-path=- --audit-policy-file=FILE", "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Everything}]", "rules[0].level"},
		{"--encryption-provider-config=FILE", encryptionConfig("{aescbc: {keys: [{name: k, secret: top-secret}]}}"), "keys[0].secret"},
		{"--encryption-provider-config=FILE", config + "kind: Policy", "must be EncryptionConfiguration"},
		{"--admission-control-config-file=FILE", config + "kind: AdmissionConfiguration\nplugins: [{name: PodSecurty}]", "PodSecurty"},
		{"--authorization-mode=RBAK", "", "RBAK"},
		{"--enable-admission-plugins=ImagePolicyWebhook", "", "not supported"},
		{"--oidc-issuer-url=http://127.0.0.1 --oidc-client-id=c", "", "https"},
	} {
		file := tempFile(t, "given", "%s", test.file)
		s := c.NewAPIServer(t, harness.Kermo, strings.Fields(strings.ReplaceAll(test.flags, "FILE", file))...)
		s.Launch(t)
		code, log := s.Wait(t), s.Log()
		if code != 1 || !strings.Contains(log, test.cause) || test.file != "" && !strings.Contains(log, file) || strings.Contains(log, "top-secret") {
			t.Errorf("%s: want exit code 1, the file and %q, and no secret; got %d and:\n%s", test.flags, test.cause, code, log)
		}
	}
}
