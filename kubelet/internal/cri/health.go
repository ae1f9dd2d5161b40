package cri

import (
	"context"
	"encoding/json"
	"fmt"
	"sync/atomic"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// outageTolerance keeps a restart of the runtime from turning the node NotReady.
const outageTolerance = 30 * time.Second

// Health follows what the runtime says of itself and of the pod network.
type Health struct {
	report atomic.Pointer[Report]
}

// Report holds a reason for each part that is not ready; an empty string means ready.
type Report struct {
	Runtime, Network string
	Handlers         []*runtimeapi.RuntimeHandler
	Features         *runtimeapi.RuntimeFeatures
}

// Report returns the latest findings.
func (h *Health) Report() Report {
	if r := h.report.Load(); r != nil {
		return *r
	}
	const unchecked = "not checked yet"
	return Report{Runtime: unchecked, Network: unchecked}
}

// Run polls the runtime until ctx ends, often while something is not ready, and calls changed
// when readiness changes.
func (h *Health) Run(ctx context.Context, c *Client, changed func()) {
	answered := time.Now()
	for {
		before := h.Report()
		now := before
		call, cancel := context.WithTimeout(ctx, 10*time.Second)
		reply, err := c.Status(call, &runtimeapi.StatusRequest{})
		cancel()
		if err == nil {
			answered = time.Now()
			now = Report{
				Runtime:  complaint(reply, runtimeapi.RuntimeReady),
				Network:  complaint(reply, runtimeapi.NetworkReady),
				Handlers: reply.RuntimeHandlers, Features: reply.Features,
			}
		} else if time.Since(answered) > outageTolerance {
			now.Runtime = "it does not answer: " + Message(err)
		}
		h.report.Store(&now)
		if now.Runtime != before.Runtime || now.Network != before.Network {
			changed()
		}
		period := 5 * time.Second
		if now.Runtime != "" || now.Network != "" {
			period = 250 * time.Millisecond
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(period):
		}
	}
}

func complaint(reply *runtimeapi.StatusResponse, kind string) string {
	for _, c := range reply.GetStatus().GetConditions() {
		if c.Type == kind {
			if c.Status {
				return ""
			}
			return c.Reason + ": " + c.Message
		}
	}
	return "the runtime reports no " + kind + " condition"
}

// SandboxPID returns a process in the sandbox's namespaces. CRI has no field for it, but
// containerd and CRI-O both give it in the verbose status.
func (c *Client) SandboxPID(ctx context.Context, id string) (int, error) {
	reply, err := c.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: id, Verbose: true})
	if err != nil {
		return 0, err
	}
	var info struct {
		PID int `json:"pid"`
	}
	if err := json.Unmarshal([]byte(reply.Info["info"]), &info); err != nil || info.PID == 0 {
		return 0, fmt.Errorf("%s does not tell the process of sandbox %s", c.Name, id)
	}
	return info.PID, nil
}
