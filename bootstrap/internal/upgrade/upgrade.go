package upgrade

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"

	"kermo.dev/bootstrap/internal/agent"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/bootstrap/internal/setup"
)

// selected lists the components that the command is about, in the order of an upgrade.
func (h *Host) selected(ctx context.Context, withAddons bool) ([]component, error) {
	all, err := h.components()
	if err != nil {
		return nil, err
	}
	if withAddons {
		addons, err := h.addons(ctx)
		if all = append(all, addons...); err != nil {
			return nil, err
		}
	}
	if h.only == "" {
		return all, nil
	}
	var names []string
	for _, c := range all {
		if names = append(names, c.name); c.name == h.only {
			return []component{c}, nil
		}
	}
	return nil, fmt.Errorf("%s has no component %q of Kermo's: choose from %s", h.node, h.only, strings.Join(names, ", "))
}

// Plan prints what Apply would do, and changes nothing.
func (h *Host) Plan(ctx context.Context) error {
	if err := h.awaitAPI(ctx); err != nil {
		return err
	}
	components, err := h.selected(ctx, true)
	if err != nil {
		return err
	}
	table := tabwriter.NewWriter(h.out, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "COMPONENT\tINSTALLED\tOFFERED\tNEXT")
	var newAPIServer string
	for _, c := range components {
		installed, offered, err := c.versions(ctx)
		if err != nil {
			return err
		}
		next := "upgrade"
		if files.Exists(c.journal.path(pending)) {
			next = "finish an interrupted upgrade"
		} else if installed == offered {
			next = "nothing"
		} else if level, running, err := h.compare(ctx, c); err != nil {
			next = "wait: " + err.Error()
		} else {
			if c.name == "apiserver" {
				newAPIServer = level
			} else if own := h.settings.Init.LocalAPIEndpoint.AdvertiseAddress; newAPIServer != "" && own != "" {
				running.apiservers[own] = newAPIServer
			}
			if err := running.allow(c.name, level); err != nil {
				next = "wait: " + err.Error()
			}
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", c.name, installed, offered, next)
	}
	return table.Flush()
}

// compare returns the version of Kubernetes or etcd that the release offers, and those that run.
func (h *Host) compare(ctx context.Context, c component) (level string, running levels, err error) {
	if c.program != "" {
		if level, err = versionOf(ctx, h.release.path(c.program)); err != nil {
			return "", running, err
		}
	}
	// The change before this one may have left an apiserver or a member still on its way back.
	err = retry.Until(ctx, min(apiPatience, h.gate.Timeout), func(ctx context.Context) (err error) {
		running, err = h.levels(ctx, c.name)
		return err
	})
	return level, running, err
}

// Apply upgrades the host's components and then the cluster's add-ons. It stops at the first that fails.
func (h *Host) Apply(ctx context.Context) error {
	if err := h.awaitAPI(ctx); err != nil {
		return fmt.Errorf("an upgrade needs the API, though `upgrade rollback` does not: %w", err)
	}
	components, err := h.selected(ctx, true)
	if err != nil {
		return err
	}
	return h.applyAll(ctx, components)
}

func (h *Host) applyAll(ctx context.Context, components []component) error {
	giveBack, err := h.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer giveBack()
	if err := h.loadImages(ctx); err != nil {
		return err
	}
	for _, c := range components {
		due, unfinished, err := c.next(ctx)
		if err == nil && due != nil && !unfinished {
			err = h.prepare(ctx, c, due)
		}
		switch _, waits := errors.AsType[notLoaded](err); {
		case waits:
			h.say("[%s] waits: %v. Run this there, and then here again", c.name, err)
		case err != nil:
			return fmt.Errorf("%s was left as it is: %w", c.name, err)
		case due == nil:
			h.say("[%s] is up to date", c.name)
		default:
			if err := h.yielding(ctx, c, func() error { return c.apply(ctx, due, h.say) }); err != nil {
				return err
			}
		}
	}
	return nil
}

// prepare does all that can refuse a change, and completes its entry.
func (h *Host) prepare(ctx context.Context, c component, due *change) error {
	level, running, err := h.compare(ctx, c)
	if err != nil {
		return err
	}
	if err := running.allow(c.name, level); err != nil {
		return err
	}
	if err := c.keep(ctx, due.From, due.To); err != nil {
		return err
	}
	if err := h.takeSnapshot(ctx); err != nil {
		return err
	}
	switch c.name {
	case "etcd":
		due.Level, due.ToLevel = running.etcd[h.node], level
	case "apiserver":
		due.Level = running.apiservers[h.settings.Init.LocalAPIEndpoint.AdvertiseAddress]
	case "kubelet":
		due.Level = versionPattern.FindString(strings.Split(due.From, "@")[0])
	}
	due.Snapshot, due.Time = h.snapshot, time.Now().UTC()
	due.Release, err = h.release.image("apiserver")
	return err
}

// yielding hands the floating address on before its apiserver goes away, if there is another.
func (h *Host) yielding(ctx context.Context, c component, work func() error) error {
	if h.settings.Cluster.Kermo.FloatingAddress == "" || c.name != "etcd" && c.name != "apiserver" {
		return work()
	}
	asking, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	if servers, err := setup.APIServers(asking, h.conn); err != nil || len(servers) < 2 {
		return work()
	}
	yielded, err := agent.Yield(ctx, h.settings)
	if err != nil {
		return err
	}
	defer yielded.Close()
	return work()
}
