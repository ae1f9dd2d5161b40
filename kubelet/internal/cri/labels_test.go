package cri

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/randfill"
)

func TestTheHashIsUpstreamsAndCoversOnlyNameAndImage(t *testing.T) {
	const image = "localhost/kermo/demo:0.1.0"
	// As upstream's kubelet 1.34.3 wrote them on its containers. A change here restarts every container of a node.
	for name, want := range map[string]string{"web": "664c1b3d", "side-car": "c3f3d9e6"} {
		var full corev1.Container
		randfill.NewWithSeed(1).NilChance(0).NumElements(1, 1).Fill(&full)
		full.Name, full.Image = name, image
		if bare, filled := Hash(&corev1.Container{Name: name, Image: image}), Hash(&full); bare != want || filled != want {
			t.Errorf("%s has the hash %s, and with every other field set %s; want %s", name, bare, filled, want)
		}
		if full.Image = "other"; Hash(&full) == want {
			t.Errorf("%s keeps its hash with another image", name)
		}
	}
}
