package parity

import (
	"reflect"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"kermo.dev/test/internal/harness"
)

func fromYAML(t testing.TB, text string) (obj object) {
	t.Helper()
	harness.Must(t, yaml.Unmarshal([]byte(text), &obj))
	return obj
}

const (
	autoscalersV1 = "/apis/autoscaling/v1/namespaces/default/horizontalpodautoscalers"
	autoscalersV2 = "/apis/autoscaling/v2/namespaces/default/horizontalpodautoscalers"
)

func TestAWriteAsV1KeepsWhatOnlyV2CanSay(t *testing.T) {
	c := shared(t)
	a, seed := connect(t, c.APIServer), fromYAML(t, `
metadata: {name: rich}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}
  maxReplicas: 5
  metrics:
  - {type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 50}}}
  - {type: Object, object: {describedObject: {kind: Service, name: a}, metric: {name: a}, target: {type: Value, value: "1", averageValue: "2"}}}
  - {type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 70}}}
status:
  desiredReplicas: 2
  currentMetrics: [{type: Resource, resource: {name: cpu, current: {averageUtilization: 10}}}]`)
	before := a.must(t, "PUT", autoscalersV2+"/rich/status", with(a.must(t, "POST", autoscalersV2, seed), path{"status"}, seed["status"]))
	write := func(part string, p path, value any, kept ...path) {
		t.Helper()
		a.must(t, "PUT", autoscalersV1+"/rich"+part, with(a.must(t, "GET", autoscalersV1+"/rich", nil), p, value))
		after := a.must(t, "GET", autoscalersV2+"/rich", nil)
		for _, field := range kept {
			if !reflect.DeepEqual(at(after, field), at(before, field)) {
				t.Errorf("a write to %s has changed %s from\n%s to\n%s", p, field, encode(at(before, field)), encode(at(after, field)))
			}
		}
		before = after
	}
	if c.Impl == harness.Kermo { // upstream keeps only the half that a request cannot write
		write("", path{"metadata", "labels"}, object{"a": "b"}, path{"spec"}, path{"status"})
	}
	write("", path{"metadata", "labels"}, object{"a": "c"}, path{"status"})
	write("/status", path{"status", "desiredReplicas"}, 3, path{"spec"})
	write("", path{"spec", "targetCPUUtilizationPercentage"}, 99, path{"status"})
	if metrics := string(encode(at(before, path{"spec", "metrics"}))); !strings.Contains(metrics, `"averageUtilization":99`) {
		t.Errorf("a new target in v1 gives %s", metrics)
	}
}

func TestTheAnnotationsOfV1CarryNoGatedOrNewerField(t *testing.T) {
	a := connect(t, shared(t).APIServer)
	created := a.must(t, "POST", autoscalersV1, fromYAML(t, `
metadata:
  name: tolerant
  annotations: {autoscaling.alpha.kubernetes.io/behavior: '{"ScaleUp": {"StabilizationWindowSeconds": 7, "Tolerance": "0.5"}}'}
spec: {scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}, maxReplicas: 5}`))
	conditions := path{"metadata", "annotations", "autoscaling.alpha.kubernetes.io/conditions"}
	a.must(t, "PUT", autoscalersV1+"/tolerant/status", with(created, conditions, `[{"type": "AbleToScale", "status": "True", "observedGeneration": 9}]`))
	stored := string(a.send(t, "GET", autoscalersV2+"/tolerant", nil).raw)
	for text, want := range map[string]bool{`"stabilizationWindowSeconds":7`: true, `"AbleToScale"`: true, `"tolerance"`: false, `"observedGeneration":9`: false} {
		if strings.Contains(stored, text) != want {
			t.Errorf("that it has %s should be %v: %s", text, want, stored)
		}
	}
}
