package why

import (
	"errors"
	"strings"
	"testing"
	"time"

	"sigs.k8s.io/yaml"
)

// world has a node, and a controller-manager and a scheduler that are at work.
const world = `
now: 2030-01-01T12:00:00Z
nodes: [{metadata: {name: w1}, status: {conditions: [{type: Ready, status: "True"}]}}]
leases:
- {metadata: {namespace: kube-system, name: kube-controller-manager}, spec: {holderIdentity: cp1, renewTime: "2030-01-01T12:00:00.000000Z"}}
- {metadata: {namespace: kube-system, name: kube-scheduler}, spec: {holderIdentity: cp1, renewTime: "2030-01-01T12:00:00.000000Z"}}
`

// ask reads a Snapshot from YAML, whose keys replace the world's.
func ask(t *testing.T, object, objects string, unread ...string) Answer {
	t.Helper()
	s := &Snapshot{Unread: map[string]error{}}
	target, err := ParseTarget(object, "")
	if err = errors.Join(err, yaml.Unmarshal([]byte(world), s), yaml.Unmarshal([]byte(objects), s)); err != nil {
		t.Fatal(err)
	}
	for _, resource := range unread {
		s.Unread[resource] = errors.New("forbidden")
	}
	answer, err := Explain(s, target)
	if err != nil {
		t.Fatal(err)
	}
	return answer
}

func podWith(status string) string {
	return "pods: [{metadata: {name: p, uid: p}, spec: {nodeName: w1, containers: [{name: c, image: i, livenessProbe: {tcpSocket: {port: 9}}, " +
		"resources: {limits: {memory: 64Mi}}}]}, status: {containerStatuses: [{name: c, " + status + "}]}}]\n"
}

const (
	backingOff = "state: {waiting: {reason: CrashLoopBackOff}}, lastState: {terminated: "
	unhealthy  = "events: [{involvedObject: {uid: p, fieldPath: 'spec.containers{c}'}, reason: Unhealthy, message: Liveness probe failed, lastTimestamp: 2030-01-01T11:59:00Z}]"
	claim      = "claims: [{metadata: {name: data}, spec: {storageClassName: local, resources: {requests: {storage: 5Gi}}}}]\n"
)

// The suite in test/observe has the causes that a real cluster can be made to show quickly.
func TestTheCauseIsNamed(t *testing.T) {
	for _, c := range []struct{ name, object, objects, reason, words string }{
		{"memory", "pod/p", podWith(backingOff + "{exitCode: 137, reason: OOMKilled}}"), "OOMKilled", "its memory limit is 64Mi"},
		{"killed by a probe", "pod/p", podWith(backingOff+"{exitCode: 137}}") + unhealthy, "Probe", "liveness probe of container c"},
		{"a crash that also fails its probe", "pod/p", podWith(backingOff+"{exitCode: 2}}") + unhealthy, "Crash", "--previous"},
		{"a program that finishes", "pod/p", podWith(backingOff + "{exitCode: 0}}"), "Exits", "run it as a Job"},
		{"a private image", "pod/p", podWith("state: {waiting: {reason: ErrImagePull, message: 401 Unauthorized}}"), "ImagePull", "imagePullSecret"},
		{"a gate", "pod/p", "pods: [{metadata: {name: p}, spec: {schedulingGates: [{name: example.com/hold}]}}]", "SchedulingGate", "example.com/hold"},
		{"a node that is gone", "pod/p", "pods: [{metadata: {name: p}, spec: {nodeName: w9}}]", "NodeMissing", "w9 does not exist"},
		{"a pause", "deploy/d", "deployments: [{metadata: {name: d}, spec: {paused: true}}]", "Paused", "rollout resume deployment/d"},
		{"no controller", "deploy/d", "deployments: [{metadata: {name: d}}]\nleases: []", "NoLeader", "kube-controller-manager"},
		{
			"a refusal whose event has expired", "sts/db",
			`statefulsets: [{metadata: {name: db}, status: {conditions: [{type: ReplicaFailure, status: "True", message: "failed quota: cpu: must specify limits.cpu"}]}}]`,
			"Quota", "the quota cpu demands requests or limits",
		},
		{
			"a small volume", "pvc/data",
			claim + "classes: [{metadata: {name: local}, provisioner: kubernetes.io/no-provisioner}]\nvolumes: [{metadata: {name: v}, spec: {storageClassName: local, capacity: {storage: 1Gi}}}]",
			"NoVolume", "volume v has 1Gi, not 5Gi",
		},
		{"a silent provisioner", "pvc/data", claim + "classes: [{metadata: {name: local}, provisioner: csi.example.com}]", "NoProvisioner", "csi.example.com"},
		{
			"a claim in use", "claim/data",
			"claims: [{metadata: {name: data, deletionTimestamp: 2030-01-01T11:00:00Z, finalizers: [kubernetes.io/pvc-protection]}}]\n" +
				"pods: [{metadata: {name: p}, spec: {volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]}}]",
			"ClaimInUse", "used by pod p",
		},
		{
			"a full disk", "node/w1", `nodes: [{metadata: {name: w1}, status: {conditions: [{type: Ready, status: "True"}, {type: DiskPressure, status: "True"}]}}]`,
			"DiskPressure", "short of disk space",
		},
		{"no pod network", "no/w1", `nodes: [{metadata: {name: w1}, status: {conditions: [{type: Ready, status: "False", message: cni plugin not initialized}]}}]`, "NodeNetwork", "has no pod network"},
	} {
		t.Run(c.name, func(t *testing.T) {
			if a := ask(t, c.object, c.objects); len(a.Causes) != 1 || a.Causes[0].Reason != c.reason || !strings.Contains(a.Text(), c.words) {
				t.Errorf("want %s with %q, got %+v", c.reason, c.words, a)
			}
		})
	}
}

func TestWhatCouldNotBeListedIsNotCalledMissing(t *testing.T) {
	text := ask(t, "pvc/data", claim, "storageclasses").Text()
	if strings.Contains(text, "does not exist") || !strings.Contains(text, "would be missed: storageclasses") {
		t.Error(text)
	}
}

func TestAnOldRestartIsNoTrouble(t *testing.T) {
	ended := time.Date(2030, 1, 1, 11, 0, 0, 0, time.UTC).Format(time.RFC3339)
	pod := podWith("ready: true, restartCount: 5, state: {running: {}}, lastState: {terminated: {exitCode: 1, finishedAt: " + ended + "}}")
	if a := ask(t, "pod/p", strings.Replace(pod, "status: {", `status: {conditions: [{type: Ready, status: "True"}], `, 1)); len(a.Causes) > 0 {
		t.Error(a.Text())
	}
}

func TestATenantCannotSteerTheTerminal(t *testing.T) {
	text := ask(t, "pod/p", podWith(backingOff+`{exitCode: 1, message: "\e[2J\nCause: forged"}}`)).Text()
	if strings.Contains(text, "\x1b") || strings.Count(text, "\nCause:") != 1 || !strings.Contains(text, "forged") {
		t.Errorf("%q", text)
	}
}
