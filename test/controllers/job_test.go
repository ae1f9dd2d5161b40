package controllers_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"
)

const indexes = `.metadata.labels.batch\.kubernetes\.io/job-completion-index`

func job(name, image, spec string) string {
	return fmt.Sprintf(`{apiVersion: batch/v1, kind: Job, metadata: {name: %s},
		spec: {template: {spec: {restartPolicy: Never, containers: [{name: c, image: %s}]}}, %s}}`, name, image, spec)
}

// end makes the running pod of an index exit with a code.
func (s *scenario) end(index string, code int) {
	s.t.Helper()
	pods := "pods?batch.kubernetes.io/job-completion-index=" + index
	s.want(pods, ".status.phase", "Running")
	s.patch("pods/"+s.get(pods, names), fmt.Sprintf(`{spec: {containers: [%s]}}`,
		strings.Replace(s.get(pods, ".spec.containers[0]"), `"image":"v1"`, fmt.Sprintf(`"image":"exit-%d"`, code), 1)))
}

func TestJobCountsExactlyAndIsCollected(t *testing.T) {
	s := start(t)
	s.create(job("work", "exit-0", "completions: 5, parallelism: 2"))
	s.want("jobs/work", ".status.succeeded .status.failed "+condition("Complete", "reason"), "5 CompletionsReached")
	s.is("pods", ".status.phase .metadata.finalizers", "Succeeded Succeeded Succeeded Succeeded Succeeded")
	s.patch("jobs/work", `{spec: {ttlSecondsAfterFinished: 1}}`)
	s.wantGone("jobs")
	s.wantGone("pods")
}

func TestJobFailsByLimitPolicyAndDeadline(t *testing.T) {
	s := start(t)
	s.create(job("limit", "exit-1", "backoffLimit: 0"), job("deadline", "v1", "activeDeadlineSeconds: 3"),
		job("policy", "exit-42", "podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: In, values: [42]}}]}"))
	s.want("jobs", names+" .status.failed "+condition("Failed", "reason"), "deadline 1 DeadlineExceeded limit 1 BackoffLimitExceeded policy 1 PodFailurePolicy")
	s.want("pods", images+" .metadata.finalizers", "exit-1 exit-42")
}

func TestFailurePolicyIgnoresAndFailsIndexes(t *testing.T) {
	s := start(t)
	s.create(job("work", "v1", `completionMode: Indexed, completions: 2, parallelism: 2, backoffLimitPerIndex: 5, podFailurePolicy: {rules: [
		{action: Ignore, onExitCodes: {operator: In, values: [7]}}, {action: FailIndex, onExitCodes: {operator: In, values: [8]}}]}`))
	s.end("0", 7)
	s.want("pods?batch.kubernetes.io/job-completion-index=0", ".metadata.finalizers[*] .status.phase", "Failed batch.kubernetes.io/job-tracking Running")
	s.end("1", 8)
	s.want("jobs/work", ".status.failedIndexes .status.failed .status.active", "1 1 1")
}

func TestIndexedJobTracksEachIndex(t *testing.T) {
	s := start(t)
	s.create(job("work", "v1", "completionMode: Indexed, completions: 4, parallelism: 4, backoffLimitPerIndex: 0"))
	s.want("pods", indexes+" .spec.hostname .spec.containers[0].env[0].name",
		"0 work-0 JOB_COMPLETION_INDEX 1 work-1 JOB_COMPLETION_INDEX 2 work-2 JOB_COMPLETION_INDEX 3 work-3 JOB_COMPLETION_INDEX")
	for index, code := range []int{0, 0, 0, 1} {
		s.end(strconv.Itoa(index), code)
	}
	s.want("jobs/work", ".status.completedIndexes .status.failedIndexes .status.failed "+condition("Failed", "reason"), "0-2 3 1 FailedIndexes")
}

func TestSuccessPolicyEndsTheOtherPods(t *testing.T) {
	s := start(t)
	s.create(job("work", "v1", `completionMode: Indexed, completions: 3, parallelism: 3, successPolicy: {rules: [{succeededIndexes: "1"}]}`))
	s.end("1", 0)
	s.want("jobs/work", ".status.succeeded "+condition("Complete", "reason"), "1 SuccessPolicy")
	s.want("pods", indexes, "1")
}

func TestSuspendedJobLosesNoAttempt(t *testing.T) {
	s := start(t)
	s.create(job("work", "v1", "parallelism: 2, completions: 2, backoffLimit: 0"))
	s.want("jobs/work", ".status.ready", "2")
	s.patch("jobs/work", `{spec: {suspend: true}}`)
	s.wantGone("pods")
	s.want("jobs/work", condition("Suspended", "status")+" .status.active", "True")
	s.patch("jobs/work", `{spec: {suspend: false}}`)
	s.want("jobs/work", condition("Suspended", "status")+" .status.ready .status.failed", "False 2")
	s.delete("jobs/work")
	s.wantGone("pods")
}

// A CronJob that has just been made has missed nothing, so these scenarios move its last start into the past.
func TestCronJobMakesUpForTheLatestMissedStart(t *testing.T) {
	s := start(t)
	zone, err := time.LoadLocation("Asia/Kathmandu")
	if err != nil {
		t.Fatal(err)
	}
	due := time.Now().In(zone).Add(-2 * time.Hour).Truncate(time.Minute)
	rewind := func(name string, at time.Time) {
		s.patch("cronjobs/"+name, fmt.Sprintf(`{spec: {schedule: "%d %d * * *"}}`, at.Minute(), at.Hour()))
		s.patch("cronjobs/"+name, fmt.Sprintf(`{status: {lastScheduleTime: %q}}`, due.Add(-72*time.Hour).Format(time.RFC3339)), "status")
		s.patch("cronjobs/"+name, `{spec: {suspend: false}}`)
	}
	for name, spec := range map[string]string{"late": "startingDeadlineSeconds: 60", "forbid": "concurrencyPolicy: Forbid", "replace": "concurrencyPolicy: Replace"} {
		s.create(fmt.Sprintf(`{apiVersion: batch/v1, kind: CronJob, metadata: {name: %s}, spec: {suspend: true, schedule: "@yearly", timeZone: Asia/Kathmandu,
			jobTemplate: {spec: {template: {spec: {restartPolicy: Never, containers: [{name: c, image: v1}]}}}}, %s}}`, name, spec))
		rewind(name, due)
	}
	minute := due.Unix() / 60
	s.want("cronjobs", ".status.active[*].name", fmt.Sprintf("forbid-%d replace-%[1]d", minute))
	for _, name := range []string{"forbid", "replace"} {
		next := due.Add(time.Hour)
		s.patch("cronjobs/"+name, fmt.Sprintf(`{spec: {schedule: "%d %d * * *"}}`, next.Minute(), next.Hour()))
	}
	s.wantAmong("events", ".reason", "JobAlreadyActive")
	s.want("jobs", names, fmt.Sprintf("forbid-%d replace-%d", minute, minute+60))
}
