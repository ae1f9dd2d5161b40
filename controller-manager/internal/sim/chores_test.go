package sim

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/workload"
)

// chores is the story of the controllers for which rollouts has no work: schedules, autoscaling, retention,
// namespaces, identity and mirroring.
type chores struct {
	*simulation
	started map[string]bool // the CronJob's Jobs
	// changes counts the changes of the configuration's content, and rolls the restarts for them.
	changes, rolls int
	rollIsOwed     bool
	// load, address and verb are the user's last word to the autoscaler, the Endpoints and the ClusterRole.
	load          int
	address, verb string
}

func TestSimulationOfChores(t *testing.T) {
	simulate(t, 15*time.Second, func(s *simulation) story { return &chores{simulation: s, started: map[string]bool{}} })
}

const fewestScaled, mostScaled, jobTTL = 2, 4, 20 * time.Second

func (s *chores) populate() {
	s.apply("CronJob", "tick", `{spec: {schedule: "* * * * *", concurrencyPolicy: Forbid, jobTemplate: {spec: {ttlSecondsAfterFinished: 20, $image(exit-0)}}}}`)
	s.apply("StatefulSet", "elastic", "{spec: {replicas: 3, podManagementPolicy: Parallel, persistentVolumeClaimRetentionPolicy: {whenScaled: Delete}, volumeClaimTemplates: [{metadata: {name: data}}], $image(v1)}}")
	const containers = "containers: [{name: c, image: v1}]"
	s.apply("DaemonSet", "surging", "{spec: {updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}, template: {spec: {nodeSelector: {daemon: wanted}, "+containers+"}}}}")
	s.apply("ReplicationController", "old", "{spec: {replicas: 2, selector: {app: old}, template: {metadata: {labels: {app: old}}, spec: {"+containers+"}}}}")

	s.apply("ConfigMap", "settings", "{}")
	s.apply("Deployment", "configured", "{spec: {replicas: 1, $image(v1)}}")
	s.apply("Deployment", "configured", `{metadata: {annotations: {kermo.dev/restart-on-config-change: "true"}}, spec: {template: {spec: {volumes: [{name: v, configMap: {name: settings}}]}}}}`)
	s.apply("Deployment", "scaled", "{spec: {replicas: 2, $image(v1)}}")
	s.apply("HorizontalPodAutoscaler", "scaled", fmt.Sprintf(`{spec: {minReplicas: %d, maxReplicas: %d, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: scaled},
  metrics: [{type: External, external: {metric: {name: queue}, target: {type: AverageValue, averageValue: "1"}}}]}}`, fewestScaled, mostScaled))
	s.changeLoad()

	s.apply("Service", "outside", "{}")
	s.changeEndpoints()
	s.apply("ServiceCIDR", "needed", "{metadata: {finalizers: [networking.k8s.io/service-cidr-finalizer]}, spec: {cidrs: [10.96.0.0/24]}}")
	s.apply("IPAddress", "10.96.0.7", "{}")
	s.remove(refTo("ServiceCIDR", "needed"), metav1.DeletePropagationBackground)

	s.apply("ClusterRole", "whole", "{aggregationRule: {clusterRoleSelectors: [{matchLabels: {in: whole}}]}}")
	s.changeRole()
	s.apply("ConfigMap", "kube-public/cluster-info", "{data: {kubeconfig: content}}")
	for _, token := range [][2]string{{"briefs", "2030-01-01T00:03:00Z"}, {"stayer", "2031-01-01T00:00:00Z"}} {
		s.apply("Secret", "kube-system/bootstrap-token-"+token[0], fmt.Sprintf(`{type: bootstrap.kubernetes.io/token,
  data: {token-id: $base64(%s), token-secret: $base64(0123456789abcdef), usage-bootstrap-signing: $base64(true), expiration: $base64(%s)}}`, token[0], token[1]))
	}
	for _, node := range []string{"n1", "n2"} {
		s.apply("CertificateSigningRequest", node, `{spec: {signerName: kubernetes.io/kube-apiserver-client-kubelet, usages: [client auth],
  username: "system:node:n1", groups: ["system:nodes"], request: $request(`+node+`)}}`)
	}
}

func (s *chores) changeLoad() {
	s.load = fewestScaled + s.rand.IntN(5)
	s.answers["/apis/external.metrics.k8s.io/v1beta1/namespaces/ns/queue"] = fmt.Sprintf(`{"items": [{"value": "%d"}]}`, s.load)
}

func (s *chores) changeEndpoints() {
	s.address = pick(s.simulation, "192.0.2.1", "192.0.2.2", "2001:db8::1")
	s.apply("Endpoints", "outside", `{subsets: [{addresses: [{ip: "`+s.address+`"}]}]}`)
}

