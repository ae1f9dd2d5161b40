package oci

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func sample(t *testing.T, content string) Image {
	t.Helper()
	source := filepath.Join(t.TempDir(), "program")
	if err := os.WriteFile(source, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return Image{Name: "localhost/sample:1", Architecture: "amd64", Entrypoint: []string{"/bin/program"}, Files: Layer{
		"/bin/program": {Source: source, Mode: 0o755},
		"/bin/alias":   {Link: "program"},
		"/tmp":         {Mode: 0o1777},
	}}
}

func write(t *testing.T, image Image, path string) (archive []byte, wrote bool) {
	t.Helper()
	wrote, err := image.Write(path)
	if err != nil {
		t.Fatal(err)
	}
	archive, err = os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return archive, wrote
}

func TestEqualContentsGiveEqualArchives(t *testing.T) {
	older := sample(t, "one")
	if err := os.Chtimes(older.Files["/bin/program"].Source, time.Time{}, time.Unix(1e9, 0)); err != nil {
		t.Fatal(err)
	}
	first, _ := write(t, older, filepath.Join(t.TempDir(), "a.tar"))
	second, _ := write(t, sample(t, "one"), filepath.Join(t.TempDir(), "b.tar"))
	if !bytes.Equal(first, second) {
		t.Error("the archive depends on where its files are, or on their times")
	}
}

func TestOnlyAChangeRewritesTheArchive(t *testing.T) {
	path := filepath.Join(t.TempDir(), "a.tar")
	for i, step := range []struct {
		content string
		want    bool
	}{{"one", true}, {"one", false}, {"two", true}} {
		if _, wrote := write(t, sample(t, step.content), path); wrote != step.want {
			t.Errorf("step %d: wrote = %v, want %v", i, wrote, step.want)
		}
	}
}

func TestBlobsAreNamedByTheirDigests(t *testing.T) {
	data, _ := write(t, sample(t, "one"), filepath.Join(t.TempDir(), "a.tar"))
	archive, blobs := tar.NewReader(bytes.NewReader(data)), 0
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			t.Fatal(err)
		}
		if want, isBlob := strings.CutPrefix(header.Name, "blobs/sha256/"); isBlob {
			blobs++
			content, err := io.ReadAll(archive)
			if got := fmt.Sprintf("%x", sha256.Sum256(content)); err != nil || got != want {
				t.Errorf("%s has the digest %s (error %v)", header.Name, got, err)
			}
		}
	}
	if blobs != 3 {
		t.Errorf("%d blobs, want a manifest, a configuration and a layer", blobs)
	}
}
