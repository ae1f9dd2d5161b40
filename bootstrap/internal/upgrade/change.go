// Package upgrade replaces one component of a running cluster at a time: by a newer release of
// Kermo's, or upstream's by Kermo's.
//
// Every change is written down before it is made, and ends only once the component has proved
// itself, or is back as it was. So one that is interrupted can be finished or undone later.
package upgrade

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"kermo.dev/bootstrap/internal/files"
)

// A part is the means by which one component runs: a static pod, a unit or an add-on's workload.
// Its versions are strings that only it interprets.
type part interface {
	// versions returns the one that is installed, and the release's.
	versions(ctx context.Context) (installed, offered string, err error)
	// keep puts aside whatever install will need, for either of them.
	keep(ctx context.Context, installed, offered string) error
	// install can be repeated.
	install(ctx context.Context, version string) error
	// await is the health gate.
	await(ctx context.Context, version string) error
}

type component struct {
	name string // upstream's, less "kube-"; Kermo's, less "kermo-"
	part
	// program is the release's file that tells the offered version, if skew rules apply to it.
	program string
	journal journal
}

// A change is the journal's entry.
type change struct {
	From string `json:"from"`
	To   string `json:"to"`
	// Level is the version of Kubernetes or etcd that From has, if known.
	Level string `json:"level,omitempty"`
	// ToLevel is the version of etcd that To has.
	ToLevel  string    `json:"toLevel,omitempty"`
	Release  string    `json:"release"`
	Snapshot string    `json:"snapshot,omitempty"`
	Time     time.Time `json:"time"`
}

// A journal is a folder with the change under way, and the last that was completed.
type journal string

const (
	pending = "pending.json"
	done    = "done.json"
)

func (j journal) path(entry string) string { return filepath.Join(string(j), entry) }

// read returns nil if there is no such entry.
func (j journal) read(entry string) (*change, error) {
	data, err := os.ReadFile(j.path(entry))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var c change
	if err := json.Unmarshal(data, &c); err != nil {
		return nil, fmt.Errorf("%s: %w", j.path(entry), err)
	}
	return &c, nil
}

// last returns the change that a rollback would undo, and its entry.
func (j journal) last() (*change, string, error) {
	if c, err := j.read(pending); c != nil || err != nil {
		return c, pending, err
	}
	c, err := j.read(done)
	return c, done, err
}

// next returns the change that is due: an unfinished one first, and nil if there is none.
func (c component) next(ctx context.Context) (due *change, unfinished bool, err error) {
	if due, err = c.journal.read(pending); due != nil || err != nil {
		return due, true, err
	}
	installed, offered, err := c.versions(ctx)
	if err != nil || installed == offered {
		return nil, false, err
	}
	return &change{From: installed, To: offered}, false, nil
}

// apply makes the change, and takes it back if the component does not pass its gate.
func (c component) apply(ctx context.Context, due *change, say func(format string, args ...any)) error {
	data, err := json.MarshalIndent(due, "", "  ")
	if err != nil {
		return err
	}
	if err := files.Write(c.journal.path(pending), data, 0o600); err != nil {
		return err
	}
	say("[%s] %s -> %s", c.name, due.From, due.To)
	failure := c.switchTo(ctx, due.To)
	if failure == nil {
		say("[%s] is healthy", c.name)
		return os.Rename(c.journal.path(pending), c.journal.path(done))
	}
	if ctx.Err() != nil {
		return fmt.Errorf("interrupted while changing %s: run this again to finish, or undo it", c.name)
	}
	say("[%s] did not get ready; going back to %s", c.name, due.From)
	if err := c.switchTo(ctx, due.From); err != nil {
		return fmt.Errorf("%s did not get ready: %w\nnor did it when put back: %w", c.name, failure, err)
	}
	return errors.Join(fmt.Errorf("%s was rolled back to %s, because the new one did not get ready: %w", c.name, due.From, failure), files.Remove(c.journal.path(pending)))
}

func (c component) switchTo(ctx context.Context, version string) error {
	if err := c.install(ctx, version); err != nil {
		return err
	}
	return c.await(ctx, version)
}
