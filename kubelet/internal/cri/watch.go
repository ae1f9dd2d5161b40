package cri

import (
	"context"
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	relistWithoutEvents = time.Second
	relistWithEvents    = 30 * time.Second
)

// Watch calls changed with the UID of each pod whose sandboxes or containers change, until ctx
// ends. It relists every second until the runtime has shown that it sends events, and whenever
// the stream is broken.
func (c *Client) Watch(ctx context.Context, log *zap.Logger, useEvents bool, changed func(types.UID)) {
	var streaming atomic.Bool
	var wg sync.WaitGroup
	defer wg.Wait()
	broken := make(chan struct{}, 1)
	if useEvents {
		wg.Go(func() {
			for {
				err := c.follow(ctx, &streaming, changed)
				if streaming.Swap(false) && ctx.Err() == nil {
					log.Warn("the runtime's event stream ended; relisting every second", zap.Error(err))
					select {
					case broken <- struct{}{}:
					default:
					}
				}
				select {
				case <-ctx.Done():
					return
				case <-time.After(time.Second):
				}
			}
		})
	}

	seed := maphash.MakeSeed()
	var before map[types.UID]uint64
	for {
		// Read first: only a list that began after the stream did closes the gap before it.
		period := relistWithoutEvents
		covered := streaming.Load()
		if now, err := c.fingerprints(ctx, seed); err == nil {
			for uid, sum := range now {
				if before[uid] != sum {
					changed(uid)
				}
				delete(before, uid)
			}
			for uid := range before {
				changed(uid)
			}
			before = now
			if covered {
				period = relistWithEvents
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-broken:
		case <-time.After(period):
		}
	}
}

func (c *Client) follow(ctx context.Context, streaming *atomic.Bool, changed func(types.UID)) error {
	stream, err := c.GetContainerEvents(ctx, &runtimeapi.GetEventsRequest{})
	if err != nil {
		return err
	}
	for {
		event, err := stream.Recv()
		if err != nil {
			return err
		}
		streaming.Store(true)
		if uid := event.GetPodSandboxStatus().GetMetadata().GetUid(); uid != "" {
			changed(types.UID(uid))
		}
	}
}

// fingerprints sums up the IDs and states of each pod's sandboxes and containers.
func (c *Client) fingerprints(ctx context.Context, seed maphash.Seed) (map[types.UID]uint64, error) {
	defer prometheus.NewTimer(relists).ObserveDuration()
	sandboxes, err := c.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{})
	if err != nil {
		return nil, err
	}
	containers, err := c.ListContainers(ctx, &runtimeapi.ListContainersRequest{})
	if err != nil {
		return nil, err
	}
	type entry struct {
		id    string
		state int32
	}
	sums := make(map[types.UID]uint64, len(sandboxes.Items))
	for _, s := range sandboxes.Items {
		sums[types.UID(s.Labels[LabelPodUID])] += maphash.Comparable(seed, entry{s.Id, int32(s.State)})
	}
	for _, c := range containers.Containers {
		sums[types.UID(c.Labels[LabelPodUID])] += maphash.Comparable(seed, entry{c.Id, int32(c.State)})
	}
	return sums, nil
}
