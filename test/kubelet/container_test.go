package kubelet

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	authnv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
)

const settings = `---
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {COLOUR: blue}}
---
{apiVersion: v1, kind: Secret, metadata: {name: login}, stringData: {password: sesame}}
`

func TestEnvironmentNamesAndSecurityContext(t *testing.T) {
	s := onCommonNode(t)
	s.apply(settings + "---\n{apiVersion: v1, kind: Service, metadata: {name: my-db}, spec: {ports: [{name: sql, port: 5432}]}}")
	s.create("inside", `
restartPolicy: Never
hostname: alpha
subdomain: team
hostAliases: [{ip: 192.0.2.9, hostnames: [legacy]}]
dnsConfig: {options: [{name: ndots, value: "2"}]}
securityContext:
  runAsUser: 1000
  runAsGroup: 2000
  supplementalGroups: [3000]
  seccompProfile: {type: RuntimeDefault}
  sysctls: [{name: net.ipv4.ip_unprivileged_port_start, value: "77"}]
containers:
- name: env
  args: [env]
  resources: {limits: {memory: 64Mi}}
  envFrom: [{prefix: APP_, configMapRef: {name: settings}}, {secretRef: {name: absent, optional: true}}]
  env:
  - {name: PASSWORD, valueFrom: {secretKeyRef: {name: login, key: password}}}
  - {name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}}
  - {name: MIXED, value: "$(APP_COLOUR) $$(IP) $(UNSET)"}
- name: files
  args: [cat, /etc/hosts, /etc/resolv.conf, /proc/self/status, /proc/sys/net/ipv4/ip_unprivileged_port_start, /proc/mounts]
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}`)
	ip := s.await("inside", "succeeds", inPhase(corev1.PodSucceeded)).Status.PodIP
	env := s.logs("inside", corev1.PodLogOptions{Container: "env"})
	s.contains("the environment", env, "APP_COLOUR=blue\n", "PASSWORD=sesame\n", "\nIP=10.244.", "MEMORY=64\n", "MIXED=blue $(IP) $(UNSET)\n",
		"HOSTNAME=alpha\n", "KUBERNETES_SERVICE_HOST=10.96.0.1\n", "MY_DB_SERVICE_PORT_SQL=5432\n", "MY_DB_PORT_5432_TCP_PROTO=tcp\n")
	s.contains("the files", s.logs("inside", corev1.PodLogOptions{Container: "files"}),
		fmt.Sprintf("%s\talpha.team.%s.svc.cluster.local\talpha\n", ip, s.namespace), "192.0.2.9\tlegacy\n",
		fmt.Sprintf("search %s.svc.cluster.local svc.cluster.local cluster.local example.test\n", s.namespace), "nameserver 10.96.0.10\n", "options ndots:2\n",
		"Uid:\t1000", "Gid:\t2000", " 3000", "CapBnd:\t0000000000000400", "NoNewPrivs:\t1", "Seccomp:\t2", "\n77\n", " / overlay ro,", " /proc/sys proc ro,")
}

func TestPrivilegedPodInTheHostsNamespaces(t *testing.T) {
	s := onCommonNode(t)
	dir := t.TempDir()
	harness.WriteFile(t, dir+"/note", "from the host\n")
	s.create("agent", fmt.Sprintf(`
restartPolicy: Never
hostPID: true
volumes: [{name: host, hostPath: {path: %q, type: Directory}}]
containers: [{args: [cat, /host/note, /proc/1/cmdline, /proc/mounts], securityContext: {privileged: true}, volumeMounts: [{name: host, mountPath: /host}]}]`, dir))
	s.await("agent", "succeeds", inPhase(corev1.PodSucceeded))
	s.contains("the output", s.logs("agent", corev1.PodLogOptions{}), "from the host\n"+harness.Bin(t, "pause"), " /sys sysfs rw,")
}

func TestContainerWaitsAndSaysWhatIsMissing(t *testing.T) {
	s := onCommonNode(t)
	s.create("needy", `containers: [{envFrom: [{configMapRef: {name: settings}}]}, {name: root, securityContext: {runAsNonRoot: true}}]`)
	pod := s.await("needy", "cannot configure either container", func(p *corev1.Pod) bool {
		return waiting("CreateContainerConfigError")(p) && p.Status.ContainerStatuses[1].State.Waiting.Reason == "CreateContainerConfigError"
	})
	s.contains("the message", first(pod).State.Waiting.Message, "settings")
	s.contains("the message", pod.Status.ContainerStatuses[1].State.Waiting.Message, "runAsNonRoot")
	s.apply(settings)
	s.await("needy", "runs its first container", func(p *corev1.Pod) bool { return first(p).Ready })
	s.delete("needy")
}

