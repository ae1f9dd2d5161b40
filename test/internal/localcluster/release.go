package localcluster

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"kermo.dev/staging/version"
	"kermo.dev/test/internal/harness"
)

// NextTag is that of NextRelease's images.
const NextTag = "9.9.9"

// NextRelease fills a folder like bin/, in which every component differs from what runs and works the same.
func NextRelease(t testing.TB, folder string) string {
	for _, name := range []string{"etcd", "etcd-ops", "apiserver", "controller-manager", "scheduler", "proxy", "netd", "coredns", "cloud-controller-manager"} {
		harness.WriteFile(t, filepath.Join(folder, "images", name+".tar"), Retagged(t, name, NextTag))
	}
	for _, name := range []string{
		"kermoadm", "kermo-kubelet", "containerd", "containerd-shim-runc-v2", "runc", "ctr",
		"etcd", "kermo-etcd-ops", "kermo-apiserver", "kermo-controller-manager", "kermo-scheduler", "kermo-proxy",
	} {
		program, err := os.ReadFile(harness.Bin(t, name))
		harness.Must(t, err)
		harness.Must(t, os.WriteFile(filepath.Join(folder, name), append(program, 0), 0o755))
	}
	return folder
}

// Retagged returns the archive of one of this build's images, under another tag.
func Retagged(t testing.TB, name, tag string) []byte {
	file, err := os.Open(harness.Bin(t, "images/"+name+".tar"))
	harness.Must(t, err)
	defer file.Close()
	var archive bytes.Buffer
	in, out := tar.NewReader(file), tar.NewWriter(&archive)
	for {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			harness.Must(t, out.Close())
			return archive.Bytes()
		}
		harness.Must(t, err)
		content, err := io.ReadAll(in)
		harness.Must(t, err)
		if header.Name == "index.json" || header.Name == "manifest.json" {
			content = bytes.ReplaceAll(content, []byte(name+":"+version.Kermo), []byte(name+":"+tag))
		}
		header.Size = int64(len(content))
		harness.Must(t, out.WriteHeader(header))
		_, err = out.Write(content)
		harness.Must(t, err)
	}
}
