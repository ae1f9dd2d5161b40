package sim

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/workload"
)

var seeds = flag.Int("seeds", 12, "how many seeds the simulation tries")

const steps = 4000

// simulation is a cluster in which caches lag, writes fail or go unanswered, the controller-manager dies,
// and a user keeps changing things. The node n3 falls silent at some point.
type simulation struct {
	*world
	story  story
	leap   time.Duration
	rand   *rand.Rand
	faulty bool
	stuck  *cache.Store // a cache that hears nothing for a while
	n3Lost bool
	images map[string]string
	// ended counts the pods of each Job by how they ended, as only the kubelet knows.
	ended map[string]int32
	log   []string
}

// A story is what a simulation's cluster holds, what its user does, and what must be true of it.
type story interface {
	populate()
	meddle()
	// checkWrite is called for each write of a controller that was made.
	checkWrite(controller string, w api.Write, before, after api.Object)
	// checkEnd holds a cluster that has been left in peace against what was asked of it.
	checkEnd()
}

// rollouts is the story of workloads under change, a lost node and garbage collection.
type rollouts struct{ *simulation }

func TestSimulationOfRollouts(t *testing.T) {
	simulate(t, 4*time.Second, func(s *simulation) story { return rollouts{s} })
}

// simulate runs a story under each seed. Time goes by in leaps of less than leap.
func simulate(t *testing.T, leap time.Duration, tell func(*simulation) story) {
	t.Parallel()
	for seed := range *seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			s := &simulation{
				world: newWorld(t, "*", "bootstrap-signer", "token-cleaner"), rand: rand.New(rand.NewPCG(uint64(seed), 0)),
				leap: leap, faulty: true, images: map[string]string{}, ended: map[string]int32{},
			}
			s.story = tell(s)
			s.fateOf, s.onWrite, s.onEvent = s.drawFate, s.noteWrite, func(string, corev1.ObjectReference, string, string, string) {}
			s.apply("Namespace", "ns", "{}")
			for _, node := range []string{"n1", "n2", "n3"} {
				s.apply("Node", node, `{metadata: {annotations: {volumes.kubernetes.io/controller-managed-attach-detach: "true"}}, status: {$ready(True)}}`)
			}
			s.apply("Node", "n1", "{metadata: {labels: {daemon: wanted}}}")
			s.apply("Node", "n2", "{metadata: {labels: {daemon: wanted}}}")
			s.beat()
			s.story.populate()
			for range steps {
				s.step()
			}
			s.faulty, s.n3Lost = false, true
			s.calm(15 * time.Minute)
			s.story.checkEnd()
			settled := len(s.log)
			s.restart()
			if s.calm(time.Minute); len(s.log) > settled {
				s.failf("a restart of a settled cluster led to %d writes", len(s.log)-settled)
			}
		})
	}
}

func pick[T any](s *simulation, items ...T) T { return items[s.rand.IntN(len(items))] }

const claimSpec = "accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}"

func (s rollouts) populate() {
	// The pods of these are left alone, so any breach of their limits is the controllers' doing.
	s.apply("Deployment", "rolling", "{spec: {replicas: 4, minReadySeconds: 2, revisionHistoryLimit: 1, strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 1}}, $image(v1)}}")
	s.apply("Deployment", "recreate", "{spec: {replicas: 2, strategy: {type: Recreate}, $image(v1)}}")
	s.apply("StatefulSet", "ordered", "{spec: {replicas: 3, volumeClaimTemplates: [{metadata: {name: data}, spec: {"+claimSpec+"}}], $image(v1)}}")
	s.apply("DaemonSet", "daemon", "{spec: {$image(v1)}}")
	s.apply("DaemonSet", "daemon", "{spec: {template: {spec: {nodeSelector: {daemon: wanted}}}}}")
	for i := range 4 {
		s.apply("PersistentVolume", fmt.Sprint("pv", i), fmt.Sprintf("{spec: {accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}, csi: {driver: d, volumeHandle: h%d}}}", i))
	}
	// The pods of these are deleted at random.
	s.apply("Deployment", "restless", "{spec: {replicas: 3, $image(v1)}}")
	s.apply("ReplicaSet", "fixed", "{spec: {replicas: 3, $image(v1)}}")
	s.apply("Job", "plain", "{spec: {completions: 6, parallelism: 2, backoffLimit: 1000, podReplacementPolicy: Failed, $image(exit-0)}}")
	s.apply("Job", "indexed", "{spec: {completions: 5, parallelism: 3, backoffLimit: 1000, backoffLimitPerIndex: 100, completionMode: Indexed, podReplacementPolicy: Failed, $image(exit-0)}}")
	s.apply("Service", "restless", "{spec: {selector: {app: restless}, ports: [{port: 80, targetPort: 80}]}}")
	s.apply("Service", "empty", "{spec: {selector: {app: none}}}")
	s.apply("PodDisruptionBudget", "rolling", "{spec: {maxUnavailable: 1, selector: {matchLabels: {app: rolling}}}}")
	s.apply("ResourceQuota", "quota", `{spec: {hard: {pods: "100", count/widgets.example.com: "100"}}}`)
}

func (s *simulation) beat() {
	for _, node := range []string{"n1", "n2", "n3"} {
		if node != "n3" || !s.n3Lost {
			s.apply("Lease", "kube-node-lease/"+node, "{spec: {renewTime: $now()}}")
		}
	}
}

