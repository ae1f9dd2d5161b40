package authz

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apiserver/pkg/authentication/user"

	"kermo.dev/apiserver/internal/podrefs"
	"kermo.dev/apiserver/internal/rest"
)

// NodeName returns the node that u is, if it is one. The name may be empty.
func NodeName(u user.Info) (string, bool) {
	name, ok := strings.CutPrefix(u.GetName(), "system:node:")
	return name, ok && slices.Contains(u.GetGroups(), user.NodesGroup)
}

// node gives a kubelet the rules of the system:node role, narrowed to what concerns its own node.
// Where a request does not show which node it concerns, NodeRestriction looks at its body.
type node struct {
	registry *rest.Registry
	static   []rbacv1.PolicyRule
	graph    *nodeGraph

	pods, volumes feed
}

func newNode(reg *rest.Registry, static []rbacv1.PolicyRule) *node {
	graph := newNodeGraph()
	return &node{reg, static, graph, observe(reg, graph.setPod), observe(reg, graph.setVolume)}
}

func (n *node) authorize(ctx context.Context, a *Attributes) Verdict {
	name, isNode := NodeName(a.User)
	if !isNode || name == "" || !a.ResourceRequest {
		return Verdict{}
	}
	if a.APIGroup == "resource.k8s.io" && fullResource(a) == "resourceslices" {
		return n.resourceSlice(ctx, name, a) // wider than the role, which cannot tell a node's own
	}
	if !anyAllows(n.static, a) {
		return Verdict{}
	}
	switch a.Resource {
	case podrefs.Secrets, podrefs.ConfigMaps, podrefs.VolumeClaims, podrefs.ServiceAccounts, podrefs.ResourceClaims, "persistentvolumes":
		if a.Subresource == "status" && a.Verb == "get" {
			return Verdict{}
		}
		return n.related(ctx, name, a)
	case "pods":
		if !a.IsReadOnly() || a.Verb != "get" && selectsNode(a, name) {
			return Verdict{Allowed: true}
		}
		return n.related(ctx, name, a)
	case "nodes":
		return only(!a.IsReadOnly() || a.Name == name, "node %q may read only its own Node", name)
	case "leases":
		own := a.Namespace == corev1.NamespaceNodeLease && (a.Verb == "create" || a.Name == name)
		return only(own, "node %q may use only its own Lease in %s", name, corev1.NamespaceNodeLease)
	case "csinodes":
		return only(a.Verb == "create" || a.Name == name, "node %q may use only its own CSINode", name)
	case "volumeattachments":
		return n.placedOn(ctx, name, a)
	}
	return Verdict{Allowed: true}
}

func only(allowed bool, format string, args ...any) Verdict {
	if allowed {
		return Verdict{Allowed: true}
	}
	return Verdict{Reason: fmt.Sprintf(format, args...)}
}

func (n *node) related(ctx context.Context, name string, a *Attributes) Verdict {
	if a.Name == "" {
		return only(false, "node %q must name the object, or select pods by spec.nodeName", name)
	}
	ref := podrefs.Ref{Resource: a.Resource, Namespace: a.Namespace, Name: a.Name}
	if n.reaches(name, ref) {
		return Verdict{Allowed: true}
	}
	// The kubelet may have heard of its pod from an apiserver that is ahead of this one.
	if err := errors.Join(n.pods.CatchUp(ctx), n.volumes.CatchUp(ctx)); err != nil && !n.reaches(name, ref) {
		return Verdict{Reason: "the apiserver cannot tell at present what the node's pods need", Err: err}
	}
	return only(n.reaches(name, ref), "no relationship found between node '%s' and this object", name)
}

// reaches believes only those parts of the graph that follow etcd.
func (n *node) reaches(name string, ref podrefs.Ref) bool {
	return n.pods.Unreadable() == nil && (n.graph.reaches(name, ref) || n.volumes.Unreadable() == nil && n.graph.reachesByVolume(name, ref))
}

func (n *node) resourceSlice(ctx context.Context, name string, a *Attributes) Verdict {
	switch a.Verb {
	case "create":
		return Verdict{Allowed: true}
	case "get", "update", "patch", "delete":
		return n.placedOn(ctx, name, a)
	case "list", "watch", "deletecollection":
		return only(selectsNode(a, name), "node %q must select its own slices by spec.nodeName", name)
	}
	return Verdict{}
}

// placedOn allows a request for an object whose spec.nodeName is the node's. These are rare, so it reads etcd.
func (n *node) placedOn(ctx context.Context, name string, a *Attributes) Verdict {
	refusal := only(false, "this object does not belong to node %q", name)
	kind := n.registry.Lookup(schema.GroupVersionResource{Group: a.APIGroup, Version: "v1", Resource: a.Resource})
	if kind == nil {
		return refusal
	}
	obj, err := kind.Client().Get(ctx, "", a.Name)
	if err != nil {
		return refusal
	}
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(obj)
	if spec, _ := content["spec"].(map[string]any); err != nil || spec["nodeName"] != name {
		return refusal
	}
	return Verdict{Allowed: true}
}

func selectsNode(a *Attributes, name string) bool {
	return slices.ContainsFunc(a.FieldSelectorRequirements, func(r fields.Requirement) bool {
		return r.Field == "spec.nodeName" && r.Operator == selection.Equals && r.Value == name
	})
}

func (n *node) rules(u user.Info, _ string) ([]rbacv1.PolicyRule, error) {
	if _, isNode := NodeName(u); isNode {
		return nil, errors.New("a node's rights depend on its pods, and cannot be listed")
	}
	return nil, nil
}
