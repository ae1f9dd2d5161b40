package access

import (
	"crypto/x509/pkix"
	"strings"
	"testing"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	nodev1 "k8s.io/api/node/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	certutil "k8s.io/client-go/util/cert"

	"kermo.dev/test/internal/harness"
)

func newClaim(t *testing.T, class, size string) *corev1.PersistentVolumeClaim {
	return parse[corev1.PersistentVolumeClaim](t, `{metadata: {generateName: c-}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: %s}}, %s}}`, size, class)
}

func newSigningRequest(t *testing.T, signer, user string, groups ...string) *certificatesv1.CertificateSigningRequest {
	csr := parse[certificatesv1.CertificateSigningRequest](t, `{metadata: {generateName: csr-}, spec: {signerName: %s, usages: [digital signature, client auth], request: ""}}`, signer)
	csr.Spec.Request = do(certutil.MakeCSR(newSigningKey(t, "").Key, &pkix.Name{CommonName: user, Organization: groups}, nil, nil)).must(t)
	return csr
}

func TestNothingIsCreatedInANamespaceThatIsMissingOrEnding(t *testing.T) {
	admin := shared(t).Client(t)
	core, config := admin.CoreV1(), &corev1.ConfigMap{ObjectMeta: named("c")}
	do(core.ConfigMaps("nowhere").Create(ctx, config, create)).fails(t, 404, `namespaces "nowhere" not found`)
	do(0, core.Namespaces().Delete(ctx, "kube-system", remove)).fails(t, 403)

	ns := newNamespace(t, admin, "ending")
	do(core.ConfigMaps(ns).Create(ctx, config, create)).must(t)
	harness.Must(t, core.Namespaces().Delete(ctx, ns, remove))
	harness.Eventually(t, "creation is refused", func() error {
		_, err := core.Pods(ns).Create(ctx, newPod("p"), dryRun)
		return holds(apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause), "got %v", err)
	})
	harness.Must(t, core.ConfigMaps(ns).Delete(ctx, "c", remove))
}

func TestAPodGetsItsAccountPriorityAndTolerations(t *testing.T) {
	admin := shared(t).Client(t)
	ns := newNamespace(t, admin, "defaults")
	pods := admin.CoreV1().Pods(ns)
	pod := do(pods.Create(ctx, newPod("plain"), create)).must(t)
	want := parse[corev1.PodSpec](t, `
containers: []
tolerations:
- {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
- {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
volumes:
- name: %s
  projected:
    defaultMode: 420
    sources:
    - serviceAccountToken: {expirationSeconds: 3607, path: token}
    - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
    - downwardAPI: {items: [{path: namespace, fieldRef: {apiVersion: v1, fieldPath: metadata.namespace}}]}`, pod.Spec.Containers[0].VolumeMounts[0].Name)
	equal(t, "tolerations", pod.Spec.Tolerations, want.Tolerations)
	equal(t, "volumes", pod.Spec.Volumes, want.Volumes)
	equal(t, "account", pod.Spec.ServiceAccountName, "default")
	equal(t, "priority", pod.Spec.Priority, new(int32(0)))

	do(admin.CoreV1().ServiceAccounts(ns).Create(ctx, parse[corev1.ServiceAccount](t, `
metadata: {name: strict, annotations: {kubernetes.io/enforce-mountable-secrets: "true"}}
automountServiceAccountToken: false
imagePullSecrets: [{name: registry}]`), create)).must(t)
	do(admin.SchedulingV1().PriorityClasses().Create(ctx, &schedulingv1.PriorityClass{ObjectMeta: named("high"), Value: 1000}, create)).must(t)
	do(admin.NodeV1().RuntimeClasses().Create(ctx, parse[nodev1.RuntimeClass](t,
		`{metadata: {name: sandbox}, handler: runsc, overhead: {podFixed: {cpu: 50m}}, scheduling: {nodeSelector: {sandbox: "yes"}}}`), create)).must(t)
	with := func(fields string) outcome[*corev1.Pod] {
		return do(pods.Create(ctx, parse[corev1.Pod](t, `{metadata: {name: p}, spec: {containers: [{name: app, image: app}], %s}}`, fields), dryRun))
	}
	const all = "serviceAccountName: strict, priorityClassName: high, runtimeClassName: sandbox"
	harness.Eventually(t, "the classes are known", func() error { return with(all).err })
	spec := with(all).must(t).Spec
	equal(t, "volumes without automount", len(spec.Volumes), 0)
	equal(t, "pull secrets", spec.ImagePullSecrets, []corev1.LocalObjectReference{{Name: "registry"}})
	equal(t, "priority", *spec.Priority, 1000)
	equal(t, "overhead", spec.Overhead.Cpu().String(), "50m")
	equal(t, "node selector", spec.NodeSelector, map[string]string{"sandbox": "yes"})
	for _, fields := range []string{
		"serviceAccountName: none", "priorityClassName: none", "runtimeClassName: none", "priority: 5", "overhead: {cpu: 1m}",
		`runtimeClassName: sandbox, nodeSelector: {sandbox: "no"}`, "serviceAccountName: strict, volumes: [{name: v, secret: {secretName: other}}]",
	} {
		with(fields).fails(t, 403)
	}
}

