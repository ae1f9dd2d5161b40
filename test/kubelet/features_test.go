//go:build slow

package kubelet

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

// output runs a pod to its end, and returns what its container printed.
func (s *scene) output(name, spec string) string {
	s.Helper()
	s.create(name, "restartPolicy: Never\n"+spec)
	s.await(name, "ends", func(p *corev1.Pod) bool { return first(p).State.Terminated != nil })
	return s.logs(name, corev1.PodLogOptions{Container: "main"})
}

func TestDNSPoliciesChooseTheResolvers(t *testing.T) {
	s := onCommonNode(t)
	for name, c := range map[string]struct{ spec, want string }{
		"default":      {"dnsPolicy: Default", "192.0.2.53"},
		"none":         {"dnsPolicy: None\ndnsConfig: {nameservers: [192.0.2.54]}", "192.0.2.54"},
		"host":         {"hostNetwork: true", "192.0.2.53"},
		"host-cluster": {"hostNetwork: true\ndnsPolicy: ClusterFirstWithHostNet", "10.96.0.10"},
	} {
		file := s.output(name, c.spec+"\ncontainers: [{args: [cat, /etc/resolv.conf]}]")
		if strings.Count(file, "nameserver") != 1 || !strings.Contains(file, "nameserver "+c.want+"\n") {
			t.Errorf("pod %s should ask only %s:\n%s", name, c.want, file)
		}
	}
}

func TestSharedNamespacesAndALocalSeccompProfile(t *testing.T) {
	s := onCommonNode(t)
	s.contains("process 1", s.output("shared", "shareProcessNamespace: true\ncontainers: [{args: [cat, /proc/1/cmdline]}]"), "pause")

	note := harness.WriteFile(t, s.node.Inside("/dev/shm/"+filepath.Base(os.TempDir())+s.namespace), "the host's")
	t.Cleanup(func() { os.Remove(note) })
	equal(t, "the shared memory", s.output("ipc", fmt.Sprintf("hostIPC: true\ncontainers: [{args: [cat, /dev/shm/%s]}]", filepath.Base(note))), "the host's")

	harness.WriteFile(t, s.node.Path("lib/kubelet/seccomp/deaf.json"), `{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["listen"], "action": "SCMP_ACT_ERRNO"}]}`)
	s.contains("the output", s.output("deaf", "securityContext: {seccompProfile: {type: Localhost, localhostProfile: deaf.json}}"), "listen: operation not permitted")
}

func TestQOSClassesHaveTheirCgroups(t *testing.T) {
	s := onCommonNode(t)
	for class, c := range map[corev1.PodQOSClass]struct{ resources, parent string }{
		corev1.PodQOSGuaranteed: {`{limits: {cpu: 250m, memory: 64Mi}}`, "kubepods"},
		corev1.PodQOSBurstable:  {`{requests: {cpu: 10m}}`, "kubepods/burstable"},
		corev1.PodQOSBestEffort: {`{}`, "kubepods/besteffort"},
	} {
		name := strings.ToLower(string(class))
		pod := s.run(name, "containers: [{resources: "+c.resources+"}]")
		equal(t, "the class", pod.Status.QOSClass, class)
		own := filepath.Join(s.node.Cgroup, c.parent, "pod"+string(pod.UID), strings.TrimPrefix(first(pod).ContainerID, "containerd://"))
		made(os.Stat(filepath.Dir(s.memoryLimit(own))))(t)
		if class == corev1.PodQOSGuaranteed {
			s.awaitFile(s.memoryLimit(filepath.Dir(own)), "67108864\n")
		}
		s.delete(name)
	}
}

func TestFailedStartupAndLivenessProbesRestartTheContainer(t *testing.T) {
	s := onCommonNode(t)
	const strict = `periodSeconds: 1, failureThreshold: 2`
	probes := map[string]string{
		"startup-exec":  `startupProbe: {exec: {command: [demo, exit, "1"]}, timeoutSeconds: 30, ` + strict + `}`,
		"startup-grpc":  `startupProbe: {grpc: {port: 8081}, ` + strict + `}`,
		"startup-http":  `startupProbe: {httpGet: {path: /healthz, port: 8080}, ` + strict + `}`,
		"liveness-grpc": `livenessProbe: {grpc: {port: 8081}, ` + strict + `}`,
		"liveness-http": `livenessProbe: {httpGet: {path: /healthz, port: 8080}, ` + strict + `}`,
		"liveness-tcp":  `livenessProbe: {tcpSocket: {port: 8081}, ` + strict + `}`,
	}
	for name, probe := range probes {
		s.create(name, `containers: [{args: [serve, -ready-file, /absent], `+probe+`}]`)
	}
	for name := range probes {
		s.await(name, "restarts", func(p *corev1.Pod) bool { return first(p).RestartCount > 0 })
		s.delete(name)
	}
}

