// Package shutdown delays the host's shutdown until the pods have stopped, those of low priority first,
// and the API has heard of it. It lets the host go as soon as that is done.
package shutdown

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/config"
	"kermo.dev/kubelet/internal/node"
	"kermo.dev/kubelet/internal/pods"
)

const (
	// reportPatience is how long a stage waits for the API, which may be down, to hear of its pods' ends.
	reportPatience = 3 * time.Second
	// margin is asked of logind beyond the stages: a pod that uses up its time still has to be killed and reported.
	margin    = 5 * time.Second
	retryWait = 10 * time.Second
)

// Warden stands between the host's shutdown and the pods.
type Warden struct {
	Log    *zap.Logger
	Stages []config.ShutdownStage
	Pods   *pods.Manager
	Node   *node.Node
}

// Refuse turns away every pod while the host is going down.
func (w *Warden) Refuse(*corev1.Pod) *pods.Verdict {
	if !w.Node.ShuttingDown() {
		return nil
	}
	return &pods.Verdict{Reason: "NodeShutdown", Message: "the node is shutting down"}
}

// Run follows logind until ctx ends.
func (w *Warden) Run(ctx context.Context) {
	for last := ""; ; {
		err := w.follow(ctx)
		if ctx.Err() != nil {
			return
		}
		if err.Error() != last {
			last = err.Error()
			w.Log.Warn("pods will not be stopped before the host shuts down; trying again", zap.Error(err))
		}
		select {
		case <-ctx.Done():
		case <-time.After(retryWait):
		}
	}
}

func (w *Warden) follow(ctx context.Context) error {
	l, err := connect()
	if err != nil {
		return err
	}
	defer l.conn.Close()
	if err := l.askPatience(ctx, total(w.Stages)+margin); err != nil {
		w.Log.Warn("logind may not wait for all of shutdownGracePeriod; the pods' times are cut to fit", zap.Error(err))
	}
	var lock *os.File
	defer func() { lock.Close() }()
	for {
		preparing, err := l.preparing(ctx)
		if err != nil {
			return err
		}
		switch {
		case preparing && !w.Node.ShuttingDown():
			stages := w.Stages
			if patience, err := l.patience(ctx); err == nil {
				stages = fitted(stages, patience)
			}
			w.stopPods(ctx, stages)
			lock.Close()
			lock = nil
		case !preparing && lock == nil:
			if w.Node.ShuttingDown() {
				w.Log.Info("the shutdown was called off")
				w.Node.SetShuttingDown(false)
				w.Pods.RenewStatic()
			}
			if lock, err = l.inhibit(ctx); err != nil {
				return err
			}
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case _, open := <-l.news:
			if !open {
				return errors.New("the connection to D-Bus was lost")
			}
		}
	}
}

func total(stages []config.ShutdownStage) (sum time.Duration) {
	for _, stage := range stages {
		sum += stage.Grace
	}
	return sum
}

// fitted shortens all stages alike, so that the last still comes before logind loses patience.
func fitted(stages []config.ShutdownStage, patience time.Duration) []config.ShutdownStage {
	stages = slices.Clone(stages)
	if sum := total(stages); sum > patience {
		for i := range stages {
			stages[i].Grace = time.Duration(float64(stages[i].Grace) * float64(patience) / float64(sum))
		}
	}
	return stages
}

// stageOf puts static pods last whatever their priority: they may be the API that the others are reported to.
func stageOf(stages []config.ShutdownStage, pod *pods.Pod) int {
	i := len(stages) - 1
	for i > 0 && !pod.Static() && ptr.Deref(pod.Spec.Priority, 0) < stages[i].Priority {
		i--
	}
	return i
}

func (w *Warden) stopPods(ctx context.Context, stages []config.ShutdownStage) {
	w.Log.Info("the host is shutting down; stopping the pods", zap.Duration("within", total(stages)))
	w.Node.SetShuttingDown(true)
	for i, stage := range stages {
		members := func() []*pods.Pod {
			return slices.DeleteFunc(w.Pods.Pods(), func(pod *pods.Pod) bool { return stageOf(stages, pod) != i })
		}
		for _, pod := range members() {
			// Tools that clear away such pods look for these words.
			w.Pods.Fail(pod.UID, pods.Verdict{
				Reason: "Terminated", Message: "Pod was terminated in response to imminent node shutdown.", Disruption: true, Grace: &stage.Grace,
			})
		}
		await(ctx, stage.Grace+margin, func() bool { return !slices.ContainsFunc(members(), func(pod *pods.Pod) bool { return !pod.Over }) })
		await(ctx, reportPatience, func() bool {
			return !slices.ContainsFunc(members(), func(pod *pods.Pod) bool { return !pod.Static() && !w.Pods.Reporter.HasEnded(pod.Pod) })
		})
	}
	await(ctx, reportPatience, w.Node.ShutdownReported)
	w.Log.Info("the pods have stopped; the host may go down")
}

func await(ctx context.Context, limit time.Duration, done func() bool) {
	for deadline := time.Now().Add(limit); !done() && ctx.Err() == nil && time.Now().Before(deadline); {
		time.Sleep(50 * time.Millisecond)
	}
}