func TestVariablesThatDoubleEachOtherAreRefused(t *testing.T) {
	s := onCommonNode(t)
	s.create("doubling", `containers: [{env: [{name: A, value: x}`+strings.Repeat(`, {name: A, value: $(A)$(A)}`, 25)+`]}]`)
	pod := s.await("doubling", "cannot be created", waiting("CreateContainerError"))
	cause := []string{"variable A", "over 6 MiB"}
	if !onKermo() {
		cause = []string{"larger than max"} // it expands all 32 MiB, and the runtime refuses them
	}
	s.contains("the message", first(pod).State.Waiting.Message, cause...)
	s.delete("doubling")
}

func TestVolumesFollowTheirSources(t *testing.T) {
	s := onCommonNode(t)
	s.apply(settings)
	pod := s.run("mounts", `
securityContext: {runAsUser: 1000, fsGroup: 2000}
volumes:
- {name: config, configMap: {name: settings}}
- {name: login, secret: {secretName: login, items: [{key: password, path: db/password, mode: 0400}]}}
- {name: about, downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}}
- {name: token, projected: {sources: [{serviceAccountToken: {path: jwt, audience: vault}}]}}
- {name: scratch, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
initContainers:
- {name: write, args: [write, /part/file, mine], env: [{name: DIR, value: b}], volumeMounts: [{name: scratch, mountPath: /part, subPathExpr: a/$(DIR)}]}
containers:
- volumeMounts:
  - {name: config, mountPath: /config}
  - {name: login, mountPath: /config/nested}
  - {name: config, mountPath: /colour, subPath: COLOUR}
  - {name: about, mountPath: /about}
  - {name: scratch, mountPath: /about/part, subPath: a}
  - {name: token, mountPath: /token}
  - {name: scratch, mountPath: /scratch}`)
	files := s.kubectl("exec", "mounts", "-c", "main", "--", "demo", "cat",
		"/config/COLOUR", "/config/nested/db/password", "/colour", "/about/labels", "/scratch/a/b/file", "/about/part/b/file", "/token/jwt")
	token, complete := strings.CutPrefix(files, `bluesesameblueapp="mounts"minemine`)
	if !complete {
		t.Fatalf("the files hold %q", files)
	}
	review := &authnv1.TokenReview{Spec: authnv1.TokenReviewSpec{Token: token, Audiences: []string{"vault"}}}
	review = made(s.client.AuthenticationV1().TokenReviews().Create(t.Context(), review, metav1.CreateOptions{}))(t)
	equal(t, "the token's user", review.Status.User.Username, "system:serviceaccount:"+s.namespace+":default")
	password := made(os.Stat(s.volume(pod, "secret", "login", "db", "password")))(t)
	equal(t, "the secret's mode", password.Mode(), 0o440)
	equal(t, "the secret's group", password.Sys().(*syscall.Stat_t).Gid, 2000)
	s.contains("the mount table", s.node.Mounts(t), string(pod.UID)+"/volumes/kubernetes.io~secret/login", "size=1024k")

	s.kubectl("patch", "configmap", "settings", "-p", `{"data":{"COLOUR":"green"}}`)
	if onKermo() { // upstream waits for the pod's next sync
		s.awaitFile(s.volume(pod, "configmap", "config", "COLOUR"), "green")
	}
	s.kubectl("label", "pod", "mounts", "tier=db")
	s.awaitFile(s.volume(pod, "downward-api", "about", "labels"), "app=\"mounts\"\ntier=\"db\"")
	s.awaitFile(s.volume(pod, "configmap", "config", "COLOUR"), "green")
}

func TestTearingDownASubPathLeavesTheHostsMountsAlone(t *testing.T) {
	s := onOwnNode(t, harness.Kermo, "")
	disks := s.node.Path("disks")
	s.run("nested", fmt.Sprintf(`
volumes: [{name: host, hostPath: {path: %q, type: DirectoryOrCreate}}]
containers:
- securityContext: {privileged: true}
  volumeMounts:
  - {name: host, mountPath: /a, subPath: a, mountPropagation: HostToContainer}
  - {name: host, mountPath: /b, subPath: b, mountPropagation: Bidirectional}
  - {name: host, mountPath: /c, subPath: c}`, disks))
	points := []string{disks + "/a/disk", disks + "/b/disk", disks + "/c"}
	for _, point := range points {
		made(s.node.Command("sh", "-ec", `mkdir -p "$0"; mount -t tmpfs disk "$0"; printf kept > "$0/file"`, point).Output())(t)
	}
	equal(t, "what the container sees of later mounts", s.kubectl("exec", "nested", "--", "demo", "cat", "/a/disk/file", "/b/disk/file"), "keptkept")
	s.delete("nested")
	s.awaitClean()
	for _, point := range points {
		data, _ := os.ReadFile(s.node.Inside(point + "/file"))
		equal(t, "the file in "+point, string(data), "kept")
	}
}

