package access

import (
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"kermo.dev/test/internal/harness"
)

type team struct {
	name   string // of its namespace, its administrator and the node that runs its pod
	client *kubernetes.Clientset
	pod    *corev1.Pod
}

func newTeam(t *testing.T, c *harness.Cluster, name string) team {
	admin := c.Client(t)
	newNamespace(t, admin, name)
	do(admin.CoreV1().Namespaces().Patch(ctx, name, types.MergePatchType, []byte(`{"metadata":{"labels":{"pod-security.kubernetes.io/enforce":"baseline"}}}`), patch)).must(t)
	newQuota(t, admin, name, `{hard: {pods: "2"}}`)
	bind(t, admin, name, name, "admin")

	client := clientFor(t, c, name)
	for _, secret := range []string{"mounted", "unused"} {
		harness.Eventually(t, "the team can write", func() error {
			return do(client.CoreV1().Secrets(name).Create(ctx, &corev1.Secret{ObjectMeta: named(secret)}, create)).err
		})
	}
	pod := newPod("app")
	pod.Spec.NodeName = name
	pod.Spec.Volumes = []corev1.Volume{{Name: "s", VolumeSource: corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "mounted"}}}}
	return team{name, client, do(client.CoreV1().Pods(name).Create(ctx, pod, create)).must(t)}
}

func TestTwoTeamsShareACluster(t *testing.T) {
	c := shared(t)
	aggregate(t, c.Client(t))
	red, blue := newTeam(t, c, "red"), newTeam(t, c, "blue")

	for us, them := range map[team]team{red: blue, blue: red} {
		core := us.client.CoreV1()
		do(core.Secrets(them.name).Get(ctx, "mounted", get)).fails(t, 403)
		do(core.Secrets("").List(ctx, list)).fails(t, 403)
		do(core.Pods(them.name).Watch(ctx, list)).fails(t, 403)
		do(core.Pods(them.name).Create(ctx, newPod("intruder"), create)).fails(t, 403)
		do(0, core.Pods(them.name).Delete(ctx, "app", remove)).fails(t, 403)
		requestToken(us.client, them.name, authenticationv1.TokenRequestSpec{}).fails(t, 403)

		// Nor is there a way round: by a binding, a token, the host, or a looser namespace.
		binding := &rbacv1.RoleBinding{ObjectMeta: named("more"), RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"}}
		do(us.client.RbacV1().RoleBindings(us.name).Create(ctx, binding, create)).fails(t, 403)
		account := harness.Clientset(t, withToken(c.APIServer, requestToken(us.client, us.name, authenticationv1.TokenRequestSpec{}).must(t)))
		do(account.CoreV1().Secrets(them.name).List(ctx, list)).fails(t, 403)
		onHost := newPod("on-host")
		onHost.Spec.HostPID = true
		do(core.Pods(us.name).Create(ctx, onHost, create)).fails(t, 403, "violates PodSecurity")
		do(core.Namespaces().Patch(ctx, us.name, types.MergePatchType, []byte(`{"metadata":{"labels":null}}`), patch)).fails(t, 403)

		do(core.Pods(us.name).Create(ctx, newPod("second"), create)).must(t)
		do(core.Pods(us.name).Create(ctx, newPod("third"), create)).fails(t, 403, "exceeded quota")
		do(0, core.ResourceQuotas(us.name).Delete(ctx, "quota", remove)).fails(t, 403)

		kubelet := nodeClient(t, c, us.name)
		node := kubelet.CoreV1()
		harness.Eventually(t, "the node reads its pod's Secret", func() error { return do(node.Secrets(us.name).Get(ctx, "mounted", get)).err })
		do(node.Secrets(us.name).List(ctx, metav1.ListOptions{FieldSelector: "metadata.name=mounted"})).must(t)
		do(node.Secrets(us.name).Get(ctx, "unused", get)).fails(t, 403)
		do(node.Secrets(us.name).List(ctx, list)).fails(t, 403)
		do(node.Secrets(them.name).Get(ctx, "mounted", get)).fails(t, 403)
		do(node.Pods(them.name).Get(ctx, "app", get)).fails(t, 403)
		do(node.Pods("").List(ctx, list)).fails(t, 403)
		equal(t, "the node's pods", len(do(node.Pods("").List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + us.name})).must(t).Items), 1)
		requestToken(kubelet, us.name, boundTo("Pod", us.pod)).must(t)
		requestToken(kubelet, them.name, boundTo("Pod", them.pod)).fails(t, 403)
		requestToken(kubelet, us.name, authenticationv1.TokenRequestSpec{}).fails(t, 403)
		foreign := boundTo("Pod", us.pod)
		foreign.Audiences = []string{"vault"}
		requestToken(kubelet, us.name, foreign).fails(t, 403)
		do(node.Pods(us.name).UpdateStatus(ctx, us.pod, update)).must(t)
		do(node.Pods(them.name).Patch(ctx, "app", types.MergePatchType, []byte(`{"status":{"phase":"Failed"}}`), patch, "status")).fails(t, 403)
		do(node.Pods(us.name).Patch(ctx, "app", types.MergePatchType, []byte(`{"metadata":{"labels":{"app":"theirs"}}}`), patch, "status")).fails(t, 403)
		do(0, node.Pods(them.name).Delete(ctx, "app", remove)).fails(t, 403)
	}

	node := nodeClient(t, c, "red").CoreV1()
	harness.Must(t, node.Pods("red").Delete(ctx, "app", *metav1.NewDeleteOptions(0)))
	harness.Eventually(t, "the Secret goes with the pod", func() error { return do(node.Secrets("red").Get(ctx, "mounted", get)).is(403) })
}