func TestALimitRangeFillsInAndBounds(t *testing.T) {
	admin := shared(t).Client(t)
	ns := newNamespace(t, admin, "limits")
	do(admin.CoreV1().LimitRanges(ns).Create(ctx, parse[corev1.LimitRange](t, `
metadata: {name: bounds}
spec:
  limits:
  - {type: Container, min: {cpu: 10m}, max: {cpu: "2"}, default: {cpu: 400m}, defaultRequest: {cpu: 100m}, maxLimitRequestRatio: {cpu: "4"}}
  - {type: Pod, max: {cpu: "3"}}
  - {type: PersistentVolumeClaim, max: {storage: 1Gi}}`), create)).must(t)
	with := func(resources ...string) outcome[*corev1.Pod] {
		pod := &corev1.Pod{ObjectMeta: named("p")}
		for i, text := range resources {
			pod.Spec.Containers = append(pod.Spec.Containers, *parse[corev1.Container](t, `{name: c%d, image: app, resources: %s}`, i, text))
		}
		return do(admin.CoreV1().Pods(ns).Create(ctx, pod, dryRun))
	}
	harness.Eventually(t, "the range applies", func() error { return with("{limits: {cpu: 3}}").is(403, "maximum cpu usage per Container is 2") })
	pod := with("{}").must(t)
	equal(t, "annotation", pod.Annotations["kubernetes.io/limit-ranger"], "LimitRanger plugin set: cpu request for container c0; cpu limit for container c0")
	equal(t, "limit", pod.Spec.Containers[0].Resources.Limits.Cpu().String(), "400m")
	with("{limits: {cpu: 5m}}").fails(t, 403, "minimum cpu")
	with("{requests: {cpu: 99m}}").fails(t, 403)
	with("{limits: {cpu: 2}}", "{limits: {cpu: 2}}").fails(t, 403, "per Pod")
	do(admin.CoreV1().PersistentVolumeClaims(ns).Create(ctx, newClaim(t, "", "2Gi"), create)).fails(t, 403, "maximum storage")
}

