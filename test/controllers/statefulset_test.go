package controllers_test

import (
	"strings"
	"testing"
)

const claimTemplate = "volumeClaimTemplates: [{metadata: {name: data}, spec: {storageClassName: none, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}]"

func TestStatefulSetKeepsOrderAndPartition(t *testing.T) {
	s := start(t)
	s.create(workload("StatefulSet", "db", "unready", "replicas: 3, serviceName: db", ""))
	s.want("pods", names+" .status.phase .spec.hostname .spec.subdomain", "db-0 Running db-0 db")
	s.want("statefulsets/db", ".status.replicas", "1")
	s.setImage("statefulsets/db", "v1")
	s.want("statefulsets/db", ".status.observedGeneration", "2")
	s.delete("pods/db-0")
	s.want("statefulsets/db", ".status.readyReplicas .status.currentReplicas", "3 3")

	s.patch("statefulsets/db", `{spec: {updateStrategy: {rollingUpdate: {partition: 2}}}}`)
	s.setImage("statefulsets/db", "v2")
	s.want("pods", names+" "+images, "db-0 v1 db-1 v1 db-2 v2")
	old := s.get("pods/db-0", uids)
	s.delete("pods/db-0")
	s.until("pods/db-0", uids, "is new", func(got string) bool { return got != old && got != "" })
	s.is("pods/db-0", images, "v1")
	s.patch("statefulsets/db", `{spec: {updateStrategy: {rollingUpdate: {partition: 0}}}}`)
	s.want("pods", images, "v2 v2 v2")
	s.patch("statefulsets/db", `{spec: {replicas: 2, ordinals: {start: 1}}}`)
	s.want("pods", names, "db-1 db-2")
}

func TestStatefulSetClaimsFollowTheirRetentionPolicy(t *testing.T) {
	s := start(t)
	s.create(workload("StatefulSet", "db", "v1", "replicas: 3, podManagementPolicy: Parallel, "+claimTemplate, ""))
	s.want("statefulsets/db", ".status.readyReplicas", "3")
	s.is("pods/db-1", ".spec.volumes[*].persistentVolumeClaim.claimName", "data-db-1")
	s.patch("statefulsets/db", `{spec: {replicas: 2}}`)
	s.want("pods", names, "db-0 db-1")
	s.patch("statefulsets/db", `{spec: {replicas: 1, persistentVolumeClaimRetentionPolicy: {whenScaled: Delete, whenDeleted: Delete}}}`)
	s.want("persistentvolumeclaims", names+" .metadata.ownerReferences[*].kind", "data-db-0 StatefulSet data-db-2")
	s.delete("statefulsets/db")
	s.want("persistentvolumeclaims", names, "data-db-2")
}

// Operators have a set's claims deleted with their own object by naming it in the template.
func TestStatefulSetClaimsGetTheirTemplatesOwners(t *testing.T) {
	s := start(t)
	s.create(configMap("database", ""))
	owned := strings.Replace(claimTemplate, "name: data", "name: data, ownerReferences: ["+s.ownedBy("ConfigMap", "v1", "database")+"]", 1)
	s.create(workload("StatefulSet", "db", "v1", owned, ""))
	s.want("persistentvolumeclaims", ".metadata.ownerReferences[*].name", "database")
}
