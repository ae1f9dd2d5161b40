// Package reload keeps a value that is built from files up to date with them.
//
// A file that is bad at start-up is an error. One that turns bad later is logged, and the last good
// value stays in use.
package reload

import (
	"context"
	"crypto/sha256"
	"os"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
)

// The files are read and not watched: that also sees a swapped symbolic link or a new mount.
const interval = time.Second

// Reloads counts the attempts after the first load.
var Reloads = prometheus.NewCounterVec(prometheus.CounterOpts{
	Name: "kermo_apiserver_file_reloads_total",
	Help: "Reloads of certificate, key and policy files, by outcome.",
}, []string{"file", "status"})

// A Value is the latest good result of its load function.
type Value[T any] struct{ current atomic.Pointer[T] }

// Get returns the value. Its address changes with each reload, and what it points to never changes.
func (v *Value[T]) Get() *T { return v.current.Load() }

// Fixed returns a Value that never changes.
func Fixed[T any](value *T) *Value[T] {
	v := new(Value[T])
	v.current.Store(value)
	return v
}

// Watch calls load now, and again whenever one of the files changes, until ctx ends.
// The errors of load must name the file.
func Watch[T any](ctx context.Context, log *zap.Logger, load func() (*T, error), files ...string) (*Value[T], error) {
	tried := fingerprint(files)
	first, err := load()
	if err != nil {
		return nil, err
	}
	v := Fixed(first)
	go func() {
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		var retry <-chan time.Time // the cause of a failure may lie outside the files
		for {
			select {
			case <-ctx.Done():
				return
			case <-retry:
			case <-ticker.C:
				if fingerprint(files) == tried {
					continue
				}
			}
			tried, retry = fingerprint(files), nil
			next, err := load()
			if err != nil {
				retry = time.After(time.Minute)
				Reloads.WithLabelValues(files[0], "failure").Inc()
				log.Error("cannot reload; the last good version stays in use", zap.Strings("files", files), zap.Error(err))
				continue
			}
			v.current.Store(next)
			Reloads.WithLabelValues(files[0], "success").Inc()
			log.Info("reloaded", zap.Strings("files", files))
		}
	}()
	return v, nil
}

func fingerprint(files []string) (sum [sha256.Size]byte) {
	for _, file := range files {
		content, _ := os.ReadFile(file) // an unreadable file counts as changed, and load reports why
		sum = sha256.Sum256(append(content, sum[:]...))
	}
	return sum
}