func (s *chores) changeRole() {
	s.verb = pick(s.simulation, "get", "list")
	s.apply("ClusterRole", "part", "{metadata: {labels: {in: whole}}, rules: [{verbs: ["+s.verb+"]}]}")
}

// toggle deletes an object, or makes it if it does not exist and reports that.
func (s *chores) toggle(kind, name, text string) (made bool) {
	if made = s.objects[refTo(kind, name)] == nil; made {
		s.apply(kind, name, text)
	} else {
		s.remove(refTo(kind, name), metav1.DeletePropagationBackground)
	}
	return made
}

func (s *chores) meddle() {
	switch s.rand.IntN(11) {
	case 0, 1:
		s.apply("StatefulSet", "elastic", fmt.Sprintf("{spec: {replicas: %d}}", 1+s.rand.IntN(3)))
	case 2:
		s.images["surging"] = pick(s.simulation, "v1", "v2", "v3")
		s.apply("DaemonSet", "surging", "{spec: {$image("+s.images["surging"]+")}}")
	case 3:
		if pods := s.podsOf("old", workload.Active); len(pods) > 0 {
			s.remove(api.RefOf(pick(s.simulation, pods...)), metav1.DeletePropagationBackground)
		}
	case 4:
		if s.objects[refTo("Deployment", "configured")].GetAnnotations()[workload.ConfigDigests] == "" || s.rand.IntN(2) == 0 {
			s.apply("ConfigMap", "settings", fmt.Sprintf("{metadata: {labels: {touched: t%d}}}", s.revision))
		} else {
			s.changes, s.rollIsOwed, s.now = s.changes+1, true, s.now.Add(time.Millisecond) // a roll is stamped with its time
			s.apply("ConfigMap", "settings", fmt.Sprintf("{data: {version: v%d}}", s.changes))
		}
	case 5:
		s.changeLoad()
	case 6:
		s.changeEndpoints()
		s.changeRole()
	case 7, 8: // names that are used again and again
		if s.toggle("Namespace", "passing", "{}") {
			s.apply("Widget", "passing/a", "{}")
			s.apply("Widget", "passing/b", "{}")
		}
	case 9:
		if s.toggle("ServiceAccount", "robot", "{}") {
			s.apply("Secret", fmt.Sprint("token-", s.revision), `{type: kubernetes.io/service-account-token,
  metadata: {annotations: {kubernetes.io/service-account.name: robot, kubernetes.io/service-account.uid: $uid(ServiceAccount robot)}}}`)
		}
	default:
		s.toggle("Pod", "scratch", "{spec: {containers: [{name: c, image: v1}], volumes: [{name: v, ephemeral: {volumeClaimTemplate: {spec: {}}}}]}}")
	}
}

func (s *chores) checkWrite(controller string, w api.Write, before, after api.Object) {
	switch {
	case controller == "namespace":
		s.checkEmptying(w)
	case w.Verb == api.Delete:
		s.checkDeleted(before)
	case controller == "config-restart" && before.GetGeneration() != after.GetGeneration():
		if s.rolls, s.rollIsOwed = s.rolls+1, false; s.rolls > s.changes {
			s.failf("%d changes of configuration led to %d restarts", s.changes, s.rolls)
		}
	case w.Subresource == "scale":
		if size := *after.(*appsv1.Deployment).Spec.Replicas; size < fewestScaled || size > mostScaled {
			s.failf("the autoscaler chose %d", size)
		}
	case controller == "cronjob" && w.Verb == api.Create:
		running := workload.Where(all[*batchv1.Job](s.server), func(job *batchv1.Job) bool { return workload.JobOutcome(job) == nil })
		if s.started[w.Name] || len(running) > 1 {
			s.failf("%s was started twice, or beside another Job", w.Name)
		}
		s.started[w.Name] = true
	case controller == "replicationcontroller" && len(s.podsOf("old", workload.Active)) > 2:
		s.failf("the ReplicationController has too many pods")
	case controller == "daemonset" && w.Verb == api.Create && len(s.podsOf("surging", workload.Active)) > 2+1 && len(s.podsOf("surging", serving)) == len(s.podsOf("surging", workload.Active))-1:
		s.failf("the DaemonSet surged on both nodes, though all its pods were available")
	}
}

func (s *chores) checkEmptying(w api.Write) {
	if w.Subresource == "finalize" && len(s.find(api.Ref{Resource: widgets, Namespace: w.Name})) > 0 {
		s.failf("namespace %s was let go before it was empty", w.Name)
	}
	if ns := s.objects[refTo("Namespace", w.Namespace)]; w.Verb == api.Delete && (ns == nil || ns.GetDeletionTimestamp() == nil) {
		s.failf("%s was deleted from a namespace that is to stay", w.Ref)
	}
}

