package oci

import (
	"archive/tar"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"time"
)

var epoch = time.Unix(0, 0).UTC()

// Layer maps absolute paths in the image to what is there. Parent folders are implied.
type Layer map[string]Entry

// Entry is a copy of the host file Source, a symbolic link to Link, or else a folder.
type Entry struct {
	Source string
	Link   string
	Mode   int64
}

func fileHeader(name string, mode, size int64) *tar.Header {
	return &tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: mode, Size: size, ModTime: epoch}
}

type byteCount int64

func (c *byteCount) Write(data []byte) (int, error) {
	*c += byteCount(len(data))
	return len(data), nil
}

func (l Layer) describe() (descriptor, error) {
	digest, size := sha256.New(), byteCount(0)
	err := l.stream(io.MultiWriter(digest, &size))
	return descriptor{MediaType: layerType, Digest: fmt.Sprintf("sha256:%x", digest.Sum(nil)), Size: int64(size)}, err
}

// stream writes the layer uncompressed: the archives are loaded from the local disk, where
// unpacking gzip would cost more than it saves.
func (l Layer) stream(to io.Writer) error {
	entries := maps.Clone(l)
	for name := range l {
		if !path.IsAbs(name) || path.Clean(name) != name || name == "/" {
			return fmt.Errorf("the path %q in the image must be absolute and clean", name)
		}
		for parent := path.Dir(name); parent != "/"; parent = path.Dir(parent) {
			if _, listed := entries[parent]; !listed {
				entries[parent] = Entry{Mode: 0o755}
			}
		}
	}
	archive := tar.NewWriter(to)
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		if err := entries[name].write(archive, name[1:]); err != nil {
			return fmt.Errorf("adding %s: %w", name, err)
		}
	}
	return archive.Close()
}

func (e Entry) write(archive *tar.Writer, name string) error {
	switch {
	case e.Link != "":
		return archive.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: e.Link, Mode: 0o777, ModTime: epoch})
	case e.Source == "":
		return archive.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: name + "/", Mode: e.Mode, ModTime: epoch})
	}
	file, err := os.Open(e.Source)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if err := archive.WriteHeader(fileHeader(name, e.Mode, info.Size())); err != nil {
		return err
	}
	_, err = io.Copy(archive, file)
	return err
}
