// Package defaults holds the roles, bindings and flow-control objects that every cluster has.
//
// The .jsonl files are what the apiserver of Kubernetes 1.34.3 (Apache-2.0, The Kubernetes Authors) makes
// on an empty etcd. TestRecordedDefaultsAreUpstreams in test/access checks and rewrites them.
package defaults

import (
	"bytes"
	"embed"
	"encoding/json"
	"fmt"

	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	rbacv1 "k8s.io/api/rbac/v1"
)

//go:embed *.jsonl
var recorded embed.FS

// Set is all the default objects.
type Set struct {
	ClusterRoles        []*rbacv1.ClusterRole
	ClusterRoleBindings []*rbacv1.ClusterRoleBinding
	Roles               []*rbacv1.Role
	RoleBindings        []*rbacv1.RoleBinding
	PriorityLevels      []*flowcontrolv1.PriorityLevelConfiguration
	FlowSchemas         []*flowcontrolv1.FlowSchema
}

// Load returns upstream's objects and Kermo's.
func Load() *Set {
	s := &Set{
		ClusterRoles:        read[rbacv1.ClusterRole]("clusterroles"),
		ClusterRoleBindings: read[rbacv1.ClusterRoleBinding]("clusterrolebindings"),
		Roles:               read[rbacv1.Role]("roles"),
		RoleBindings:        read[rbacv1.RoleBinding]("rolebindings"),
		PriorityLevels:      read[flowcontrolv1.PriorityLevelConfiguration]("prioritylevelconfigurations"),
		FlowSchemas:         read[flowcontrolv1.FlowSchema]("flowschemas"),
	}
	for _, g := range kermoGrants {
		g.addTo(s)
	}
	return s
}

// NodeRules returns the most that any node may do.
func (s *Set) NodeRules() []rbacv1.PolicyRule {
	for _, role := range s.ClusterRoles {
		if role.Name == "system:node" {
			return role.Rules
		}
	}
	return nil
}

func read[T any](resource string) (objects []*T) {
	data, err := recorded.ReadFile(resource + ".jsonl")
	for decoder := json.NewDecoder(bytes.NewReader(data)); err == nil && decoder.More(); {
		objects = append(objects, new(T))
		err = decoder.Decode(objects[len(objects)-1])
	}
	if err != nil {
		panic(fmt.Sprintf("the embedded %s are damaged: %v", resource, err))
	}
	return objects
}