func (s *chores) checkDeleted(obj api.Object) {
	switch obj := obj.(type) {
	case *batchv1.Job:
		if outcome := workload.JobOutcome(obj); outcome == nil || s.now.Sub(outcome.LastTransitionTime.Time) < jobTTL {
			s.failf("%s was deleted before its time", obj.Name)
		}
	case *corev1.PersistentVolumeClaim:
		if pod := s.objects[refTo("Pod", strings.TrimPrefix(obj.Name, "data-"))]; pod != nil || obj.Name == "data-elastic-0" {
			s.failf("%s was deleted, though its pod is wanted", obj.Name)
		}
	case *corev1.Secret:
		account := s.objects[refTo("ServiceAccount", "robot")]
		if obj.Name == "bootstrap-token-stayer" || account != nil && string(account.GetUID()) == obj.Annotations[corev1.ServiceAccountUIDKey] {
			s.failf("%s was deleted, though it is valid", obj.Name)
		}
	case *corev1.Pod:
		beside := s.podsOf("surging", func(other *corev1.Pod) bool { return serving(other) && other.Spec.NodeName == obj.Spec.NodeName })
		if obj.Labels["app"] == "surging" && serving(obj) && len(beside) == 0 {
			s.failf("deleting %s left its node without a pod", obj.Name)
		}
	}
}

func (s *chores) checkEnd() {
	s.want("whether the last minutes' Jobs were started", s.started[fmt.Sprint("tick-", s.now.Unix()/60-1)], true)
	s.apply("CronJob", "tick", "{spec: {suspend: true}}")
	s.calm(time.Minute)
	s.want("the Jobs beyond their time to live", len(all[*batchv1.Job](s.server)), 0)

	size := int(*all[*appsv1.StatefulSet](s.server)[0].Spec.Replicas)
	for app, size := range map[string]int{"elastic": size, "surging": 2, "old": 2, "configured": 1, "scaled": min(s.load, mostScaled)} {
		good := s.podsOf(app, func(pod *corev1.Pod) bool { return serving(pod) && imageOf(pod) == cmp.Or(s.images[app], "v1") })
		s.want("the pods of "+app+", and the good ones", []int{len(s.podsOf(app, unfinished)), len(good)}, []int{size, size})
	}
	for _, pod := range all[*corev1.Pod](s.server) {
		for _, name := range workload.ClaimNames(pod) {
			claim := s.objects[refTo("PersistentVolumeClaim", name)]
			s.want("whether "+name+" is there, and goes with its pod", []bool{claim != nil && claim.GetDeletionTimestamp() == nil, claim != nil && metav1.IsControlledBy(claim, pod)},
				[]bool{true, pod.Name == "scratch"})
		}
	}
	s.want("whether the ephemeral claim exists", s.objects[refTo("PersistentVolumeClaim", "scratch-v")] != nil, s.objects[refTo("Pod", "scratch")] != nil)
	s.want("whether a change of configuration is still to be rolled out", s.rollIsOwed, false)

	ns, content := s.objects[refTo("Namespace", "passing")], len(s.find(api.Ref{Resource: widgets}))
	s.want("whether the namespace is whole or gone", ns == nil && content == 0 || ns != nil && ns.GetDeletionTimestamp() == nil && content == 2, true)

	var mirrored []string
	for _, slice := range all[*discoveryv1.EndpointSlice](s.server) {
		for _, e := range slice.Endpoints {
			mirrored = append(mirrored, e.Addresses...)
		}
	}
	s.want("the mirrored addresses", mirrored, []string{s.address})
	s.want("whether the range that is in use exists", s.objects[refTo("ServiceCIDR", "needed")] != nil, true)
	s.checkIdentities()
}

func (s *chores) checkIdentities() {
	s.want("the aggregated rules", s.objects[refTo("ClusterRole", "whole")].(*rbacv1.ClusterRole).Rules, []rbacv1.PolicyRule{{Verbs: []string{s.verb}}})
	info := s.objects[refTo("ConfigMap", "kube-public/cluster-info")].(*corev1.ConfigMap)
	s.want("the keys of cluster-info", slices.Sorted(maps.Keys(info.Data)), []string{"jws-kubeconfig-stayer", "kubeconfig"})
	for _, request := range all[*certificatesv1.CertificateSigningRequest](s.server) {
		s.want("whether n1 has the certificate of "+request.Name, len(request.Status.Certificate) > 0, request.Name == "n1")
	}
	secrets := 1 // the bootstrap token that stays
	if s.objects[refTo("ServiceAccount", "robot")] != nil {
		secrets++
	}
	s.want("the Secrets", len(all[*corev1.Secret](s.server)), secrets)
	for _, secret := range all[*corev1.Secret](s.server) {
		s.want("whether "+secret.Name+" has an account's token", len(secret.Data[corev1.ServiceAccountTokenKey]) > 0, secret.Namespace == "ns")
	}
}
