package kube

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"time"

	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
)

const (
	firstRetry   = 100 * time.Millisecond
	longestRetry = 5 * time.Second
	listTimeout  = 5 * time.Minute
)

// Follow is the loop inside an Informer, for callers that store objects in a form of their own.
// It calls list, which reads all that selection matches and returns the list's resourceVersion, and
// then handle for every event since, bookmarks included. When events were missed it calls list
// again. It logs failures and keeps trying until ctx ends.
func (c Client[T]) Follow(ctx context.Context, selection metav1.ListOptions, list func(context.Context) (string, error), handle func(watch.EventType, *T)) {
	pause, version, lastFailure := firstRetry, "", ""
	for {
		var err error
		if version == "" {
			listCtx, cancel := context.WithTimeout(ctx, listTimeout)
			version, err = list(listCtx)
			cancel()
		}
		started := time.Now()
		if err == nil {
			version, err = c.watchFrom(ctx, selection, version, handle)
		}
		if time.Since(started) > longestRetry {
			pause, lastFailure = firstRetry, ""
		}
		switch {
		case ctx.Err() != nil:
			return
		case apierrors.IsResourceExpired(err), apierrors.IsGone(err), apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge):
			version = ""
		case errors.Is(err, net.ErrClosed): // by this client, which has logged why
		case err != nil && err.Error() != lastFailure:
			lastFailure = err.Error()
			zap.L().Warn("cannot follow "+c.plural+"; retrying", zap.Error(err))
		}
		if !sleep(ctx, wait.Jitter(pause, 0.5)) {
			return
		}
		pause = min(pause*3/2, longestRetry)
	}
}

// watchFrom runs one watch, and returns the version that it got to.
func (c Client[T]) watchFrom(ctx context.Context, options metav1.ListOptions, version string, handle func(watch.EventType, *T)) (string, error) {
	seconds := 300 + rand.Int64N(300)
	ctx, cancel := context.WithTimeout(ctx, time.Duration(seconds)*time.Second+requestTimeout)
	defer cancel()
	options.ResourceVersion, options.AllowWatchBookmarks, options.TimeoutSeconds = version, true, &seconds
	err := c.Watch(ctx, options, func(kind watch.EventType, obj *T) error {
		version = metaOf(obj).GetResourceVersion()
		handle(kind, obj)
		return nil
	})
	return version, err
}
