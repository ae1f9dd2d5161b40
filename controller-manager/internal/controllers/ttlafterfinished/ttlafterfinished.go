// Package ttlafterfinished deletes a finished Job, and its pods, when its ttlSecondsAfterFinished have passed.
package ttlafterfinished

import (
	batchv1 "k8s.io/api/batch/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// Setup makes c the controller of finished Jobs.
func Setup(c *loop.Controller) {
	loop.For(c, func(p *loop.Plan, job *batchv1.Job) {
		outcome, ttl := workload.JobOutcome(job), job.Spec.TTLSecondsAfterFinished
		if outcome != nil && ttl != nil && job.DeletionTimestamp == nil && p.Due(outcome.LastTransitionTime.Add(workload.Seconds(int64(*ttl)))) {
			p.Delete(job, loop.Unchanged, loop.Propagate(metav1.DeletePropagationForeground))
		}
	})
}
