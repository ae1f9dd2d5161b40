// Package oci writes single-layer image archives that containerd, Podman and Docker all load.
// An archive is a pure function of its name, its settings and the contents of its files.
package oci

import (
	"archive/tar"
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
)

const (
	indexType    = "application/vnd.oci.image.index.v1+json"
	manifestType = "application/vnd.oci.image.manifest.v1+json"
	configType   = "application/vnd.oci.image.config.v1+json"
	layerType    = "application/vnd.oci.image.layer.v1.tar"
)

// Image describes what to write.
type Image struct {
	Name         string // with registry and tag
	Architecture string
	Entrypoint   []string
	User         string
	Files        Layer
}

type descriptor struct {
	MediaType   string            `json:"mediaType"`
	Digest      string            `json:"digest"`
	Size        int64             `json:"size"`
	Annotations map[string]string `json:"annotations,omitempty"`
}

func (d descriptor) path() string { return "blobs/" + strings.Replace(d.Digest, ":", "/", 1) }

// document is one of the archive's small JSON members.
type document struct {
	path string
	data []byte
}

// Write puts the image at path, unless the same image is there already. It reports whether it wrote.
func (image Image) Write(path string) (bool, error) {
	layer, err := image.Files.describe()
	if err != nil {
		return false, err
	}
	documents, err := image.documents(layer)
	if err != nil {
		return false, err
	}
	if startsWith(path, documents[0]) {
		return false, nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return false, err
	}
	file, err := os.CreateTemp(filepath.Dir(path), ".image-*")
	if err != nil {
		return false, err
	}
	defer os.Remove(file.Name())
	if err := errors.Join(image.stream(file, documents, layer), file.Chmod(0o644), file.Close()); err != nil {
		return false, fmt.Errorf("writing %s: %w", path, err)
	}
	return true, os.Rename(file.Name(), path)
}

// documents returns every member but the layer. The index comes first: through its chain of
// digests it stands for the whole image, so a reader can tell a change from the first kilobyte.
func (image Image) documents(layer descriptor) ([]document, error) {
	type object = map[string]any
	var failure error
	encode := func(mediaType string, value any) ([]byte, descriptor) {
		data, err := json.Marshal(value)
		failure = errors.Join(failure, err)
		return data, descriptor{MediaType: mediaType, Digest: fmt.Sprintf("sha256:%x", sha256.Sum256(data)), Size: int64(len(data))}
	}
	config, configRef := encode(configType, object{
		"architecture": image.Architecture,
		"os":           "linux",
		"created":      epoch,
		"config": object{
			"Entrypoint": image.Entrypoint,
			"User":       image.User,
			"Env":        []string{"PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
		},
		"rootfs": object{"type": "layers", "diff_ids": []string{layer.Digest}},
	})
	manifest, manifestRef := encode(manifestType, object{
		"schemaVersion": 2, "mediaType": manifestType, "config": configRef, "layers": []descriptor{layer},
	})
	manifestRef.Annotations = map[string]string{
		"io.containerd.image.name":          image.Name,
		"org.opencontainers.image.ref.name": image.Name[strings.LastIndex(image.Name, ":")+1:],
	}
	index, _ := encode(indexType, object{"schemaVersion": 2, "mediaType": indexType, "manifests": []descriptor{manifestRef}})
	docker, _ := encode("", []object{{"Config": configRef.path(), "RepoTags": []string{image.Name}, "Layers": []string{layer.path()}}})
	return []document{
		{"index.json", index},
		{"oci-layout", []byte(`{"imageLayoutVersion":"1.0.0"}`)},
		{"manifest.json", docker},
		{manifestRef.path(), manifest},
		{configRef.path(), config},
	}, failure
}

func (image Image) stream(to io.Writer, documents []document, layer descriptor) error {
	buffered := bufio.NewWriterSize(to, 1<<20)
	archive := tar.NewWriter(buffered)
	for _, document := range documents {
		if err := archive.WriteHeader(fileHeader(document.path, 0o644, int64(len(document.data)))); err != nil {
			return err
		}
		if _, err := archive.Write(document.data); err != nil {
			return err
		}
	}
	if err := archive.WriteHeader(fileHeader(layer.path(), 0o644, layer.Size)); err != nil {
		return err
	}
	return errors.Join(image.Files.stream(archive), archive.Close(), buffered.Flush())
}

// startsWith reports whether the archive at path has want as its first member.
func startsWith(path string, want document) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	archive := tar.NewReader(file)
	if header, err := archive.Next(); err != nil || header.Name != want.path {
		return false
	}
	data, err := io.ReadAll(archive)
	return err == nil && bytes.Equal(data, want.data)
}
