package upgrade

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/probe"
	"kermo.dev/bootstrap/internal/retry"
)

// downAfter is how long a daemon may be unready before a rollback takes it to be down.
const downAfter = 10 * time.Second

// Rollback undoes the last upgrade of one component, or else all that the last release changed, newest first.
func (h *Host) Rollback(ctx context.Context) error {
	var newest *change
	return h.undoAll(ctx, func(online bool) ([]component, error) {
		components, err := h.selected(ctx, online)
		if err != nil {
			return nil, err
		}
		// The release is chosen once: what a rescue leaves may be of the one before.
		changes, chosen := map[string]*change{}, newest != nil
		for _, c := range components {
			last, _, err := c.journal.last()
			if err != nil {
				return nil, err
			}
			if changes[c.name] = last; !chosen && last != nil && (newest == nil || last.Time.After(newest.Time)) {
				newest = last
			}
		}
		if newest == nil {
			return nil, fmt.Errorf("%s knows of no upgrade to roll back", h.node)
		}
		slices.Reverse(components)
		return slices.DeleteFunc(components, func(c component) bool { return changes[c.name] == nil || changes[c.name].Release != newest.Release }), nil
	})
}

// undoAll takes back the components that left lists, in that order. After a rescue it asks again,
// since only the API can show the add-ons.
func (h *Host) undoAll(ctx context.Context, left func(online bool) ([]component, error)) error {
	online := h.answers(ctx)
	components, err := left(online)
	if err != nil {
		return err
	}
	if vital := h.toRescue(ctx, components, online); len(vital) > 0 {
		if err := h.rescue(ctx, vital); err != nil {
			return err
		}
		online = h.answers(ctx)
		if components, err = left(online); err != nil {
			return err
		}
	}
	if online {
		giveBack, err := h.takeTurn(ctx)
		if err != nil {
			return err
		}
		defer giveBack()
	}
	for _, c := range components {
		last, entry, err := h.wayBack(ctx, c, online)
		if err != nil {
			return err
		}
		h.say("[%s] %s -> %s", c.name, last.To, last.From)
		if err := h.yielding(ctx, c, func() error { return c.switchTo(ctx, last.From) }); err != nil {
			return fmt.Errorf("putting %s back: %w", c.name, err)
		}
		h.say("[%s] is healthy", c.name)
		if err := files.Remove(c.journal.path(entry)); err != nil {
			return err
		}
	}
	return nil
}

func (h *Host) answers(ctx context.Context) bool {
	err := retry.Until(ctx, downAfter, func(ctx context.Context) error {
		_, err := h.conn.GetRaw(ctx, "/readyz")
		return err
	})
	if h.apiAway = err != nil; h.apiAway {
		h.say("warning: going on without the API, so without add-ons and checks of the other nodes: %v", err)
	}
	return err == nil
}

// toRescue picks the components that may be why the API, or this host's part of it, is down. A healthy
// etcd member is not one of them, and the quorum may rest on it.
func (h *Host) toRescue(ctx context.Context, components []component, online bool) []component {
	if online && !h.isDown(ctx, manifest.APIServer) {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(components), func(c component) bool {
		if c.name == "etcd" {
			return !h.isDown(ctx, manifest.Etcd)
		}
		return !slices.Contains([]string{"apiserver", "containerd", "kubelet"}, c.name)
	})
}

// isDown reports whether this host runs a part of the control plane that fails its own probe.
func (h *Host) isDown(ctx context.Context, name string) bool {
	pod, err := readManifest(name)
	if !files.Exists(layout.Manifest(name)) && h.supervisor.Has(name) {
		pods := h.planePods()
		if i := slices.IndexFunc(pods, func(pod *corev1.Pod) bool { return pod.Name == name }); i >= 0 {
			pod, err = pods[i], nil
		}
	}
	if err != nil {
		return false
	}
	url, err := probe.URL(pod)
	return err == nil && retry.Until(ctx, downAfter, func(ctx context.Context) error { return probe.Get(ctx, url) }) != nil
}

// rescue puts all the components back before it waits for any. Which is the broken one is not known,
// and the gates of the others cannot be passed until that one is back.
func (h *Host) rescue(ctx context.Context, vital []component) error {
	changes, entries := make([]*change, len(vital)), make([]string, len(vital))
	for i, c := range vital {
		var err error
		if changes[i], entries[i], err = h.wayBack(ctx, c, false); err != nil {
			return err
		}
	}
	h.say("[rescue] this host serves or reaches no API, so all that it may need for that goes back at once")
	for i, c := range vital {
		h.say("[%s] %s -> %s", c.name, changes[i].To, changes[i].From)
		if err := c.install(ctx, changes[i].From); err != nil {
			return fmt.Errorf("putting %s back: %w", c.name, err)
		}
	}
	for i, c := range slices.Backward(vital) {
		if err := c.await(ctx, changes[i].From); err != nil {
			return fmt.Errorf("putting %s back: %w", c.name, err)
		}
		h.say("[%s] is healthy", c.name)
	}
	// Only now, so that a second run after a failure puts the same ones back.
	for i, c := range vital {
		if err := files.Remove(c.journal.path(entries[i])); err != nil {
			return err
		}
	}
	return nil
}

// wayBack returns the change to undo and its entry in the journal, or why it must not be undone.
func (h *Host) wayBack(ctx context.Context, c component, askCluster bool) (last *change, entry string, err error) {
	// An unfinished change has not been built on.
	if last, entry, err = c.journal.last(); err != nil || entry == pending || last.Level == "" {
		return last, entry, err
	}
	var running levels
	if askCluster {
		c.program = ""
		if _, running, err = h.compare(ctx, c); err != nil {
			return nil, "", fmt.Errorf("%s was left as it is: %w", c.name, err)
		}
	} else if last.ToLevel != "" {
		running.etcd = map[string]string{h.node: last.ToLevel}
	}
	if err = running.allow(c.name, last.Level); err == nil {
		return last, entry, nil
	} else if c.name == "etcd" {
		err = fmt.Errorf("%w: an older etcd cannot open this one's data, so restore %s instead", err, last.Snapshot)
	}
	return nil, "", fmt.Errorf("%s was left as it is: %w", c.name, err)
}
