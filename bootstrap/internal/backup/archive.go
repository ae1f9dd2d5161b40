// Package backup saves all that it takes to bring a cluster back, on the same hosts or on new ones, and restores it.
//
// A backup is a tar archive, encrypted with age: a description, the files that all control-plane hosts share, and
// etcd's snapshot. It is written whole or not at all. A restore reads and checks all of it before it changes
// anything, deletes nothing, and is finished by running it again.
package backup

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"filippo.io/age"
)

const (
	format = 1

	// The entries of the archive. A host's files are under filesEntry, by their paths.
	descriptionEntry = "backup.json"
	settingsEntry    = "kermoadm.yaml"
	filesEntry       = "files"
	snapshotEntry    = "etcd.db"

	// maxEntry bounds all but the snapshot.
	maxEntry = 16 << 20
)

// A Description says what a backup is of.
type Description struct {
	Format  int       `json:"format"`
	Taken   time.Time `json:"taken"`
	Version string    `json:"version"` // Kermo's
	Node    string    `json:"node"`
	// Server is the URL at which nodes reached the API.
	Server string `json:"server"`
	// Members are the client URLs of etcd's members.
	Members []string `json:"members"`
	// Omissions name what a restore on a new host will not bring back.
	Omissions []string `json:"omissions,omitempty"`
}

// contents are all of a backup but the snapshot.
type contents struct {
	Description
	settings []byte // a configuration file for init
	files    []file
}

type file struct {
	path string
	mode fs.FileMode
	data []byte
}

// write replaces the file at path only with a whole backup. What a killed run left is taken over by the next.
func (c *contents) write(path, snapshot string, recipients []age.Recipient) error {
	partial := filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+".partial")
	if err := os.Remove(partial); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	out, err := os.OpenFile(partial, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer os.Remove(partial)
	if err := errors.Join(c.encode(out, snapshot, recipients), out.Sync(), out.Close()); err != nil {
		return fmt.Errorf("writing %s: %w", path, err)
	}
	return rename(partial, path)
}

func (c *contents) encode(out io.Writer, snapshot string, recipients []age.Recipient) error {
	description, err := json.MarshalIndent(c.Description, "", "  ")
	if err != nil {
		return err
	}
	encrypted, err := age.Encrypt(out, recipients...)
	if err != nil {
		return err
	}
	archive := tar.NewWriter(encrypted)
	add := func(name string, mode fs.FileMode, size int64, content io.Reader) error {
		err := archive.WriteHeader(&tar.Header{Name: name, Mode: int64(mode), Size: size, ModTime: c.Taken})
		if err == nil {
			_, err = io.Copy(archive, content)
		}
		return err
	}
	entries := []file{{descriptionEntry, 0o600, description}, {settingsEntry, 0o600, c.settings}}
	for _, f := range c.files {
		entries = append(entries, file{filesEntry + f.path, f.mode, f.data})
	}
	for _, entry := range entries {
		if err := add(entry.path, entry.mode, int64(len(entry.data)), bytes.NewReader(entry.data)); err != nil {
			return err
		}
	}
	database, err := os.Open(snapshot)
	if err != nil {
		return err
	}
	defer database.Close()
	info, err := database.Stat()
	if err != nil {
		return err
	}
	if err := add(snapshotEntry, 0o600, info.Size(), database); err != nil {
		return err
	}
	return errors.Join(archive.Close(), encrypted.Close())
}

// read decrypts the whole backup at path, and copies its snapshot to the writer.
func read(path string, identities []age.Identity, snapshot io.Writer) (*contents, error) {
	in, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer in.Close()
	plain, err := age.Decrypt(in, identities...)
	if _, wrongKey := errors.AsType[*age.NoIdentityMatchError](err); wrongKey {
		return nil, fmt.Errorf("%s was not encrypted to the key in --identity", path)
	} else if err != nil {
		return nil, fmt.Errorf("%s is damaged, or is not from `kermoadm backup`: %w", path, err)
	}
	c, err := decode(plain, snapshot)
	if _, ofDisk := errors.AsType[*fs.PathError](err); err != nil && !ofDisk {
		return nil, fmt.Errorf("%s cannot be restored from: %w", path, err)
	}
	return c, err
}

func decode(plain io.Reader, snapshot io.Writer) (*contents, error) {
	damaged := func(err error) error { return fmt.Errorf("it is damaged or cut short: %w", err) }
	c, whole := &contents{}, false
	for archive := tar.NewReader(plain); !whole; {
		header, err := archive.Next()
		if err != nil {
			return nil, damaged(err)
		}
		var data bytes.Buffer
		to := io.Writer(&data)
		if whole = header.Name == snapshotEntry; whole {
			to = snapshot
		} else if header.Size > maxEntry {
			return nil, fmt.Errorf("its entry %q is too large", header.Name)
		}
		if _, err := io.Copy(to, archive); err != nil {
			if _, ofDisk := errors.AsType[*fs.PathError](err); ofDisk {
				return nil, err
			}
			return nil, damaged(err)
		}
		if err := c.take(header, data.Bytes()); err != nil {
			return nil, err
		}
	}
	// Only the end of the stream shows that age has authenticated all of it.
	if _, err := io.Copy(io.Discard, plain); err != nil {
		return nil, damaged(err)
	}
	return c, nil
}

func (c *contents) take(header *tar.Header, data []byte) error {
	path, isFile := strings.CutPrefix(header.Name, filesEntry)
	switch {
	case header.Name == descriptionEntry:
		if err := json.Unmarshal(data, &c.Description); err != nil {
			return fmt.Errorf("%s: %w", descriptionEntry, err)
		}
		if c.Format != format {
			return fmt.Errorf("it has the format %d, of Kermo %s: restore it with that version", c.Format, c.Version)
		}
	case c.Format == 0:
		return errors.New("it does not start with " + descriptionEntry)
	case header.Name == settingsEntry:
		c.settings = data
	case isFile && filepath.IsAbs(path) && filepath.Clean(path) == path && header.Typeflag == tar.TypeReg:
		c.files = append(c.files, file{path, fs.FileMode(header.Mode).Perm(), data})
	case header.Name != snapshotEntry:
		return fmt.Errorf("its entry %q is unknown", header.Name)
	}
	return nil
}

// rename returns once the new name would survive a power cut.
func rename(from, to string) error {
	if err := os.Rename(from, to); err != nil {
		return err
	}
	folder, err := os.Open(filepath.Dir(to))
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}
