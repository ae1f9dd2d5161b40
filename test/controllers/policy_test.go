package controllers_test

import (
	"strings"
	"testing"
)

func TestDisruptionBudgetCountsWhatCanBeSpared(t *testing.T) {
	s := start(t)
	const counts = ".status.expectedPods .status.currentHealthy .status.desiredHealthy .status.disruptionsAllowed "
	s.create(workload("Deployment", "web", "v1", "replicas: 4", ""),
		`{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: web}, spec: {maxUnavailable: 25%, selector: {matchLabels: {app: web}}}}`)
	s.want("poddisruptionbudgets/web", counts+condition("DisruptionAllowed", "reason"), "4 4 3 1 SufficientPods")
	s.patch("pods/"+strings.Fields(s.get("pods", names))[0], `{status: {conditions: [{type: Ready, status: "False"}]}}`, "status")
	s.want("poddisruptionbudgets/web", counts+condition("DisruptionAllowed", "reason"), "4 3 3 0 InsufficientPods")
	s.patch("poddisruptionbudgets/web", `{spec: {maxUnavailable: null, minAvailable: 1}}`)
	s.want("poddisruptionbudgets/web", counts, "4 3 1 2")
}

func TestQuotaUsageFollowsTheNamespace(t *testing.T) {
	s := start(t)
	const used = `.status.used.pods .status.used.requests\.cpu .status.used.services\.nodeports .status.used.count/roles\.rbac\.authorization\.k8s\.io`
	s.create(`{apiVersion: v1, kind: Pod, metadata: {name: one}, spec: {containers: [{name: c, image: v1, resources: {requests: {cpu: 250m}}}]}}`,
		service("web", "", "type: NodePort"), `{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: one}}`,
		`{apiVersion: v1, kind: ResourceQuota, metadata: {name: idle}, spec: {hard: {pods: 5}, scopes: [BestEffort]}}`,
		`{apiVersion: v1, kind: ResourceQuota, metadata: {name: all}, spec: {hard: {pods: 5, requests.cpu: 1, services.nodeports: 2, count/roles.rbac.authorization.k8s.io: 2}}}`)
	s.want("resourcequotas/all", used, "1 250m 1 1")
	s.want("resourcequotas/idle", used, "0")
	s.delete("pods/one")
	s.delete("services/web")
	s.delete("roles/one")
	s.want("resourcequotas/all", used, "0 0 0 0")
}

// No metrics API is served here, so this covers what an autoscaler does without one.
func TestAutoscalerKeepsItsRangeAndSaysThatMetricsAreMissing(t *testing.T) {
	s := start(t)
	s.create(workload("Deployment", "web", "v1", "replicas: 1", ""), `{apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, metadata: {name: web},
		spec: {minReplicas: 2, maxReplicas: 4, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}}}`)
	s.want("deployments/web", ".spec.replicas", "2")
	s.want("horizontalpodautoscalers/web", condition("ScalingActive", "reason"), "FailedGetResourceMetric")
	s.patch("deployments/web", `{spec: {replicas: 6}}`)
	s.want("deployments/web", ".spec.replicas", "4")
}

func TestWorkloadRollsWhenItsConfigurationChanges(t *testing.T) {
	kermoOnly(t)
	s := start(t)
	s.grantKermoRole("config-restart-controller")
	s.nodes.add(t, "configured", s.ns, s.ns)
	const uses = "nodeSelector: {pool: $NS}, volumes: [{name: v, configMap: {name: settings}}, {name: w, secret: {secretName: password}}]"
	s.create(configMap("settings", ""), `{apiVersion: v1, kind: Secret, metadata: {name: password}}`, workload("Deployment", "indifferent", "v1", "", uses))
	for _, kind := range []string{"Deployment", "StatefulSet", "DaemonSet"} {
		name := strings.ToLower(kind)
		s.create(workload(kind, name, "v1", "", uses))
		s.patch(kind+"/"+name, `{metadata: {annotations: {kermo.dev/restart-on-config-change: "true"}}}`)
		s.wantAmong(kind+"/"+name, `.metadata.annotations.kermo\.dev/config-digests`, "ConfigMap/settings")
	}
	s.patch("configmaps/settings", `{metadata: {labels: {only: metadata}}}`)
	s.patch("configmaps/settings", `{data: {level: debug}}`)
	s.want("replicasets?app=deployment", revision+" .status.replicas", "1 0 2 1")
	s.want("controllerrevisions", ".revision", "1 1 2 2")
	s.patch("secrets/password", `{stringData: {password: new}}`)
	s.want("replicasets?app=deployment", revision+" .status.replicas", "1 0 2 0 3 1")
	s.want("controllerrevisions", ".revision", "1 1 2 2 3 3")
	s.is("replicasets?app=indifferent", revision, "1")
}
