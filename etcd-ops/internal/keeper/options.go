package keeper

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"kermo.dev/etcd-ops/internal/snapshot"
	"kermo.dev/etcd-ops/internal/space"
)

// Options say what the keeper does, and when.
type Options struct {
	CheckInterval, SnapshotInterval, HashInterval time.Duration

	SnapshotDir string
	Keep        int

	DefragPercent      int
	DefragMinBytes     int64
	DefragWindow       Window
	DefragSingleMember bool
	Quota              int64
}

// AddFlags declares the flags.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	flags.DurationVar(&o.CheckInterval, "check-interval", 10*time.Second, "time between looks at the cluster")
	flags.DurationVar(&o.SnapshotInterval, "snapshot-interval", time.Hour, "time between snapshots; 0 for none")
	flags.StringVar(&o.SnapshotDir, "snapshot-dir", snapshot.DefaultDir, "folder for snapshots")
	flags.IntVar(&o.Keep, "snapshot-keep", 24, "snapshots to keep in the folder, and in the bucket")
	flags.DurationVar(&o.HashInterval, "hash-interval", time.Hour, "time between comparisons of the members' data; 0 for none")
	flags.IntVar(&o.DefragPercent, "defrag-free-percent", 50, "defragment a member once this much of its file is free; 0 for never")
	flags.Int64Var(&o.DefragMinBytes, "defrag-min-free-bytes", 100<<20, "but only if that is at least this many bytes")
	flags.Var(&o.DefragWindow, "defrag-window", "time of day in UTC to defragment in, such as 23:00-04:00 (default: any time)")
	flags.BoolVar(&o.DefragSingleMember, "defrag-single-member", false, "defragment also a cluster of one or two members, which serves nothing meanwhile")
	flags.Int64Var(&o.Quota, "quota-backend-bytes", space.DefaultQuota, "the members' quota, for etcd 3.5, which does not tell it")
}

// Check names the first flag that makes no sense.
func (o *Options) Check() error {
	switch {
	case o.CheckInterval <= 0:
		return errors.New("--check-interval must be positive")
	case o.SnapshotInterval != 0 && o.SnapshotInterval < time.Second:
		return errors.New("--snapshot-interval must be 0, or a second or more")
	case o.HashInterval < 0:
		return errors.New("--hash-interval must not be negative")
	case o.Keep < 1:
		return errors.New("--snapshot-keep must be 1 or more")
	case o.DefragPercent < 0 || o.DefragPercent > 99:
		return errors.New("--defrag-free-percent must be between 0 and 99")
	}
	return nil
}

// A Window is a time of day in UTC, which may span midnight. The zero Window is the whole day.
type Window struct{ from, until string } // as 15:04, which sorts

// Set implements pflag.Value.
func (w *Window) Set(text string) error {
	first, second, _ := strings.Cut(text, "-")
	from, err1 := time.Parse("15:04", strings.TrimSpace(first))
	until, err2 := time.Parse("15:04", strings.TrimSpace(second))
	if err1 != nil || err2 != nil || from.Equal(until) {
		return fmt.Errorf("%q is not two different times such as 23:00-04:00", text)
	}
	*w = Window{from.Format("15:04"), until.Format("15:04")}
	return nil
}

// Type implements pflag.Value.
func (w *Window) Type() string { return "window" }

func (w *Window) String() string { return strings.Trim(w.from+"-"+w.until, "-") }

// Holds reports whether t is in the window.
func (w *Window) Holds(t time.Time) bool {
	now := t.UTC().Format("15:04")
	if w.from < w.until {
		return w.from <= now && now < w.until
	}
	return w.from <= now || now < w.until
}
