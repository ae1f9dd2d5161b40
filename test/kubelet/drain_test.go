//go:build slow

package kubelet

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

// drainingNode has Kermo's kubelet, whatever KERMO_PEER says.
var drainingNode = harness.Shared(func(t testing.TB) *nodes.Node { return nodes.Start(t, cluster(t), harness.Kermo, "") })

// Connections never stop coming here, so a pod that waits does so for as long as it may.
func TestOnlyAServingPodWaitsForConnectionsToStop(t *testing.T) {
	const longest, early = 5 * time.Second, 4 * time.Second
	for name, c := range map[string]struct {
		pod, spec   string
		flags       []string
		least, most time.Duration
	}{
		"a serving pod":      {pod: "web", least: longest, most: 3 * longest},
		"a short grace":      {pod: "web", spec: "terminationGracePeriodSeconds: 4", least: 2 * time.Second, most: early},
		"no Service":         {pod: "lonely", most: early},
		"a preStop hook":     {pod: "web", spec: "containers: [{lifecycle: {preStop: {sleep: {seconds: 1}}}}]", most: early},
		"not Ready":          {pod: "web", spec: "readinessGates: [{conditionType: example.com/never}]", most: early},
		"it is switched off": {pod: "web", flags: []string{"--drain-connections=false"}, most: early},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var node *nodes.Node
			if c.flags == nil {
				node = drainingNode(t)
			} else {
				node = nodes.Start(t, cluster(t), harness.Kermo, "", c.flags...)
			}
			s := newScene(t, cluster(t), node)
			s.apply("apiVersion: v1\nkind: Service\nmetadata: {name: web}\nspec: {selector: {app: web}, ports: [{port: 8080}]}")
			s.create(c.pod, c.spec)
			url := "http://" + s.await(c.pod, "has ready containers", func(pod *corev1.Pod) bool {
				return condition(pod, corev1.ContainersReady).Status == corev1.ConditionTrue
			}).Status.PodIP + ":8080"
			s.awaitAnswer(url)
			began, answered := time.Now(), time.Duration(0)
			s.delete(c.pod)
			for ; answered <= c.most; time.Sleep(20 * time.Millisecond) {
				if _, err := fetch(url); err != nil {
					break
				}
				answered = time.Since(began)
			}
			if stopped := time.Since(began); stopped < c.least || answered > c.most {
				t.Errorf("it last answered after %v, want it to stop between %v and %v", answered, c.least, c.most)
			}
		})
	}
}
