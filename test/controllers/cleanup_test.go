package controllers_test

import (
	"fmt"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func (s *scenario) ownedBy(kind, apiVersion, name string) string {
	return fmt.Sprintf("{apiVersion: %s, kind: %s, name: %s, uid: %s, blockOwnerDeletion: true}", apiVersion, kind, name, s.get(kind+"/"+name, uids))
}

func configMap(name, metadata string) string {
	return fmt.Sprintf("{apiVersion: v1, kind: ConfigMap, metadata: {name: %s, labels: {test: ok}, %s}}", name, metadata)
}

func TestBackgroundDeletionSparesWhatIsStillOwned(t *testing.T) {
	s := start(t)
	s.create(`{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: first}}`, configMap("second", ""))
	first, second := s.ownedBy("Role", "rbac.authorization.k8s.io/v1", "first"), s.ownedBy("ConfigMap", "v1", "second")
	s.create(configMap("only", "ownerReferences: ["+first+"]"), configMap("both", "ownerReferences: ["+first+", "+second+"]"),
		configMap("stale", "ownerReferences: [{apiVersion: v1, kind: ConfigMap, name: second, uid: an-earlier-one}]"))
	s.delete("roles/first")
	s.want("configmaps?test", names+" .metadata.ownerReferences[*].name", "both second second")
}

func TestForegroundDeletionWaitsForDependents(t *testing.T) {
	s := start(t)
	s.create(workload("Deployment", "web", "slow-stop", "", ""))
	s.want("deployments/web", ".status.readyReplicas", "1")
	s.delete("deployments/web", metav1.DeletePropagationForeground)
	s.want("pods", ".metadata.deletionGracePeriodSeconds", "30")
	s.is("deployments", ".metadata.finalizers[*]", "foregroundDeletion")
	s.kubectl("delete", "pod", s.get("pods", names), "--force")
	s.wantGone("deployments")
	s.is("replicasets", names, "")
}

func TestOrphansAreKeptAndAdoptedAgain(t *testing.T) {
	s := start(t)
	web := workload("Deployment", "web", "v1", "replicas: 2", "")
	s.create(web)
	s.want("deployments/web", ".status.readyReplicas", "2")
	pods := s.get("pods", uids)
	s.delete("deployments/web", metav1.DeletePropagationOrphan)
	s.wantGone("deployments")
	s.is("replicasets", ".spec.replicas .metadata.ownerReferences", "2")
	s.create(web)
	s.want("deployments/web", ".status.readyReplicas", "2")
	s.is("pods", uids, pods)
}

func TestNamespaceIsEmptiedAndSaysWhatHoldsIt(t *testing.T) {
	s := start(t)
	s.create(workload("Deployment", "web", "v1", "replicas: 2", ""), configMap("held", "finalizers: [example.com/hold]"))
	s.want("deployments/web", ".status.readyReplicas", "2")
	s.delete("namespaces/$NS")
	s.wantAmong("namespaces/$NS", condition("NamespaceFinalizersRemaining", "message"), "example.com/hold")
	s.wantGone("deployments")
	s.patch("configmaps/held", `{metadata: {finalizers: null}}`)
	s.wantGone("namespaces/$NS")
	s.is("pods", names, "")
}
