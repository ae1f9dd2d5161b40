package upgrade

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/retry"
)

// A unit runs programs from layout.Bin. Its versions name their content, and each has a folder of copies.
type unit struct {
	*Host
	name     string
	programs []string // the first tells the version
	journal  journal
	// healthy is given the time of the restart.
	healthy   func(ctx context.Context, restarted time.Time) error
	restarted time.Time
}

func (u *unit) versions(ctx context.Context) (installed, offered string, err error) {
	if installed, err = u.identify(ctx, layout.Bin); err != nil {
		return "", "", err
	}
	offered, err = u.identify(ctx, string(u.release))
	return installed, offered, err
}

func (u *unit) identify(ctx context.Context, folder string) (string, error) {
	digest := sha256.New()
	for _, program := range u.programs {
		file, err := os.Open(filepath.Join(folder, program))
		if err != nil {
			return "", err
		}
		if _, err := io.Copy(digest, file); errors.Join(err, file.Close()) != nil {
			return "", fmt.Errorf("reading %s: %w", file.Name(), err)
		}
	}
	version, err := versionOf(ctx, filepath.Join(folder, u.programs[0]))
	return fmt.Sprintf("%s@%x", version, digest.Sum(nil)[:6]), err
}

func (u *unit) keep(_ context.Context, installed, offered string) error {
	needed := []string{installed, offered}
	if last, err := u.journal.read(done); err != nil {
		return err
	} else if last != nil {
		needed = append(needed, last.From)
	}
	kept, _ := filepath.Glob(u.journal.path("*@*"))
	for _, folder := range kept {
		if !slices.Contains(needed, filepath.Base(folder)) {
			if err := os.RemoveAll(folder); err != nil {
				return err
			}
		}
	}
	return errors.Join(u.copy(u.journal.path(installed), layout.Bin), u.copy(u.journal.path(offered), string(u.release)))
}

func (u *unit) copy(to, from string) error {
	for _, program := range u.programs {
		if err := files.CopyDurably(filepath.Join(to, program), filepath.Join(from, program)); err != nil {
			return err
		}
	}
	return nil
}

func (u *unit) install(ctx context.Context, version string) error {
	if err := u.copy(layout.Bin, u.journal.path(version)); err != nil {
		return err
	}
	return u.restart(ctx)
}

func (u *unit) restart(ctx context.Context) error {
	err := u.supervisor.Restart(ctx, u.name)
	u.restarted = time.Now()
	return err
}

func (u *unit) await(ctx context.Context, _ string) error {
	seen := map[int]bool{}
	alive := time.Now()
	err := u.gate.pass(ctx, func(ctx context.Context) (string, error) {
		pid, err := u.supervisor.Process(ctx, u.name)
		if err != nil {
			return "", err
		}
		if pid != 0 {
			seen[pid], alive = true, time.Now()
		}
		// A program that ends at once may never be seen at all.
		if len(seen) > crashLimit || time.Since(alive) > 10*time.Second {
			return "", retry.Final(errors.New("it keeps ending"))
		} else if pid == 0 {
			return "", errors.New("it is not running")
		}
		return strconv.Itoa(pid), u.healthy(ctx, u.restarted)
	})
	if err != nil {
		return fmt.Errorf("%w (see %s)", err, u.supervisor.Logs(u.name))
	}
	return nil
}