func TestANodeReadsTheVolumesOfItsPods(t *testing.T) {
	c := shared(t)
	admin := c.Client(t)
	ns := newNamespace(t, admin, "volumes")
	do(admin.CoreV1().PersistentVolumes().Create(ctx, parse[corev1.PersistentVolume](t, `
metadata: {name: disk}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 1Gi}
  claimRef: {namespace: volumes, name: data}
  csi:
    driver: example.com
    volumeHandle: "1"
    nodeStageSecretRef: {namespace: kube-system, name: for-nodes}
    controllerPublishSecretRef: {namespace: kube-system, name: for-controllers}`), create)).must(t)
	do(admin.CoreV1().Pods(ns).Create(ctx, parse[corev1.Pod](t, `
metadata: {name: db}
spec: {nodeName: storage, containers: [{name: db, image: db}], volumes: [{name: d, persistentVolumeClaim: {claimName: data}}]}`), create)).must(t)

	node, other := nodeClient(t, c, "storage").CoreV1(), nodeClient(t, c, "other").CoreV1()
	harness.Eventually(t, "the node reads the volume", func() error { return do(node.PersistentVolumes().Get(ctx, "disk", get)).err })
	do(node.Secrets("kube-system").Get(ctx, "for-nodes", get)).fails(t, 404)
	do(node.Secrets("kube-system").Get(ctx, "for-controllers", get)).fails(t, 403)
	do(other.Secrets("kube-system").Get(ctx, "for-nodes", get)).fails(t, 403)
	do(other.PersistentVolumes().Get(ctx, "disk", get)).fails(t, 403)
}

func TestANodeWritesOnlyWhatIsItsOwn(t *testing.T) {
	c := shared(t)
	client := nodeClient(t, c, "n1")
	nodes := client.CoreV1().Nodes()
	do(nodes.Create(ctx, &corev1.Node{ObjectMeta: named("n2")}, create)).fails(t, 403)
	do(nodes.Create(ctx, parse[corev1.Node](t, `metadata: {name: n1, labels: {node-role.kubernetes.io/control-plane: ""}}`), create)).fails(t, 403)
	node := do(nodes.Create(ctx, parse[corev1.Node](t, `metadata: {name: n1, labels: {kubernetes.io/os: linux, disk: ssd}}`), create)).must(t)
	equal(t, "taints", node.Spec.Taints, []corev1.Taint{{Key: corev1.TaintNodeNotReady, Effect: corev1.TaintEffectNoSchedule}})
	for _, change := range []string{`{"spec":{"taints":null}}`, `{"metadata":{"labels":{"node-restriction.kubernetes.io/pci":"yes"}}}`} {
		do(nodes.Patch(ctx, "n1", types.MergePatchType, []byte(change), patch)).fails(t, 403)
	}
	do(nodes.Patch(ctx, "n1", types.MergePatchType, []byte(`{"metadata":{"labels":{"topology.kubernetes.io/zone":"a"}}}`), patch)).must(t)

	leases := client.CoordinationV1().Leases
	do(leases("kube-node-lease").Create(ctx, &coordinationv1.Lease{ObjectMeta: named("n1")}, create)).must(t)
	do(leases("kube-node-lease").Create(ctx, &coordinationv1.Lease{ObjectMeta: named("n2")}, create)).fails(t, 403)
	do(leases("kube-system").Create(ctx, &coordinationv1.Lease{ObjectMeta: named("n1")}, create)).fails(t, 403)

	mirror := func(change func(*corev1.Pod)) outcome[*corev1.Pod] {
		pod := newPod("static-n1")
		pod.Spec.NodeName, pod.Annotations = "n1", map[string]string{corev1.MirrorPodAnnotationKey: "1"}
		pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: "n1", UID: node.UID, Controller: new(true)}}
		change(pod)
		return do(client.CoreV1().Pods("kube-system").Create(ctx, pod, dryRun))
	}
	harness.Eventually(t, "a mirror pod is taken", func() error { return mirror(func(*corev1.Pod) {}).err })
	mirror(func(p *corev1.Pod) { p.Spec.NodeName = "n2" }).fails(t, 403)
	mirror(func(p *corev1.Pod) { p.OwnerReferences = nil }).fails(t, 403)
	mirror(func(p *corev1.Pod) { p.Spec.ImagePullSecrets = []corev1.LocalObjectReference{{Name: "s"}} }).fails(t, 403)
	mirror(func(p *corev1.Pod) {
		p.Spec.Containers[0].EnvFrom = []corev1.EnvFromSource{{ConfigMapRef: &corev1.ConfigMapEnvSource{LocalObjectReference: corev1.LocalObjectReference{Name: "c"}}}}
	}).fails(t, 403)
	do(client.CertificatesV1().CertificateSigningRequests().Create(ctx,
		newSigningRequest(t, "kubernetes.io/kube-apiserver-client-kubelet", "system:node:n2", "system:nodes"), create)).fails(t, 403)
}
