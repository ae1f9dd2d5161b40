//go:build peer

package access

import (
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
)

func TestEachSideReadsWhatTheOtherEncryptsAndSigns(t *testing.T) {
	c := withEtcd(t)
	file := tempFile(t, "encryption.yaml", `
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- {resources: [secrets], providers: [%s]}
- {resources: [pods], providers: [%s]}
- {resources: [serviceaccounts], providers: [%s]}
- {resources: ["*.*"], providers: [%s]}`,
		startKeyService(t).provider, keyProvider("aescbc", "a"), keyProvider("aesgcm", "b"), keyProvider("secretbox", "c"))
	servers := []*harness.APIServer{
		c.StartAPIServer(t, harness.Kermo, "--encryption-provider-config="+file),
		c.StartAPIServer(t, harness.Upstream, "--encryption-provider-config="+file),
	}
	for i, writer := range servers {
		reader, admin := servers[1-i], writer.Client(t)
		ns := newNamespace(t, admin, string(writer.Impl))
		do(admin.CoreV1().Secrets("default").Create(ctx, newSecret(ns), create)).must(t)
		pod := do(admin.CoreV1().Pods(ns).Create(ctx, newPod("p"), create)).must(t)
		if stored := storedSecret(t, c, ns); !strings.HasPrefix(stored, "k8s:enc:kms:v2:vault:") {
			t.Errorf("%s stored %.30q", writer.Impl, stored)
		}

		core := reader.Client(t).CoreV1()
		equal(t, "Secret", string(do(core.Secrets("default").Get(ctx, ns, get)).must(t).Data["password"]), "hunter2")
		equal(t, "pod", do(core.Pods(ns).Get(ctx, "p", get)).must(t).UID, pod.UID)
		equal(t, "namespace", do(core.Namespaces().Get(ctx, ns, get)).must(t).Status.Phase, corev1.NamespaceActive)

		for _, spec := range []authenticationv1.TokenRequestSpec{{}, boundTo("Pod", pod)} {
			token := requestToken(admin, ns, spec).must(t)
			equal(t, "the user of a token from "+ns, whoIs(t, withToken(reader, token)).must(t), whoIs(t, withToken(writer, token)).must(t))
		}
	}
}
