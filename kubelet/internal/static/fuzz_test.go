package static

import "testing"

func FuzzManifest(f *testing.F) {
	f.Add([]byte(`{apiVersion: v1, kind: Pod, metadata: {name: a}, spec: {hostNetwork: true, volumes: [{name: v}], containers: [{name: c, image: i,
  ports: [{containerPort: 80}], resources: {limits: {cpu: 1}}, livenessProbe: {httpGet: {port: 80}}, volumeMounts: [{name: v, mountPath: /v}]}]}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		if pod, _, err := parse("pod.yaml", data, "node"); err == nil && (pod.UID == "" || pod.Spec.NodeName != "node" || len(pod.Spec.Containers) == 0) {
			t.Errorf("it is taken for %v", pod)
		}
	})
}
