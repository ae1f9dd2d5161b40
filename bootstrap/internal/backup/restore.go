package backup

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/preflight"
)

// A Source is a backup and the file with its private key.
type Source struct{ Path, Identity string }

// Options are the choices of a restore.
type Options struct {
	Source
	// Snapshot is one of the same cluster, to use instead of the backup's.
	Snapshot string
	// KeepFiles goes on with those of this host's files that differ from the backup's.
	KeepFiles bool
	// SkipEtcd says that an external etcd has been restored already.
	SkipEtcd bool
	Run      config.Run
	Endpoint config.Endpoint // of a new host
}

// open decrypts a backup into the workshop, and verifies its snapshot.
func (w *workshop) open(ctx context.Context, from Source) (c *contents, info snapshotInfo, err error) {
	identities, err := readIdentities(from.Identity)
	if err != nil {
		return nil, info, err
	}
	snapshot, err := os.OpenFile(w.snapshot(), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, info, err
	}
	c, err = read(from.Path, identities, snapshot)
	if err = errors.Join(err, snapshot.Close()); err != nil {
		return nil, info, err
	}
	info, err = etcdOps[snapshotInfo](ctx, "snapshot", "verify", w.snapshot())
	return c, info, err
}

// Verify checks all of a backup. It needs no root and no cluster. With saveAs, it keeps the snapshot there.
func Verify(ctx context.Context, from Source, saveAs string, out io.Writer) error {
	beside := ""
	if saveAs != "" {
		if beside = filepath.Dir(saveAs); files.Exists(saveAs) {
			return fmt.Errorf("%s exists: name another file", saveAs)
		}
	}
	dir, err := os.MkdirTemp(beside, ".kermoadm-verify-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	w := &workshop{dir: dir, out: out}
	c, info, err := w.open(ctx, from)
	if err == nil {
		_, err = w.load(c)
	}
	if err != nil {
		return err
	}
	w.say("%s is whole.", from.Path)
	if c.describe(out, info); saveAs == "" {
		return nil
	}
	return rename(w.snapshot(), saveAs)
}

func (w *workshop) load(c *contents) (*config.Settings, error) {
	settings, path := config.Default(), filepath.Join(w.dir, settingsEntry)
	if err := os.WriteFile(path, c.settings, 0o600); err != nil {
		return nil, err
	}
	if _, err := settings.Load(path); err != nil {
		return nil, fmt.Errorf("reading the backup's settings: %w", err)
	}
	return settings, nil
}

// Files writes the backup's files that this host lacks, so that it can join the control plane.
func Files(ctx context.Context, from Source, keep bool, out io.Writer) error {
	w, err := openWorkshop(out)
	if err != nil {
		return err
	}
	defer w.close()
	c, _, err := w.open(ctx, from)
	if err != nil {
		return err
	}
	missing, err := c.missingFiles(keep)
	if err != nil {
		return err
	}
	return w.writeFiles(missing)
}

// missingFiles refuses a host whose files differ: the data may need a key that only the backup's have.
func (c *contents) missingFiles(keep bool) (missing []file, err error) {
	var differing []string
	for _, f := range c.files {
		if ours, err := os.ReadFile(f.path); errors.Is(err, fs.ErrNotExist) {
			missing = append(missing, f)
		} else if err != nil {
			return nil, err
		} else if !bytes.Equal(ours, f.data) && !keep {
			differing = append(differing, f.path)
		}
	}
	if len(differing) > 0 {
		return nil, fmt.Errorf("these files differ from the backup's, so it is of another cluster, or they were changed since:\n  %s\n"+
			"Move away those that are to be the backup's again. --keep-files goes on with the rest, which must still hold the keys that the backup's data is encrypted with",
			strings.Join(differing, "\n  "))
	}
	return missing, nil
}

func (w *workshop) writeFiles(missing []file) error {
	for _, f := range missing {
		w.say("Writing %s.", f.path)
		if err := files.Write(f.path, f.data, f.mode); err != nil {
			return err
		}
	}
	return nil
}

// Restore makes this host's etcd the only member of a cluster that holds the backup's data. A host that is no
// node yet becomes the first of the control plane.
func Restore(ctx context.Context, options Options, out io.Writer) error {
	w, err := openWorkshop(out)
	if err != nil {
		return err
	}
	defer w.close()
	c, info, err := w.open(ctx, options.Source)
	if err != nil {
		return err
	}
	w.say("%s is whole.", options.Path)
	c.describe(out, info)
	if options.Snapshot != "" {
		if info, err = etcdOps[snapshotInfo](ctx, "snapshot", "verify", options.Snapshot); err != nil {
			return err
		}
		w.say("Its data gives way to %s, with %d keys at revision %d.", options.Snapshot, info.Keys, info.Revision)
	}
	r := restoration{workshop: w, Options: options, contents: c, digest: info.SHA256}
	if r.settings, err = w.load(c); err != nil {
		return err
	}
	if r.missing, err = c.missingFiles(options.KeepFiles); err != nil {
		return err
	}
	switch external := r.settings.Cluster.Etcd.Local == nil; {
	case external && !options.SkipEtcd:
		return errors.New("this cluster's etcd is external: get its snapshot with `kermoadm backup verify --save-snapshot`, " +
			"restore each member with `kermo-etcd-ops snapshot restore`, and then, for a new control-plane host, run this with --skip-etcd")
	case !external && options.SkipEtcd:
		return errors.New("--skip-etcd is only for an external etcd: this cluster would come back empty")
	case r.hostIsNew():
		return r.onNewHost(ctx)
	}
	return r.inPlace(ctx)
}

type restoration struct {
	*workshop
	Options
	contents *contents
	digest   string // of the snapshot
	settings *config.Settings
	missing  []file
}

func (r restoration) hostIsNew() bool {
	mark, _ := os.ReadFile(layout.RestoreMark)
	return r.SkipEtcd || bytes.HasPrefix(mark, []byte(newHostMark)) || !runs(manifest.Etcd) && !files.Exists(layout.StoppedEtcd)
}

func (r restoration) inPlace(ctx context.Context) error {
	m, stopped, err := ownMember()
	if err != nil {
		return err
	}
	mark := "in place " + r.digest
	if stopped {
		err = awaitStop(ctx, r.Run)
		if err == nil {
			err = r.layDown(ctx, m, mark)
		}
		if err == nil {
			err = m.startAmong(ctx, m.name+"="+strings.ReplaceAll(m.peerURLs, ",", ","+m.name+"="))
		}
	} else if !inProgress(mark) {
		err = errNotStopped
	}
	if err != nil {
		return err
	}
	r.say("Waiting for etcd and the apiserver.")
	if err := awaitAPI(ctx, r.Run); err != nil {
		return err
	}
	r.say("\nThe cluster is restored.")
	if len(r.missing) > 0 {
		r.say("Daemons that were running have not read the files that were written: restart them, after `kermoadm restore files` on the other control-plane hosts.")
	}
	if len(r.contents.Members) > 1 {
		r.say("On each other control-plane host, one at a time, run:\n\n  kermoadm restore join %s", flagOf(m.pod, "advertise-client-urls"))
	}
	return files.Remove(layout.RestoreMark)
}

// layDown puts the files and the data in place. It builds the new data first, so a full disk changes nothing.
func (r restoration) layDown(ctx context.Context, m member, mark string) error {
	warnings, err := preflight.Run([]preflight.Check{{Name: "OldMembersStopped", Run: func() error { return r.checkOldMembers(ctx) }}}, r.Run.Node.IgnorePreflightErrors)
	if err != nil {
		return err
	}
	for _, warning := range warnings {
		r.say("warning: %v", warning)
	}
	built := filepath.Join(m.dataDir, ".kermoadm-restoring")
	if err := os.RemoveAll(built); err != nil {
		return err
	}
	defer os.RemoveAll(built)
	restored, err := etcdOps[struct {
		Revision int64 `json:"revision"`
	}](ctx, "snapshot", "restore", cmp.Or(r.Snapshot, r.snapshot()), "--data-dir="+built, "--name="+m.name, "--initial-advertise-peer-urls="+m.peerURLs)
	if err == nil {
		err = r.writeFiles(r.missing)
	}
	if err == nil {
		err = r.setDataAside(m)
	}
	if err == nil { // first, so that `restore cancel` never takes the new data for the old
		err = files.Write(layout.RestoreMark, []byte(mark), 0o600)
	}
	if err == nil {
		err = rename(filepath.Join(built, "member"), filepath.Join(m.dataDir, "member"))
	}
	if err != nil {
		return err
	}
	r.say("The data is in %s, at revision %d.", m.dataDir, restored.Revision)
	return nil
}

// checkOldMembers looks for an etcd with the cluster's CA where the backup knew one. Beside it, two control planes
// would each have their own idea of the same nodes.
func (r restoration) checkOldMembers(ctx context.Context) error {
	authority, trusted := pki.Store{Cluster: r.settings.Cluster}.Path(pki.EtcdCA+".crt"), x509.NewCertPool()
	if i := slices.IndexFunc(r.contents.files, func(f file) bool { return f.path == authority }); i >= 0 {
		trusted.AppendCertsFromPEM(r.contents.files[i].data)
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	running := make([]string, len(r.contents.Members))
	var calls sync.WaitGroup
	for i, member := range r.contents.Members {
		address, err := url.Parse(member)
		if err != nil {
			return err
		}
		calls.Go(func() {
			// Its certificate is answer enough: a new host has none yet to be let in with.
			dialer := tls.Dialer{Config: &tls.Config{RootCAs: trusted, VerifyConnection: func(tls.ConnectionState) error {
				running[i] = member
				return nil
			}}}
			if conn, err := dialer.DialContext(ctx, "tcp", address.Host); err == nil {
				conn.Close()
			}
		})
	}
	calls.Wait()
	if found := strings.Fields(strings.Join(running, " ")); len(found) > 0 {
		return fmt.Errorf("etcd still runs at %s: run `kermoadm restore stop` there; or if that one is restored already, `kermoadm restore join %s` here", strings.Join(found, ", "), found[0])
	}
	return nil
}
