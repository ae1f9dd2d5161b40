//go:build slow

package extensions

import (
	"context"
	"encoding/base64"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"kermo.dev/staging/version"
	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
	"kermo.dev/test/internal/operator"
)

type realCluster struct{ *localcluster.Cluster }

func TestOnARealCluster(t *testing.T) {
	c := realCluster{localcluster.Up(t, localcluster.Options{Workers: 1, Flags: []string{"--with=metrics-server"}, Config: `
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
controllerManager:
  extraArgs:
    - {name: horizontal-pod-autoscaler-sync-period, value: 3s}
`})}
	t.Run("kubectl top works, over verified TLS", c.topWorks)
	t.Run("an HPA follows real load up and down", c.autoscalerFollowsLoad)
	t.Run("a dead metrics-server fails only its own API", c.deadMetricsServerIsNamed)
	t.Run("an operator runs in pods, and outlives its leader", c.operatorRunsInPods)
}

func (c realCluster) awaitOutput(t *testing.T, pattern string, args ...string) (output string) {
	t.Helper()
	harness.Within(t, 3*time.Minute, fmt.Sprint("kubectl ", args, " prints ", pattern), func() (err error) {
		if output, err = localcluster.Run(c.KubectlCommand(t, args...)); err == nil && !regexp.MustCompile(pattern).MatchString(output) {
			err = fmt.Errorf("it prints:\n%s", output)
		}
		if err != nil {
			time.Sleep(time.Second)
		}
		return err
	})
	return output
}

func (c realCluster) topWorks(t *testing.T) {
	nodes := c.Kubectl(t, "top", "nodes")
	if !regexp.MustCompile(`(?s)cp1 +[1-9]\d*m +\d+% +[1-9]\d*Mi.*w1 +[1-9]\d*m +\d+% +[1-9]\d*Mi`).MatchString(nodes) {
		t.Errorf("kubectl top nodes prints:\n%s", nodes)
	}
	c.awaitOutput(t, `etcd-cp1 +[1-9]\d*m +[1-9]\d*Mi`, "top", "pods", "-n", "kube-system")
	contains(t, c.Kubectl(t, "explain", "nodemetrics.usage"), "usage")
	if all := c.Kubectl(t, "get", "-n", "kube-system", "-o", "json", "deployment/metrics-server", "apiservice/v1beta1.metrics.k8s.io"); strings.Contains(strings.ToLower(all), "insecure") {
		t.Errorf("something is not verified:\n%s", all)
	}

	top := func() (string, error) {
		return localcluster.Run(c.KubectlCommand(t, "top", "pods", "-n", "kube-system", "--as=ann"))
	}
	if _, err := top(); err == nil || !strings.Contains(err.Error(), "forbidden") {
		t.Errorf("a user without a role got %v", err)
	}
	c.Kubectl(t, "create", "clusterrolebinding", "ann", "--clusterrole=view", "--user=ann")
	c.awaitOutput(t, "etcd-cp1", "top", "pods", "-n", "kube-system", "--as=ann")

	secret := func() string {
		return c.Kubectl(t, "get", "-n", "kube-system", "secret/metrics-server-tls", "-o", "jsonpath={.metadata.uid}")
	}
	before := secret()
	if c.Local(t, "up", "--with=metrics-server"); secret() != before {
		t.Error("a second up replaced the certificate")
	}
	if _, err := localcluster.Run(c.LocalCommand(t, "up", "--with=dashboard")); err == nil || !strings.Contains(err.Error(), `"dashboard" is not an add-on`) {
		t.Errorf("an unknown add-on got %v", err)
	}
}

