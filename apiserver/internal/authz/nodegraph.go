package authz

import (
	"slices"
	"sync"
	"unique"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/apiserver/internal/podrefs"
)

// nodeGraph knows which objects each node needs for the pods that are bound to it.
//
// Invariant: needs[node, ref] is the number of times that ref stands in the refs of that node's pods,
// and there is no entry for zero.
type nodeGraph struct {
	mu      sync.RWMutex
	pods    map[key]placedPod
	needs   map[need]int
	volumes map[string]boundVolume
}

// Pods mostly name the same few objects. Shared handles spare the garbage collector a dozen strings for each.
type placedPod struct {
	node unique.Handle[string]
	refs []unique.Handle[podrefs.Ref]
}

type need struct {
	node unique.Handle[string]
	ref  unique.Handle[podrefs.Ref]
}

func needOf(node string, ref podrefs.Ref) need { return need{unique.Make(node), unique.Make(ref)} }

type boundVolume struct {
	claim   podrefs.Ref
	secrets []podrefs.Ref
}

func newNodeGraph() *nodeGraph {
	return &nodeGraph{pods: map[key]placedPod{}, needs: map[need]int{}, volumes: map[string]boundVolume{}}
}

func (g *nodeGraph) setPod(k key, pod *corev1.Pod, _ bool) {
	now, placed := placedPod{node: unique.Make(pod.Spec.NodeName)}, pod.Spec.NodeName != ""
	// A node writes its mirror pods itself, so they must earn it nothing.
	if _, mirror := pod.Annotations[corev1.MirrorPodAnnotationKey]; placed && !mirror {
		for _, ref := range podrefs.OfPod(pod) {
			now.refs = append(now.refs, unique.Make(ref))
		}
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	before := g.pods[k]
	if before.node == now.node && slices.Equal(before.refs, now.refs) {
		return
	}
	for _, ref := range before.refs {
		n := need{before.node, ref}
		if g.needs[n]--; g.needs[n] == 0 {
			delete(g.needs, n)
		}
	}
	for _, ref := range now.refs {
		g.needs[need{now.node, ref}]++
	}
	if placed {
		g.pods[k] = now
	} else {
		delete(g.pods, k)
	}
}

func (g *nodeGraph) setVolume(k key, volume *corev1.PersistentVolume, _ bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.volumes, k.name)
	if claim := volume.Spec.ClaimRef; claim != nil {
		g.volumes[k.name] = boundVolume{
			claim:   podrefs.Ref{Resource: podrefs.VolumeClaims, Namespace: claim.Namespace, Name: claim.Name},
			secrets: podrefs.OfVolume(volume),
		}
	}
}

// reaches reports whether ref is a pod of the node, or something that one of those names.
func (g *nodeGraph) reaches(node string, ref podrefs.Ref) bool {
	g.mu.RLock()
	defer g.mu.RUnlock()
	return g.needs[needOf(node, ref)] > 0 || ref.Resource == "pods" && g.pods[key{ref.Namespace, ref.Name}].node == unique.Make(node)
}

// reachesByVolume reports whether ref is the volume behind a claim of the node's pods, or one of its Secrets.
func (g *nodeGraph) reachesByVolume(node string, ref podrefs.Ref) bool {
	g.mu.RLock()
	defer g.mu.RUnlock()
	switch ref.Resource {
	case "persistentvolumes":
		return g.needs[needOf(node, g.volumes[ref.Name].claim)] > 0
	case podrefs.Secrets:
		for _, volume := range g.volumes {
			if slices.Contains(volume.secrets, ref) && g.needs[needOf(node, volume.claim)] > 0 {
				return true
			}
		}
	}
	return false
}
