package snapshot

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// DefaultDir is where the daemon keeps its snapshots.
const DefaultDir = "/var/lib/kermo/etcd-snapshots"

const nameLayout = "etcd-20060102T150405Z.db"

// NameAt returns the name of a scheduled snapshot. Names sort by time.
func NameAt(t time.Time) string { return t.UTC().Format(nameLayout) }

// A Stored is a snapshot in a folder or a bucket.
type Stored struct {
	Name     string    `json:"name"`
	Location string    `json:"location"`
	Taken    time.Time `json:"taken"`
	Bytes    int64     `json:"bytes"`
	// Scheduled is set if the daemon named it. No other is ever removed.
	Scheduled bool `json:"scheduled"`
}

// Describe returns a Stored, or false if the name is not a snapshot's.
func Describe(name, location string, modified time.Time, size int64) (Stored, bool) {
	s := Stored{Name: name, Location: location, Taken: modified.UTC(), Bytes: size}
	if taken, err := time.Parse(nameLayout, name); err == nil {
		s.Taken, s.Scheduled = taken, true
	}
	return s, strings.HasSuffix(name, ".db")
}

// List returns the snapshots in a folder, oldest first.
func List(dir string) (found []Stored, err error) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if stat, err := entry.Info(); err == nil && stat.Mode().IsRegular() {
			if s, ok := Describe(entry.Name(), filepath.Join(dir, entry.Name()), stat.ModTime(), stat.Size()); ok {
				found = append(found, s)
			}
		}
	}
	return ByAge(found), err
}

// ByAge sorts snapshots, oldest first.
func ByAge(all []Stored) []Stored {
	slices.SortStableFunc(all, func(a, b Stored) int { return a.Taken.Compare(b.Taken) })
	return all
}

// Series returns the scheduled snapshots, oldest first. Those from a clock that ran ahead are left out: they
// would put off the next snapshot, and push out real ones.
func Series(all []Stored, now time.Time) []Stored {
	return slices.DeleteFunc(ByAge(slices.Clone(all)), func(s Stored) bool { return !s.Scheduled || s.Taken.After(now) })
}

// Expired returns the snapshots to remove so that keep remain. good, which was just verified, is never among them.
func Expired(all []Stored, keep int, good string, now time.Time) []Stored {
	others := slices.DeleteFunc(Series(all, now), func(s Stored) bool { return s.Name == good })
	return others[:max(len(others)-(keep-1), 0)]
}