func (c realCluster) autoscalerFollowsLoad(t *testing.T) {
	c.Apply(t, `
apiVersion: apps/v1
kind: Deployment
metadata: {name: busy}
spec:
  selector: {matchLabels: {app: busy}}
  template:
    metadata: {labels: {app: busy}}
    spec:
      containers: [{name: web, image: "`+localcluster.DemoImage+`", resources: {requests: {cpu: 5m}}}]
---
apiVersion: v1
kind: Service
metadata: {name: busy}
spec: {selector: {app: busy}, ports: [{port: 8080}]}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: busy}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: busy}
  maxReplicas: 3
  metrics: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 60}}}]
  behavior: {scaleDown: {stabilizationWindowSeconds: 0}}
`)
	readyPods := []string{"get", "deployment/busy", "-o", "jsonpath={.spec.replicas} {.status.readyReplicas}"}
	c.awaitOutput(t, `^\d+$`, "get", "hpa/busy", "-o", "jsonpath={.status.currentMetrics[0].resource.current.averageUtilization}")
	c.awaitOutput(t, "^1 1$", readyPods...)

	url := "http://" + c.Kubectl(t, "get", "service/busy", "-o", "jsonpath={.spec.clusterIP}") + ":8080"
	transport := c.Transport(t, "w1")
	ctx, stop := context.WithTimeout(t.Context(), 4*time.Minute)
	var load sync.WaitGroup
	defer load.Wait()
	defer stop()
	load.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(4 * time.Millisecond) {
			_, _ = localcluster.Get(transport, url) // the pods' own CPU time is the check
		}
	})
	c.awaitOutput(t, "^3 3$", readyPods...)
	stop()
	c.awaitOutput(t, "^1 1$", readyPods...)
	contains(t, c.Kubectl(t, "describe", "hpa/busy"), "SuccessfulRescale")
	c.Kubectl(t, "delete", "hpa/busy", "deployment/busy", "service/busy")
}

func (c realCluster) deadMetricsServerIsNamed(t *testing.T) {
	c.Kubectl(t, "scale", "-n", "kube-system", "deployment/metrics-server", "--replicas=0")
	c.awaitOutput(t, `False \(MissingEndpoints\)`, "get", "apiservice/v1beta1.metrics.k8s.io")
	a := connect(t, c.Config(t))
	a.get("/apis/metrics.k8s.io/v1beta1/nodes").is(503, "kube-system/metrics-server has no ready endpoint")
	contains(t, c.Kubectl(t, "get", "nodes"), "w1")
	// It stays dead for the next step, whose operator and garbage collector must not mind.
}

func (c realCluster) operatorRunsInPods(t *testing.T) {
	c.Local(t, "load", harness.Bin(t, "test/operator.tar"))
	ca, encoded := harness.NewCA(t, "operator"), base64.StdEncoding.EncodeToString
	serving := ca.Server(t, "operator.default.svc")
	c.Apply(t, regexp.MustCompile(`(?m)^( +)service: .*$`).ReplaceAllString(operator.Manifest, "$0\n${1}caBundle: "+encoded(ca.Cert))+`---
apiVersion: v1
kind: Secret
metadata: {name: operator}
data: {tls.crt: `+encoded(serving.Cert)+`, tls.key: `+encoded(serving.Key)+`}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: operator}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: operator}
rules:
  - {apiGroups: [operator.example.com], resources: [timers, timers/status, timers/finalizers], verbs: [get, list, watch, update]}
  - {apiGroups: [""], resources: [configmaps, events], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: operator}
subjects: [{kind: ServiceAccount, name: operator, namespace: default}]
---
apiVersion: v1
kind: Service
metadata: {name: operator}
spec: {selector: {app: operator}, ports: [{port: 443, targetPort: 9443}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: operator}
spec:
  replicas: 2
  selector: {matchLabels: {app: operator}}
  template:
    metadata: {labels: {app: operator}}
    spec:
      serviceAccountName: operator
      volumes: [{name: certs, secret: {secretName: operator}}]
      containers:
        - name: operator
          image: localhost/kermo/operator:`+version.Kermo+`
          volumeMounts: [{name: certs, mountPath: /certs}]
          readinessProbe: {tcpSocket: {port: 9443}, periodSeconds: 1}
`)
	c.Kubectl(t, "rollout", "status", "deployment/operator", "--timeout=3m")
	a := connect(t, c.Config(t))
	a.timersWork()

	leader := func() string {
		pod, _, _ := strings.Cut(a.get("/apis/coordination.k8s.io/v1/namespaces/default/leases/operator").is(200).text("spec.holderIdentity"), "_")
		return pod
	}
	first := leader()
	c.Kubectl(t, "delete", "pod", first)
	c.Kubectl(t, "rollout", "status", "deployment/operator", "--timeout=3m")
	if a.timersWork(); leader() == first {
		t.Errorf("%s still leads", first)
	}

	// Deleting the definition waits for the operator to let go of its objects.
	const timers = "/apis/operator.example.com/v2/namespaces/default/timers"
	a.post(timers, `{apiVersion: operator.example.com/v2, kind: Timer, metadata: {name: last}, spec: {seconds: 1}}`).is(201)
	a.await(func() answer { return a.get(timers + "/last") }, 200, `"ready":true`)
	c.Kubectl(t, "delete", "crd/timers.operator.example.com", "--timeout=2m")
	a.get("/api/v1/namespaces/default/configmaps/last").is(404)
}