// claim makes a PersistentVolume with the given source, and a claim that is bound to it.
func (s *scene) claim(name, source string) {
	s.Helper()
	volume := s.namespace + "-" + name
	s.apply(fmt.Sprintf("apiVersion: v1\nkind: PersistentVolumeClaim\nmetadata: {name: %s}\nspec: {volumeName: %s, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}", name, volume))
	claims := s.client.CoreV1().PersistentVolumeClaims(s.namespace)
	claim := made(claims.Get(s.Context(), name, metav1.GetOptions{}))(s)
	s.apply(fmt.Sprintf(`
apiVersion: v1
kind: PersistentVolume
metadata: {name: %s}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 1Gi}
  claimRef: {namespace: %s, name: %s, uid: %s}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}}
  %s`, volume, s.namespace, name, claim.UID, source))
	claim.Status.Phase, claim.Status.Capacity = corev1.ClaimBound, claim.Spec.Resources.Requests
	made(claims.UpdateStatus(s.Context(), claim, metav1.UpdateOptions{}))(s)
}

func TestLocalVolumeOutlivesItsPod(t *testing.T) {
	s := onCommonNode(t)
	disk := s.node.Path("disks", s.namespace)
	harness.WriteFile(t, disk+"/old", "kept")
	s.claim("data", "local: {path: "+disk+"}")
	pod := s.create("writer", `
restartPolicy: Never
securityContext: {runAsUser: 1000, fsGroup: 2000}
volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
containers: [{args: [write, /data/new, written], volumeMounts: [{name: data, mountPath: /data}]}]`)
	s.await("writer", "succeeds", inPhase(corev1.PodSucceeded))
	s.delete("writer")
	harness.Eventually(t, "the pod's folder is gone", func() error {
		if _, err := os.Stat(s.node.Path("lib/kubelet/pods", string(pod.UID))); !os.IsNotExist(err) {
			return fmt.Errorf("stat says %v", err) //nolint:errorlint // it is usually nil
		}
		return nil
	})
	s.awaitFile(disk+"/old", "kept")
	s.awaitFile(disk+"/new", "written")
}

// memoryLimitFile is the limit of a burstable pod's cgroup, or of a child of it.
func (s *scene) memoryLimitFile(pod *corev1.Pod, child string) string {
	return s.memoryLimit(fmt.Sprintf("%s/kubepods/burstable/pod%s/%s", s.node.Cgroup, pod.UID, child))
}

func (s *scene) memoryLimit(path string) string {
	if len(s.node.CgroupDirs) == 1 {
		return "/sys/fs/cgroup/" + path + "/memory.max"
	}
	return "/sys/fs/cgroup/memory/" + path + "/memory.limit_in_bytes"
}

func TestResizeInPlace(t *testing.T) {
	s := onCommonNode(t)
	pod := s.run("elastic", `containers: [{resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {cpu: "1", memory: 64Mi}}}]`)
	id := strings.TrimPrefix(first(pod).ContainerID, "containerd://")
	s.awaitFile(s.memoryLimitFile(pod, ""), "67108864\n")
	s.resize("elastic", `{"limits":{"cpu":"2","memory":"128Mi"}}`)
	pod = s.await("elastic", "has grown", func(p *corev1.Pod) bool { return first(p).Resources.Limits.Memory().String() == "128Mi" })
	s.awaitFile(s.memoryLimitFile(pod, ""), "134217728\n")
	s.awaitFile(s.memoryLimitFile(pod, id), "134217728\n")
	s.resize("elastic", `{"requests":{"cpu":"10000"},"limits":{"cpu":"10000"}}`)
	pod = s.await("elastic", "cannot grow", func(p *corev1.Pod) bool { return condition(p, corev1.PodResizePending).Reason == "Infeasible" })
	equal(t, "the granted CPU", first(pod).Resources.Requests.Cpu().String(), "10m")
	equal(t, "the container", first(pod).ContainerID, "containerd://"+id)
}

func TestContainerOverItsMemoryLimitIsKilled(t *testing.T) {
	s := onCommonNode(t)
	s.create("hog", `{restartPolicy: Never, containers: [{args: [cat, /dev/zero], resources: {limits: {memory: 128Mi}}}]}`)
	equal(t, "the reason", first(s.await("hog", "fails", inPhase(corev1.PodFailed))).State.Terminated.Reason, "OOMKilled")
	if onKermo() {
		s.contains("the event", s.awaitEvent("OOMKilled"), "128Mi")
	}
}