func TestEndingPodKeepsItsReadinessProbeAndLosesItsLivenessProbe(t *testing.T) {
	s := onCommonNode(t)
	j := newJournal(t)
	probe := func(path string) string {
		return fmt.Sprintf(`{httpGet: {host: %s, port: %d, path: %s}, periodSeconds: 1, timeoutSeconds: 10}`, harness.HostIP, j.port, path)
	}
	s.run("ending", fmt.Sprintf(`
terminationGracePeriodSeconds: 600
containers: [{args: [sleep, -ignore-term], livenessProbe: %s, readinessProbe: %s, lifecycle: {preStop: {httpGet: {host: %s, port: %d, path: /stop}}}}]`,
		probe("/live"), probe("/ready"), harness.HostIP, j.port))
	s.delete("ending")
	var since string
	harness.Eventually(t, "readiness is probed five times after the hook", func() error {
		if _, since, _ = strings.Cut(j.String(), "/stop"); strings.Count(since, "/ready") < 5 {
			return errors.New(j.String())
		}
		return nil
	})
	if strings.Count(since, "/live") > 1 { // one may have been under way
		t.Errorf("after the hook came%s", since)
	}
	s.deleteAtOnce("ending")
}

func TestSidecarsStopAfterTheAppAndInReverseOrder(t *testing.T) {
	s := onCommonNode(t)
	// Each end is put off by a hook that is longer the sooner it should come, so only waiting gives this order.
	s.run("layered", `
initContainers:
- {name: first, restartPolicy: Always, args: [sleep]}
- {name: second, restartPolicy: Always, args: [sleep], lifecycle: {preStop: {sleep: {seconds: 2}}}}
containers: [{args: [sleep], lifecycle: {preStop: {sleep: {seconds: 4}}}}]`)
	s.kubectl("patch", "pod", "layered", "-p", `{"metadata":{"finalizers":["example.test/keep"]}}`)
	s.delete("layered")
	status := s.await("layered", "ends", inPhase(corev1.PodSucceeded)).Status
	end := func(c corev1.ContainerStatus) time.Time { return c.State.Terminated.FinishedAt.Time }
	if app, second, first := end(status.ContainerStatuses[0]), end(status.InitContainerStatuses[1]), end(status.InitContainerStatuses[0]); second.Before(app) || first.Before(second) {
		t.Errorf("the app ended at %v, the second sidecar at %v and the first at %v", app, second, first)
	}
}

func TestDeadContainersAndTheirLogsAreCollected(t *testing.T) {
	s := onOwnNode(t, harness.Default, "featureGates: {KubeletCrashLoopBackOffMax: true}\ncrashLoopBackOff: {maxContainerRestartPeriod: 1s}")
	pod := s.create("crash", `{restartPolicy: OnFailure, containers: [{args: [exit, "1"]}]}`)
	s.await("crash", "keeps crashing", func(p *corev1.Pod) bool { return first(p).RestartCount >= 4 })
	harness.Eventually(t, "at most two runs are left", func() error {
		containers := strings.Fields(s.node.Ctr(t, "containers", "list", "-q", `labels."io.kubernetes.container.name"==main`))
		logs, _ := filepath.Glob(s.node.Path("log/pods/*"+string(pod.UID), "main/*"))
		if len(containers) == 0 || len(containers) > 2 || len(logs) > 2 {
			return fmt.Errorf("there are %v and %v", containers, logs)
		}
		return nil
	})
}

