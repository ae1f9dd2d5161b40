package backup

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"path/filepath"
	"testing"
)

func FuzzDecode(f *testing.F) {
	var seed bytes.Buffer
	archive := tar.NewWriter(&seed)
	for _, name := range []string{descriptionEntry, filesEntry + "/etc/a", snapshotEntry} {
		err := archive.WriteHeader(&tar.Header{Name: name, Size: 12})
		_, failure := archive.Write([]byte(`{"format":1}`))
		if err = errors.Join(err, failure); err != nil {
			f.Fatal(err)
		}
	}
	f.Add(seed.Bytes())
	f.Fuzz(func(t *testing.T, data []byte) {
		c, err := decode(bytes.NewReader(data), io.Discard)
		if err != nil {
			return
		}
		for _, file := range c.files {
			if !filepath.IsAbs(file.path) || filepath.Clean(file.path) != file.path {
				t.Errorf("it would write %q", file.path)
			}
		}
	})
}
