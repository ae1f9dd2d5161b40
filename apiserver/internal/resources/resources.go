// Package resources lists the built-in kinds. Each is one declaration, in the package of its API group.
//
// The packages check, column, declare and gate are the vocabulary of those declarations; podrules and volumes
// hold the rules that several kinds share.
package resources

import (
	"go.uber.org/zap"

	"kermo.dev/apiserver/internal/resources/apps"
	"kermo.dev/apiserver/internal/resources/autoscaling"
	"kermo.dev/apiserver/internal/resources/batch"
	"kermo.dev/apiserver/internal/resources/certificates"
	"kermo.dev/apiserver/internal/resources/coordination"
	"kermo.dev/apiserver/internal/resources/core"
	"kermo.dev/apiserver/internal/resources/core/pods"
	"kermo.dev/apiserver/internal/resources/core/services"
	"kermo.dev/apiserver/internal/resources/core/streams"
	"kermo.dev/apiserver/internal/resources/discovery"
	"kermo.dev/apiserver/internal/resources/events"
	"kermo.dev/apiserver/internal/resources/flowcontrol"
	"kermo.dev/apiserver/internal/resources/networking"
	"kermo.dev/apiserver/internal/resources/node"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/resources/policy"
	"kermo.dev/apiserver/internal/resources/rbac"
	"kermo.dev/apiserver/internal/resources/resource"
	"kermo.dev/apiserver/internal/resources/scheduling"
	"kermo.dev/apiserver/internal/resources/storage"
	"kermo.dev/apiserver/internal/resources/upkeep"
	"kermo.dev/apiserver/internal/rest"
)

// Upkeep keeps the objects in place that every cluster has.
type Upkeep = upkeep.Upkeep

// Install adds the built-in kinds to a registry. The caller runs the result.
func Install(registry *rest.Registry, o *Options, log *zap.Logger) (*Upkeep, error) {
	cluster, err := o.cluster()
	if err != nil {
		return nil, err
	}
	relay, err := streams.New(o.kubelet)
	if err != nil {
		return nil, err
	}
	allocator := services.NewAllocator(registry, cluster.Ranges, o.nodePorts, log)
	rules := podrules.Rules{AllowPrivileged: o.allowPrivileged}

	// The order of the groups decides which of two equal names kubectl means, so it is upstream's.
	registry.Add(
		pods.Resource(rules, relay.OfPods()...), pods.Bindings,
		services.Resource(allocator, relay.OfServices()), core.Endpoints,
		core.Nodes(relay.OfNodes()), core.Namespaces,
		core.ConfigMaps, core.Secrets, core.ServiceAccounts,
		core.PersistentVolumes, core.PersistentVolumeClaims,
		core.ResourceQuotas, core.LimitRanges,
		core.PodTemplates(rules), core.ReplicationControllers(rules),
		core.ComponentStatuses, events.Core(o.eventTTL),

		apps.Deployments(rules), apps.ReplicaSets(rules), apps.StatefulSets(rules), apps.DaemonSets(rules), apps.ControllerRevisions,
		events.Newer(o.eventTTL),
		autoscaling.Autoscalers, autoscaling.AutoscalersV1,
		batch.Jobs(rules), batch.CronJobs(rules),
		certificates.SigningRequests,
		networking.NetworkPolicies, networking.Ingresses, networking.IngressClasses, networking.IPAddresses, networking.ServiceCIDRs,
		policy.DisruptionBudgets,
		rbac.Roles, rbac.RoleBindings, rbac.ClusterRoles, rbac.ClusterRoleBindings,
		storage.Classes, storage.AttributesClasses, storage.Drivers, storage.Nodes, storage.Capacities, storage.Attachments,
		scheduling.PriorityClasses,
		coordination.Leases,
		node.RuntimeClasses,
		discovery.EndpointSlices,
		resource.DeviceClasses, resource.Slices, resource.Claims, resource.ClaimTemplates,
		flowcontrol.Schemas, flowcontrol.Levels,
	)
	return upkeep.New(registry, cluster, allocator.Repair, log), nil
}
