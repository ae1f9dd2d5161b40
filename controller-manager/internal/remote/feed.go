package remote

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/watch"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
)

const rediscover = 30 * time.Second

// Feed keeps every store of a set current until ctx ends, and keeps the set in line with discovery.
func (c *Cluster) Feed(ctx context.Context, caches *cache.Set, log *zap.Logger) {
	var feeds sync.WaitGroup
	defer feeds.Wait()
	stops := map[*cache.Store]context.CancelFunc{}
	typesChanged := make(chan struct{}, 1)
	start := func(stores []*cache.Store) {
		for _, store := range stores {
			if group := store.Resource.Group; group == "apiextensions.k8s.io" || group == "apiregistration.k8s.io" {
				store.OnChange(func(_, _ api.Object) {
					select {
					case typesChanged <- struct{}{}:
					default:
					}
				})
			}
			ctx, stop := context.WithCancel(ctx)
			stops[store] = stop
			feeds.Go(func() { c.feed(ctx, store) })
		}
	}
	start(caches.Stores())
	for {
		pause := rediscover
		if catalog, err := c.Discover(ctx); err == nil {
			for group, err := range catalog.Failed {
				log.Warn("an API group does not answer; all others are served as usual", zap.String("group", group), zap.Error(err))
			}
			added, removed := caches.Serve(catalog)
			for _, store := range removed {
				stops[store]()
				delete(stops, store)
			}
			start(added)
		} else if pause = time.Second; ctx.Err() == nil {
			log.Warn("discovery failed; retrying", zap.Error(err))
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		case <-typesChanged:
			select { // discovery follows a moment later, and changes come in bursts
			case <-ctx.Done():
			case <-time.After(time.Second):
			}
		}
	}
}

// feed follows one resource. Its lists are consistent reads, so a store never steps back in time.
func (c *Cluster) feed(ctx context.Context, store *cache.Store) {
	client := store.Resource.Client(c.Conn)
	client.Follow(ctx, func(ctx context.Context) (string, error) {
		var objects []api.Object
		version, err := client.Each(ctx, func(obj api.Object) {
			if cache.Trim(obj); len(objects) > 0 {
				cache.Share(obj, objects[len(objects)-1]) // siblings have names that sort together
			}
			objects = append(objects, obj)
		})
		if err != nil {
			return "", err
		}
		store.Replace(objects, version)
		return version, nil
	}, func(kind watch.EventType, obj api.Object) {
		if kind != watch.Bookmark {
			store.Apply(obj, kind == watch.Deleted)
		}
	})
}
