package upgrade

import (
	"archive/tar"
	"bytes"
	"errors"
	"os"
	"strings"
	"testing"
)

// An archive, whole or cut short, gives an image's name or an error that names the archive.
func FuzzImageIndex(f *testing.F) {
	const named = `{"annotations": {"` + imageNameAnnotation + `": "a/b:1"}}`
	f.Add(`{"manifests": [`+named+`]}`, uint16(0))
	f.Add(`{"manifests": [`+named+`]}`, uint16(1500))
	f.Add(`{"manifests": [`+named+`, `+named+`]}`, uint16(0))
	f.Add(`{"manifests": [null]}`, uint16(0))
	r := release(f.TempDir())
	f.Fuzz(func(t *testing.T, index string, lost uint16) {
		var archive bytes.Buffer
		w, path := tar.NewWriter(&archive), r.path("images/b.tar")
		err := errors.Join(w.WriteHeader(&tar.Header{Name: "oci-layout"}), w.WriteHeader(&tar.Header{Name: "index.json", Size: int64(len(index))}))
		_, failure := w.Write([]byte(index))
		err = errors.Join(err, failure, w.Close(), os.MkdirAll(r.path("images"), 0o700))
		if err := errors.Join(err, os.WriteFile(path, archive.Bytes()[:max(archive.Len()-int(lost), 0)], 0o600)); err != nil {
			t.Fatal(err)
		}
		if image, err := r.image("b"); (err == nil) == (image == "") || err != nil && !strings.Contains(err.Error(), path) {
			t.Errorf("it gives %q and the error %v", image, err)
		}
	})
}

// A manifest gets the new image in its first container, or an error that names it.
func FuzzManifestEdit(f *testing.F) {
	f.Add("spec:\n  initContainers: [{image: a}]\n  containers:\n  - image: a # a\n")
	f.Add("spec: {containers: [&c {image: 'a'}, *c, {}]}")
	f.Fuzz(func(t *testing.T, text string) {
		_, changed, err := edited(manifestFile(t, text), "c/d:2")
		if err != nil {
			says(t, err, "pod.yaml")
		} else if pod, err := readPod(manifestFile(t, string(changed))); err != nil || pod.Spec.Containers[0].Image != "c/d:2" {
			t.Errorf("it became %q (error %v)", changed, err)
		}
	})
}
