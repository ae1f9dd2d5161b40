package workload

import (
	"fmt"

	autoscalingv1 "k8s.io/api/autoscaling/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
)

// ReadScale reads the scale subresource of an object of any kind, live.
func ReadScale(p *loop.Plan, caches *cache.Set, kind schema.GroupKind, namespace, name string) (*autoscalingv1.Scale, api.Ref, error) {
	ref := api.Ref{Resource: caches.Resolve(kind), Namespace: namespace, Name: name}
	if ref.Resource == nil {
		return nil, ref, fmt.Errorf("the kind %s is not served", kind)
	}
	ctx, server := p.Live()
	var scale autoscalingv1.Scale
	if err := server.Read(ctx, ref.Path()+"/scale", &scale); err != nil {
		return nil, ref, fmt.Errorf("reading the scale of %s: %w", ref, err)
	}
	return &scale, ref, nil
}