func (s *simulation) step() {
	switch n := s.rand.IntN(1000); {
	case n < 400:
		busy := workload.Where(s.loops, func(r *running) bool { return len(r.ready()) > 0 })
		if len(busy) > 0 {
			r := pick(s, busy...)
			r.step(pick(s, r.ready()...))
		}
	case n < 960:
		s.background()
	case n < 975:
		s.now = s.now.Add(time.Duration(s.rand.IntN(int(s.leap.Milliseconds()))) * time.Millisecond)
		s.beat()
	case n < 990:
		s.story.meddle()
	case n < 997:
		s.stuck = pick(s, nil, s.caches.Store(api.ResourceFor[*corev1.Pod]().GroupResource()), pick(s, s.behind()...))
	case n < 999:
		s.relist(pick(s, s.caches.Stores()...))
	default:
		s.restart()
	}
}

// behind returns the caches that have changes to hear of, and nil.
func (s *simulation) behind() []*cache.Store {
	return append(workload.Where(s.caches.Stores(), func(store *cache.Store) bool {
		return store != s.stuck && s.cursors[store] < len(s.history[store.Resource])
	}), nil)
}

// background is a step of a watch or a kubelet. These also happen in the middle of a plan.
func (s *simulation) background() {
	if store := pick(s, s.behind()...); store != nil {
		s.deliver(store)
	} else if pods := all[*corev1.Pod](s.server); len(pods) > 0 {
		s.kubelet(pick(s, pods...))
	}
}

func (s *simulation) kubelet(pod *corev1.Pod) bool {
	app, node := pod.Labels["app"], pick(s, "n1", "n2")
	if app == "restless" && !s.n3Lost {
		node = pick(s, node, "n3")
	}
	if pod.Spec.NodeName == "n3" && s.n3Lost || !s.runPod(pod, node) {
		return false
	}
	s.countEnd(pod, s.objects[api.RefOf(pod)])
	return true
}

func (s *simulation) countEnd(before *corev1.Pod, after api.Object) {
	if after, ok := after.(*corev1.Pod); ok && !workload.Finished(before) && workload.Finished(after) {
		s.ended[after.Labels["app"]+" "+string(after.Status.Phase)]++
	}
}

func (s *simulation) remove(ref api.Ref, policy metav1.DeletionPropagation) {
	get(s.write(api.Write{Verb: api.Delete, Ref: ref, Options: metav1.DeleteOptions{PropagationPolicy: &policy}}))
}

// meddle is something that a user does.
func (s rollouts) meddle() {
	widget := pick(s.simulation, "w1", "w2")
	switch s.rand.IntN(9) {
	case 0, 1, 2:
		kind, name, _ := strings.Cut(pick(s.simulation, "Deployment rolling", "Deployment rolling", "Deployment recreate", "Deployment restless", "StatefulSet ordered", "DaemonSet daemon"), " ")
		s.images[name] = pick(s.simulation, "v1", "v2", "v3")
		s.apply(kind, name, "{spec: {$image("+s.images[name]+")}}")
	case 3:
		s.apply("Deployment", "restless", fmt.Sprintf("{spec: {replicas: %d}}", s.rand.IntN(8)))
	case 4, 5:
		victims := workload.Where(all[*corev1.Pod](s.server), func(pod *corev1.Pod) bool {
			return slices.Contains([]string{"restless", "fixed", "plain", "indexed"}, pod.Labels["app"])
		})
		if len(victims) > 0 {
			s.remove(api.RefOf(pick(s.simulation, victims...)), metav1.DeletePropagationBackground)
		}
	case 6, 7: // an owner of a custom type, whose name is used again and again
		if owner := s.objects[refTo("Widget", widget)]; owner == nil {
			s.apply("Widget", widget, "{}")
			s.apply("ConfigMap", fmt.Sprint("child-", s.revision), "{metadata: {ownerReferences: [$owner(Widget "+widget+")]}}")
		} else if owner.GetDeletionTimestamp() == nil {
			policy := pick(s.simulation, metav1.DeletePropagationBackground, metav1.DeletePropagationForeground, metav1.DeletePropagationOrphan)
			for _, child := range all[*corev1.ConfigMap](s.server) {
				if len(child.OwnerReferences) > 0 && child.OwnerReferences[0].UID == owner.GetUID() {
					s.apply("ConfigMap", child.Name, "{metadata: {labels: {policy: "+string(policy)+"}}}")
				}
			}
			s.remove(refTo("Widget", widget), policy)
		}
	default:
		s.n3Lost = s.n3Lost || s.rand.IntN(3) == 0
	}
}

func (s *simulation) drawFate(api.Write) fate {
	if !s.faulty {
		return done
	}
	for range s.rand.IntN(3) {
		s.background()
	}
	switch n := s.rand.IntN(200); {
	case n < 5:
		return forbidden
	case n < 10:
		return dropped
	case n < 25:
		return unanswered
	case n < 26:
		return fatal
	}
	return done
}

// calm lets time pass without faults.
func (s *simulation) calm(d time.Duration) {
	rest := func() {
		s.settle(func() bool { return len(workload.Where(all[*corev1.Pod](s.server), s.kubelet)) > 0 }, func(*cache.Store) bool { return false })
	}
	for end := s.now.Add(d); s.now.Before(end); s.pass(30*time.Second, rest) {
		s.beat()
		rest()
	}
}

func (s *simulation) failf(format string, args ...any) {
	s.t.Helper()
	s.t.Fatalf("%s\nafter:\n%s", fmt.Sprintf(format, args...), strings.Join(s.log[max(len(s.log)-25, 0):], "\n"))
}

func (s *simulation) podsOf(app string, keep func(*corev1.Pod) bool) []*corev1.Pod {
	return workload.Where(all[*corev1.Pod](s.server), func(pod *corev1.Pod) bool { return pod.Labels["app"] == app && keep(pod) })
}
