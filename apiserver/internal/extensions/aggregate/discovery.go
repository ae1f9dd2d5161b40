package aggregate

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	discoveryv2 "k8s.io/api/apidiscovery/v2"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/version"
	registration "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"

	"kermo.dev/apiserver/internal/openapi"
)

// Merge adds the aggregated APIs to the local groups, and orders all by the
// priorities of their APIServices. One that fails its checks is marked stale.
func (a *Aggregator) Merge(groups []discoveryv2.APIGroupDiscovery) []discoveryv2.APIGroupDiscovery {
	for _, b := range a.sortedBackends() {
		i := slices.IndexFunc(groups, func(g discoveryv2.APIGroupDiscovery) bool { return g.Name == b.groupVersion.Group })
		if i < 0 {
			i, groups = len(groups), append(groups, discoveryv2.APIGroupDiscovery{ObjectMeta: metav1.ObjectMeta{Name: b.groupVersion.Group}})
		}
		others := slices.DeleteFunc(groups[i].Versions, func(v discoveryv2.APIVersionDiscovery) bool { return v.Version == b.groupVersion.Version })
		groups[i].Versions = append(others, b.describe())
	}
	groupPriority := map[string]int32{}
	for _, group := range groups {
		versionPriority := map[string]int32{}
		for _, v := range group.Versions {
			spec := a.specOf(schema.GroupVersion{Group: group.Name, Version: v.Version})
			groupPriority[group.Name], versionPriority[v.Version] = max(groupPriority[group.Name], spec.GroupPriorityMinimum), spec.VersionPriority
		}
		slices.SortFunc(group.Versions, func(x, y discoveryv2.APIVersionDiscovery) int {
			return cmp.Or(cmp.Compare(versionPriority[y.Version], versionPriority[x.Version]), version.CompareKubeAwareVersionStrings(y.Version, x.Version))
		})
	}
	groupPriority[registration.GroupName] = 18000
	slices.SortFunc(groups, func(x, y discoveryv2.APIGroupDiscovery) int {
		return cmp.Or(cmp.Compare(groupPriority[y.Name], groupPriority[x.Name]), cmp.Compare(x.Name, y.Name))
	})
	return groups
}

func (a *Aggregator) specOf(gv schema.GroupVersion) registration.APIServiceSpec {
	a.mu.RLock()
	defer a.mu.RUnlock()
	return cmp.Or(a.known[nameOf(gv)], localService(gv)).Spec
}

func (b *backend) describe() discoveryv2.APIVersionDiscovery {
	described := discoveryv2.APIVersionDiscovery{Version: b.groupVersion.Version, Freshness: discoveryv2.DiscoveryFreshnessStale}
	latest := b.latest.Load()
	if latest == nil || latest.stale {
		return described
	}
	described.Freshness = discoveryv2.DiscoveryFreshnessCurrent
	for _, r := range latest.resources {
		name, subresource, nested := strings.Cut(r.Name, "/")
		i := slices.IndexFunc(described.Resources, func(known discoveryv2.APIResourceDiscovery) bool { return known.Resource == name })
		if i < 0 {
			// A subresource may be listed without its parent, which then has an empty kind.
			i, described.Resources = len(described.Resources), append(described.Resources,
				discoveryv2.APIResourceDiscovery{Resource: name, Scope: discoveryv2.ScopeCluster, ResponseKind: &metav1.GroupVersionKind{}})
		}
		resource, kind := &described.Resources[i], &metav1.GroupVersionKind{Group: r.Group, Version: r.Version, Kind: r.Kind}
		if r.Namespaced {
			resource.Scope = discoveryv2.ScopeNamespace
		}
		if nested {
			resource.Subresources = append(resource.Subresources, discoveryv2.APISubresourceDiscovery{Subresource: subresource, ResponseKind: kind, Verbs: r.Verbs})
		} else {
			resource.ResponseKind, resource.Verbs, resource.SingularResource = kind, r.Verbs, r.SingularName
			resource.ShortNames, resource.Categories = r.ShortNames, r.Categories
		}
	}
	return described
}

// Remotes lists the aggregated APIs that passed their latest check, for OpenAPI.
func (a *Aggregator) Remotes() (remotes []openapi.Remote) {
	for _, b := range a.sortedBackends() {
		if latest := b.latest.Load(); latest != nil && !latest.stale {
			revision := fmt.Sprint(b.service.Load().ResourceVersion, "/", latest.checksum)
			remotes = append(remotes, openapi.Remote{GroupVersion: b.groupVersion, Revision: revision, Get: b.get})
		}
	}
	return remotes
}