func TestAStuckPullHoldsUpNoOther(t *testing.T) {
	s := onOwnNode(t, harness.Default, "serializeImagePulls: false")
	host := s.startRegistry()
	s.kubectl("create", "secret", "docker-registry", "pull", "--docker-server="+host, "--docker-username=ci", "--docker-password=sesame")
	s.create("stuck", fmt.Sprintf(`containers: [{image: %q}]`, host+"/stuck:1"))
	s.awaitEvent("Pulling")
	s.run("quick", fmt.Sprintf(`{imagePullSecrets: [{name: pull}], containers: [{image: %q}]}`, host+"/private/demo:1"))
	equal(t, "the first pod's pull going on", waiting("ContainerCreating")(s.get("stuck")), true)
}

func TestFailedPullBacksOffAndIsTriedAgain(t *testing.T) {
	s := onOwnNode(t, harness.Default, "")
	host := s.startRegistry()
	s.create("patient", fmt.Sprintf(`{imagePullSecrets: [{name: pull}], containers: [{image: %q}]}`, host+"/private/demo:1"))
	s.await("patient", "backs off", waiting("ImagePullBackOff"))
	s.kubectl("create", "secret", "docker-registry", "pull", "--docker-server="+host, "--docker-username=ci", "--docker-password=sesame")
	s.await("patient", "is ready", ready)
}

func TestSubPathThatLeavesItsVolumeIsRefused(t *testing.T) {
	s := onCommonNode(t)
	volume := t.TempDir()
	harness.Must(t, os.Symlink(t.TempDir(), volume+"/out"))
	s.create("astray", fmt.Sprintf(`{volumes: [{name: v, hostPath: {path: %q}}], containers: [{volumeMounts: [{name: v, mountPath: /v, subPath: out}]}]}`, volume))
	s.contains("the message", first(s.await("astray", "is not started", waiting("CreateContainerConfigError"))).State.Waiting.Message, "subPath")
	s.delete("astray")
}

func TestLogsHaveTimesAndCanStartFromOne(t *testing.T) {
	s := onCommonNode(t)
	s.apply(settings)
	equal(t, "the log", s.output("dated", `containers: [{args: [echo, $(COLOUR)], env: [{name: COLOUR, valueFrom: {configMapKeyRef: {name: settings, key: COLOUR}}}]}]`), "blue\n")
	stamp, _, _ := strings.Cut(s.logs("dated", corev1.PodLogOptions{Timestamps: true}), " blue\n")
	written := made(time.Parse(time.RFC3339Nano, stamp))(t)
	equal(t, "the log since before", s.logs("dated", corev1.PodLogOptions{SinceTime: &metav1.Time{Time: written}}), "blue\n")
	equal(t, "the log since after", s.logs("dated", corev1.PodLogOptions{SinceTime: &metav1.Time{Time: written.Add(time.Second)}}), "")
	equal(t, "the last hour's log", s.logs("dated", corev1.PodLogOptions{SinceSeconds: new(int64(3600))}), "blue\n")
}

func TestStaticPodIsTheSameHoweverItsFileIsSaved(t *testing.T) {
	s := onOwnNode(t, harness.Default, "")
	spec := fmt.Sprintf("\n  hostNetwork: true\n  containers:\n  - name: main # the only one\n    image: %s\n    args: [sleep]", nodes.Demo)
	mirror, file := s.writeManifest("saved.yaml", "saved", spec), s.node.Path("manifests", "saved.yaml")
	running, plain := s.await(mirror, "is ready", ready), made(os.ReadFile(file))(t)
	windows := strings.ReplaceAll(string(plain), "\n", "\r\n")
	wide := []byte{0xff, 0xfe}
	for _, ascii := range []byte(windows) {
		wide = append(wide, ascii, 0)
	}
	for form, text := range map[string][]byte{
		"windows": []byte(windows), "marked": []byte("\ufeff" + windows), "wide": wide, "json": made(yaml.YAMLToJSON(plain))(t),
	} {
		harness.WriteFile(t, file, text)
		// A later file's pod shows that this one was read.
		s.await(s.writeManifest(form+".yaml", form, spec), "is ready", ready)
		now := s.get(mirror)
		equal(t, "the pod from the "+form+" file", fmt.Sprint(now.UID, first(now).ContainerID, ready(now)), fmt.Sprint(running.UID, first(running).ContainerID, true))
	}
	// A file that did not parse would have kept its pod too.
	if log := s.node.Kubelet.Log(); strings.Contains(log, "saved.yaml") {
		t.Errorf("the kubelet complains of the file:\n%s", log)
	}
}
