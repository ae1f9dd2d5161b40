package remote

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/controller-manager/internal/api"
)

// discoveryTimeout is how long a dead aggregated API can delay the discovery of all others.
const discoveryTimeout = 5 * time.Second

// Discover asks each API version for its resources.
func (c *Cluster) Discover(ctx context.Context) (api.Catalog, error) {
	var groups metav1.APIGroupList
	if err := c.read(ctx, "/apis", &groups); err != nil {
		return api.Catalog{}, fmt.Errorf("discovering the API groups: %w", err)
	}
	type answer struct {
		version schema.GroupVersion
		list    metav1.APIResourceList
		err     error
	}
	answers := []*answer{{version: schema.GroupVersion{Version: "v1"}}}
	for _, group := range groups.Groups {
		answers = append(answers, &answer{version: schema.GroupVersion{Group: group.Name, Version: group.PreferredVersion.Version}})
		for _, version := range group.Versions {
			if version != group.PreferredVersion {
				answers = append(answers, &answer{version: schema.GroupVersion{Group: group.Name, Version: version.Version}})
			}
		}
	}
	var asking sync.WaitGroup
	for _, a := range answers {
		asking.Go(func() { a.err = c.read(ctx, api.Prefix(a.version), &a.list) })
	}
	asking.Wait()

	catalog, seen := api.Catalog{Failed: map[string]error{}}, map[schema.GroupResource]bool{}
	for _, a := range answers {
		if a.err != nil {
			catalog.Failed[a.version.Group] = a.err
		}
		for _, r := range a.list.APIResources {
			resource := &api.Resource{GroupVersionKind: a.version.WithKind(r.Kind), Plural: r.Name, Namespaced: r.Namespaced}
			if !strings.Contains(r.Name, "/") && !seen[resource.GroupResource()] {
				seen[resource.GroupResource()] = true
				catalog.Resources = append(catalog.Resources, api.Served{Resource: resource, Verbs: r.Verbs})
			}
		}
	}
	return catalog, nil
}

func (c *Cluster) read(ctx context.Context, path string, into any) error {
	ctx, cancel := context.WithTimeout(ctx, discoveryTimeout)
	defer cancel()
	body, err := c.Conn.GetRaw(ctx, path)
	if err != nil {
		return err
	}
	return json.Unmarshal(body, into)
}
