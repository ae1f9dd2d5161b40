package loop

import (
	"context"
	"fmt"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"kermo.dev/controller-manager/internal/api"
)

// maxNamePrefix leaves room for a suffix in a name that must fit a label.
const maxNamePrefix = 58

type outcome struct {
	api.Write
	resourceVersion  string
	err              error
	nameTaken, drawn bool
}

// act carries out a plan's stages. It reports whether anything changed, and the failure that stopped it.
func (c *Controller) act(ctx context.Context, key api.Ref, plan *Plan, state *keyState) (wrote bool, failed *Refusal) {
	for _, stage := range plan.stages {
		outcomes := c.send(ctx, stage.writes)
		for _, o := range outcomes {
			if e := c.expect(o); e != nil {
				state.pending = append(state.pending, e)
				wrote = true
			}
			// A real refusal says more than a write that was merely out of date.
			if gone := o.Verb == api.Delete && apierrors.IsNotFound(o.err); o.err != nil && !gone && (failed == nil || stale(failed)) {
				failed = &Refusal{o.Write, o.err, o.nameTaken, o.drawn}
			}
		}
		if c.AnnouncePods {
			c.announce(key, outcomes, api.Create, "SuccessfulCreate", "Created")
			c.announce(key, outcomes, api.Delete, "SuccessfulDelete", "Deleted")
		}
		if failed != nil {
			break
		}
		for _, e := range stage.events {
			c.record(e)
		}
	}
	return wrote, failed
}

// send makes a stage's writes in batches that double in size. The pods of one template tend to fail alike, as
// under a quota, so once one has failed the others are not tried.
func (c *Controller) send(ctx context.Context, writes []api.Write) (outcomes []outcome) {
	hopeless := false
	generated := func(w api.Write) bool { return w.Verb == api.Create && w.Object.GetGenerateName() != "" }
	for size := 1; len(writes) > 0 && ctx.Err() == nil; size = min(2*size, c.env.Parallel) {
		start := len(outcomes)
		for ; len(writes) > 0 && len(outcomes)-start < size; writes = writes[1:] {
			if write := writes[0]; !hopeless || !generated(write) {
				outcomes = append(outcomes, c.prepare(write))
			}
		}
		batch := outcomes[start:]
		do := func(o *outcome) { o.resourceVersion, o.err = c.env.Server.Do(ctx, o.Write) }
		var others sync.WaitGroup
		for i := range batch {
			if i < len(batch)-1 {
				others.Go(func() { do(&batch[i]) })
			} else {
				do(&batch[i])
			}
		}
		others.Wait()
		for _, o := range batch {
			hopeless = hopeless || o.err != nil && !apierrors.IsAlreadyExists(o.err) && generated(o.Write)
		}
	}
	return outcomes
}

// prepare draws a generated name here and not in the apiserver, so that a create whose answer is lost can be looked up.
func (c *Controller) prepare(write api.Write) outcome {
	if write.Verb != api.Create {
		return outcome{Write: write}
	}
	drawn := write.Name == ""
	if drawn {
		prefix := write.Object.GetGenerateName()
		write.Name = prefix[:min(len(prefix), maxNamePrefix)] + c.env.Suffix()
		write.Object.SetName(write.Name)
	}
	store := c.env.Caches.Store(write.Resource.GroupResource())
	return outcome{Write: write, drawn: drawn, nameTaken: store != nil && store.Get(write.Namespace, write.Name) != nil}
}

// announce records one Event for all the pods that a stage created or deleted.
func (c *Controller) announce(key api.Ref, outcomes []outcome, verb api.Verb, reason, did string) {
	const mostNames = 10
	var names []string
	for _, o := range outcomes {
		if o.err == nil && o.Verb == verb && o.Resource == api.ResourceFor[*corev1.Pod]() {
			names = append(names, o.Name)
		}
	}
	switch count := len(names); {
	case count == 1:
		c.record(event{key, corev1.EventTypeNormal, reason, did + " pod: " + names[0]})
	case count > 1:
		if count > mostNames {
			names = append(names[:mostNames], "...")
		}
		c.record(event{key, corev1.EventTypeNormal, reason, fmt.Sprintf("%s %d pods: %s", did, count, strings.Join(names, ", "))})
	}
}
