//go:build slow || peer

package controllers_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

// The adapter registers only v1beta1 of the custom metrics, and gives its windows in seconds.
// The scenario has a cluster of its own, since an API that has died holds up the deletion of namespaces.
func TestAutoscalerFollowsCustomAndExternalMetrics(t *testing.T) {
	t.Parallel()
	s := startCluster(t, harness.Default).scenario(t)
	const custom, external = "custom.metrics.k8s.io", "external.metrics.k8s.io"
	answers := map[string]string{}
	answer := func(group, path, kind, fields string) {
		answers[s.expand("/apis/"+group+"/v1beta1"+path)] = fmt.Sprintf(`{"apiVersion": "%s/v1beta1", "kind": %q, %s}`, group, kind, s.expand(fields))
	}
	for _, group := range []string{custom, external} {
		answers["/apis/"+group+"/v1beta1"] = `{"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": "` + group + `/v1beta1",
			"resources": [{"name": "any", "singularName": "", "kind": "MetricValueList", "namespaced": true, "verbs": ["get"]}]}`
	}
	const when = `"timestamp": "2030-01-01T00:00:00Z", "window": 60`
	answer(custom, "/namespaces/$NS/services/web/Hits", "MetricValueList",
		`"items": [{"describedObject": {"kind": "Service", "namespace": "$NS", "name": "web"}, "metricName": "Hits", "value": "30", `+when+`}]`)
	answer(external, "/namespaces/$NS/queuelength", "ExternalMetricValueList", `"items": [{"metricName": "queuelength", "value": "40", `+when+`}]`)
	url := s.serve(func(w http.ResponseWriter, r *http.Request) {
		if answers[r.URL.Path] == "" {
			http.NotFound(w, r)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, answers[r.URL.Path])
	})

	s.create(`{apiVersion: v1, kind: Service, metadata: {name: adapter}, spec: {type: ExternalName, externalName: 127.0.0.1}}`)
	for _, group := range []string{custom, external} {
		s.create(fmt.Sprintf(`{apiVersion: apiregistration.k8s.io/v1, kind: APIService, metadata: {name: v1beta1.%s}, spec: {group: %[1]s, version: v1beta1,
			groupPriorityMinimum: 100, versionPriority: 100, insecureSkipTLSVerify: true, service: {namespace: $NS, name: adapter, port: %s}}}`, group, url[strings.LastIndex(url, ":")+1:]))
		s.want("apiservices/v1beta1."+group, condition("Available", "status"), "True")
	}
	const target = `target: {type: AverageValue, averageValue: "10"}`
	for name, metric := range map[string]string{
		"web":    `{type: Object, object: {describedObject: {apiVersion: v1, kind: Service, name: web}, metric: {name: Hits}, ` + target + `}}`,
		"worker": `{type: External, external: {metric: {name: QueueLength}, ` + target + `}}`,
	} {
		s.create(workload("Deployment", name, "v1", "", ""), fmt.Sprintf(`{apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, metadata: {name: %s},
			spec: {maxReplicas: 10, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: %[1]s}, metrics: [%s]}}`, name, metric))
	}
	s.want("horizontalpodautoscalers", condition("ScalingActive", "reason"), "ValidMetricFound ValidMetricFound")
	s.want("deployments", names+" .spec.replicas", "web 3 worker 4")
}
