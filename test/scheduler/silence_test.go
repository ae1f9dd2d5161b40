//go:build slow

package scheduler

import (
	"context"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"kermo.dev/staging/kube"
	"kermo.dev/test/internal/harness"
)

func TestTheKitsWatchNoticesAServerThatHangs(t *testing.T) {
	c := harness.Start(t)
	conn, err := kube.NewConn(c.Config())
	harness.Must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	hung := false
	err = kube.For[corev1.Namespace](conn).Watch(ctx, metav1.ListOptions{}, func(watch.EventType, *corev1.Namespace) error {
		hung = true
		c.Signal(syscall.SIGSTOP) // its kernel keeps the connection open
		return nil
	})
	if !hung || err == nil || ctx.Err() != nil {
		t.Errorf("the watch ended with %v; the server hung first: %t", err, hung)
	}
}