func TestPodSecurityEnforcesAndWarns(t *testing.T) {
	c := shared(t)
	admin := c.Client(t)
	ns := newNamespace(t, admin, "standards")
	label := func(labels string) answer {
		return send(t, c.Config(), "PATCH", "/api/v1/namespaces/"+ns, `{"metadata":{"labels":{`+labels+`}}}`, "Content-Type", "application/merge-patch+json")
	}
	warnings := func(a answer) string { return strings.Join(a.header.Values("Warning"), "\n") }
	pods, privileged := admin.CoreV1().Pods(ns), newPod("early")
	privileged.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{Privileged: new(true)}
	do(pods.Create(ctx, privileged, create)).must(t)

	equal(t, "status for a misspelt level", label(`"pod-security.kubernetes.io/enforce":"basline"`).code, 422)
	if got := warnings(label(`"pod-security.kubernetes.io/enforce":"baseline","pod-security.kubernetes.io/warn":"restricted"`)); !strings.Contains(got, "early: privileged") {
		t.Errorf("no warning of the existing pod in %q", got)
	}
	privileged.Name = "late"
	harness.Eventually(t, "the level applies", func() error {
		return do(pods.Create(ctx, privileged, dryRun)).is(403, `violates PodSecurity "baseline:latest"`)
	})
	do(pods.Patch(ctx, "early", types.MergePatchType, []byte(`{"metadata":{"labels":{"a":"b"}}}`), patch)).must(t)
	do(pods.Patch(ctx, "early", types.StrategicMergePatchType, []byte(`{"spec":{"containers":[{"name":"app","image":"new"}]}}`), patch)).fails(t, 403)

	do(pods.Create(ctx, newPod("modest"), create)).must(t)
	debugger := `{"spec":{"ephemeralContainers":[{"name":"d","image":"app","securityContext":{"privileged":true}}]}}`
	do(pods.Patch(ctx, "modest", types.StrategicMergePatchType, []byte(debugger), patch, "ephemeralcontainers")).fails(t, 403)
	template := send(t, c.Config(), "POST", "/api/v1/namespaces/"+ns+"/podtemplates", `{"metadata":{"name":"t"},"template":{"spec":{"hostPID":true,"containers":[{"name":"a","image":"a"}]}}}`)
	if template.code != 201 || !strings.Contains(warnings(template), "would violate PodSecurity") {
		t.Errorf("a template got status %d and the warnings %q", template.code, warnings(template))
	}
}

func TestClaimsAndIngressesGetTheDefaultClass(t *testing.T) {
	admin := shared(t).Client(t)
	ns := newNamespace(t, admin, "classes")
	do(admin.StorageV1().StorageClasses().Create(ctx, parse[storagev1.StorageClass](t,
		`{metadata: {name: usual, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}, provisioner: example.com/disk}`), create)).must(t)
	do(admin.NetworkingV1().IngressClasses().Create(ctx, parse[networkingv1.IngressClass](t,
		`{metadata: {name: edge, annotations: {ingressclass.kubernetes.io/is-default-class: "true"}}, spec: {controller: example.com/edge}}`), create)).must(t)
	claims := admin.CoreV1().PersistentVolumeClaims(ns)
	ingress := parse[networkingv1.Ingress](t, `{metadata: {name: i}, spec: {defaultBackend: {service: {name: s, port: {number: 80}}}}}`)
	harness.Eventually(t, "the defaults apply", func() error {
		return holds(do(admin.NetworkingV1().Ingresses(ns).Create(ctx, ingress, dryRun)).must(t).Spec.IngressClassName != nil &&
			do(claims.Create(ctx, newClaim(t, "", "1Gi"), dryRun)).must(t).Spec.StorageClassName != nil, "no class")
	})
	equal(t, "a chosen empty class", do(claims.Create(ctx, newClaim(t, `storageClassName: ""`, "1Gi"), create)).must(t).Spec.StorageClassName, new(""))
	claim := do(claims.Create(ctx, newClaim(t, "", "1Gi"), create)).must(t)
	equal(t, "class", claim.Spec.StorageClassName, new("usual"))
	equal(t, "finalizers", claim.Finalizers, []string{"kubernetes.io/pvc-protection"})

	claim.Status.Phase = corev1.ClaimBound
	do(claims.UpdateStatus(ctx, claim, update)).must(t)
	grow := func() outcome[*corev1.PersistentVolumeClaim] {
		return do(claims.Patch(ctx, claim.Name, types.MergePatchType, []byte(`{"spec":{"resources":{"requests":{"storage":"2Gi"}}}}`), patch))
	}
	grow().fails(t, 403)
	do(admin.StorageV1().StorageClasses().Patch(ctx, "usual", types.MergePatchType, []byte(`{"allowVolumeExpansion":true}`), patch)).must(t)
	harness.Eventually(t, "the claim may grow", func() error { return grow().err })
}

