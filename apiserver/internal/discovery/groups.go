// Package discovery tells clients what is served: /api, /apis and the paths below them, in the
// aggregated form and in the legacy one.
package discovery

import (
	"crypto/sha256"
	"encoding/base64"
	"slices"

	discoveryv2 "k8s.io/api/apidiscovery/v2"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/version"

	"kermo.dev/apiserver/internal/rest"
)

// groupsOf describes kinds in the aggregated form, from which the legacy one follows. Groups keep
// their order, since kubectl gives an ambiguous name to the first that has it.
func groupsOf(kinds []*rest.Kind) []discoveryv2.APIGroupDiscovery {
	var groups []discoveryv2.APIGroupDiscovery
	for _, kind := range kinds {
		g := slices.IndexFunc(groups, func(g discoveryv2.APIGroupDiscovery) bool { return g.Name == kind.GroupVersion.Group })
		if g < 0 {
			g, groups = len(groups), append(groups, discoveryv2.APIGroupDiscovery{ObjectMeta: metav1.ObjectMeta{Name: kind.GroupVersion.Group}})
		}
		group := &groups[g]
		v := slices.IndexFunc(group.Versions, func(v discoveryv2.APIVersionDiscovery) bool { return v.Version == kind.GroupVersion.Version })
		if v < 0 {
			v = len(group.Versions)
			group.Versions = append(group.Versions, discoveryv2.APIVersionDiscovery{Version: kind.GroupVersion.Version, Freshness: discoveryv2.DiscoveryFreshnessCurrent})
		}
		group.Versions[v].Resources = append(group.Versions[v].Resources, resourceOf(kind))
	}
	for _, group := range groups {
		slices.SortFunc(group.Versions, func(a, b discoveryv2.APIVersionDiscovery) int {
			return version.CompareKubeAwareVersionStrings(b.Version, a.Version)
		})
	}
	return groups
}

func resourceOf(kind *rest.Kind) discoveryv2.APIResourceDiscovery {
	endpoints := kind.Endpoints()
	resource := discoveryv2.APIResourceDiscovery{
		Resource: kind.Plural, SingularResource: kind.Singular, ShortNames: kind.ShortNames, Categories: kind.Categories,
		ResponseKind: responseKind(kind, endpoints[0]), Verbs: endpoints[0].Verbs, Scope: discoveryv2.ScopeCluster,
	}
	if kind.Namespaced {
		resource.Scope = discoveryv2.ScopeNamespace
	}
	for _, e := range endpoints[1:] {
		resource.Subresources = append(resource.Subresources,
			discoveryv2.APISubresourceDiscovery{Subresource: e.Subresource, ResponseKind: responseKind(kind, e), Verbs: e.Verbs})
	}
	return resource
}

// responseKind leaves out a group and version that are the resource's own, except for a custom resource.
func responseKind(kind *rest.Kind, e *rest.Endpoint) *metav1.GroupVersionKind {
	if e.Kind.GroupVersion() == kind.GroupVersion && kind.Types == nil {
		return &metav1.GroupVersionKind{Kind: e.Kind.Kind}
	}
	return &metav1.GroupVersionKind{Group: e.Kind.Group, Version: e.Kind.Version, Kind: e.Kind.Kind}
}

func legacyGroup(group discoveryv2.APIGroupDiscovery) metav1.APIGroup {
	legacy := metav1.APIGroup{Name: group.Name}
	for _, v := range group.Versions {
		legacy.Versions = append(legacy.Versions, metav1.GroupVersionForDiscovery{GroupVersion: group.Name + "/" + v.Version, Version: v.Version})
	}
	legacy.PreferredVersion = legacy.Versions[0]
	return legacy
}

// legacyResources returns nil if no kind is served in that version.
func legacyResources(kinds []*rest.Kind, gv schema.GroupVersion) []metav1.APIResource {
	var resources []metav1.APIResource
	for _, kind := range kinds {
		if kind.GroupVersion != gv {
			continue
		}
		for _, e := range kind.Endpoints() {
			resource := metav1.APIResource{Name: kind.Plural + "/" + e.Subresource, Namespaced: kind.Namespaced, Kind: e.Kind.Kind, Verbs: e.Verbs}
			if e.Kind.GroupVersion() != gv {
				resource.Group, resource.Version = e.Kind.Group, e.Kind.Version
			}
			if e.Subresource == "" {
				resource.Name, resource.SingularName, resource.ShortNames, resource.Categories = kind.Plural, kind.Singular, kind.ShortNames, kind.Categories
				resource.StorageVersionHash = storageVersionHash(kind)
			}
			resources = append(resources, resource)
		}
	}
	return resources
}

// storageVersionHash tells storage migrators which resources share their objects, and when the stored version changes.
func storageVersionHash(kind *rest.Kind) string {
	if !kind.Stored() {
		return ""
	}
	stored := kind.StorageKind()
	sum := sha256.Sum256([]byte(stored.Group + "/" + stored.Version + "/" + stored.Kind))
	return base64.StdEncoding.EncodeToString(sum[:8])
}
