package remote

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
)

const (
	rediscover   = 30 * time.Second
	firstPause   = 100 * time.Millisecond
	longestPause = 10 * time.Second
	listTimeout  = 5 * time.Minute
)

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
			feeds.Go(func() { c.feed(ctx, store, log.With(zap.Stringer("resource", store.Resource.GroupResource()))) })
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
			sleep(ctx, time.Second) // discovery follows a moment later, and changes come in bursts
		}
	}
}

// feed follows one resource. Its lists are consistent reads, so a store never steps back in time.
func (c *Cluster) feed(ctx context.Context, store *cache.Store, log *zap.Logger) {
	client, version, lastFailure := store.Resource.Client(c.Conn), "", ""
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		var err error
		if version == "" {
			version, err = list(ctx, client, store)
		}
		started := time.Now()
		if err == nil {
			version, err = follow(ctx, client, store, version)
		}
		if time.Since(started) > longestPause {
			pause, lastFailure = firstPause, ""
		}
		if apierrors.IsResourceExpired(err) || apierrors.IsGone(err) || apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge) {
			version = ""
		} else if err != nil && ctx.Err() == nil && err.Error() != lastFailure {
			lastFailure = err.Error()
			log.Warn("cannot follow a resource; retrying", zap.Error(err))
		}
		if !sleep(ctx, wait.Jitter(pause, 0.5)) {
			return
		}
	}
}

func list(ctx context.Context, client api.Client, store *cache.Store) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	var objects []api.Object
	version, err := client.Each(ctx, func(obj api.Object) {
		cache.Trim(obj)
		objects = append(objects, obj)
	})
	if err != nil {
		return "", err
	}
	store.Replace(objects, version)
	return version, nil
}

// follow watches from a version, and returns the version that it got to.
func follow(ctx context.Context, client api.Client, store *cache.Store, version string) (string, error) {
	seconds := 300 + rand.Int64N(300)
	ctx, cancel := context.WithTimeout(ctx, time.Duration(seconds)*time.Second+time.Minute)
	defer cancel()
	options := metav1.ListOptions{ResourceVersion: version, AllowWatchBookmarks: true, TimeoutSeconds: &seconds}
	err := client.Watch(ctx, options, func(kind watch.EventType, obj api.Object) {
		if version = obj.GetResourceVersion(); kind != watch.Bookmark {
			store.Apply(obj, kind == watch.Deleted)
		}
	})
	return version, err
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