func TestApprovingAndSigningNeedTheRightToTheSigner(t *testing.T) {
	c := shared(t)
	admin := c.Client(t)
	do(admin.RbacV1().ClusterRoles().Create(ctx, parse[rbacv1.ClusterRole](t, `
metadata: {name: approver}
rules:
- {verbs: ["*"], apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests, certificatesigningrequests/approval, certificatesigningrequests/status]}
- {verbs: [approve], apiGroups: [certificates.k8s.io], resources: [signers], resourceNames: ["example.com/*"]}`), create)).must(t)
	bind(t, admin, "", "april", "approver")
	requests := clientFor(t, c, "april").CertificatesV1().CertificateSigningRequests()
	harness.Eventually(t, "the role works", func() error { return do(requests.List(ctx, list)).err })
	approve := func(signer string) outcome[*certificatesv1.CertificateSigningRequest] {
		csr := do(requests.Create(ctx, newSigningRequest(t, signer, "someone"), create)).must(t)
		csr.Status.Conditions = []certificatesv1.CertificateSigningRequestCondition{{Type: certificatesv1.CertificateApproved, Status: corev1.ConditionTrue}}
		return do(requests.UpdateApproval(ctx, csr.Name, csr, update))
	}
	approve(certificatesv1.KubeAPIServerClientSignerName).fails(t, 403)
	approved := approve("example.com/web").must(t)
	approved.Status.Certificate = c.CA.Cert
	do(requests.UpdateStatus(ctx, approved, update)).fails(t, 403)
	do(requests.Create(ctx, newSigningRequest(t, certificatesv1.KubeAPIServerClientSignerName, "someone", "system:masters"), create)).fails(t, 403)
}

func TestPluginsAreSwitchedAndConfiguredByFlags(t *testing.T) {
	t.Parallel()
	c := start(t, harness.Default, "--disable-admission-plugins=ServiceAccount", "--default-not-ready-toleration-seconds=7",
		"--enable-admission-plugins=AlwaysPullImages,DenyServiceExternalIPs,ExtendedResourceToleration,LimitPodHardAntiAffinityTopology,OwnerReferencesPermissionEnforcement",
		"--admission-control-config-file="+tempFile(t, "admission.yaml", `
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
- name: PodSecurity
  configuration:
    apiVersion: pod-security.admission.config.k8s.io/v1
    kind: PodSecurityConfiguration
    defaults: {enforce: baseline}
    exemptions: {namespaces: [kube-system]}`))
	admin := c.Client(t)
	with := func(namespace, fields string) outcome[*corev1.Pod] {
		text := `{metadata: {name: p}, spec: {containers: [{name: app, image: "app:1", resources: {limits: {example.com/gpu: 1}}}], %s}}`
		return do(admin.CoreV1().Pods(namespace).Create(ctx, parse[corev1.Pod](t, text, fields), create))
	}
	with("default", "hostPID: true").fails(t, 403, "PodSecurity")
	with("default", "affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: zone}]}}").fails(t, 403)
	spec := with("kube-system", "hostPID: true").must(t).Spec
	equal(t, "account", spec.ServiceAccountName, "")
	equal(t, "pull policy", spec.Containers[0].ImagePullPolicy, corev1.PullAlways)
	equal(t, "seconds", spec.Tolerations[0].TolerationSeconds, new(int64(7)))
	equal(t, "device toleration", spec.Tolerations[2].Key, "example.com/gpu")
	do(admin.CoreV1().Services("default").Create(ctx, parse[corev1.Service](t, `{metadata: {name: s}, spec: {ports: [{port: 1}], externalIPs: [192.0.2.9]}}`), create)).fails(t, 403)

	bind(t, admin, "", "owen", "system:aggregate-to-edit")
	owned := func(blocks bool) outcome[*corev1.ConfigMap] {
		text := `metadata: {name: c, ownerReferences: [{apiVersion: v1, kind: Node, name: w1, uid: u, blockOwnerDeletion: %v}]}`
		return do(clientFor(t, c, "owen").CoreV1().ConfigMaps("default").Create(ctx, parse[corev1.ConfigMap](t, text, blocks), dryRun))
	}
	harness.Eventually(t, "he can name an owner", func() error { return owned(false).err })
	owned(true).fails(t, 403, "blockOwnerDeletion")
}
