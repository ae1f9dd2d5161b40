package upgrade

import (
	"archive/tar"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"time"
)

// A release is a folder like bin/, or like the one that the package installs.
type release string

func (r release) path(name string) string { return filepath.Join(string(r), name) }

// image returns the name under which the release's archive loads.
func (r release) image(name string) (string, error) {
	archive := r.path("images/" + name + ".tar")
	file, err := os.Open(archive)
	if err != nil {
		return "", fmt.Errorf("the release is incomplete: %w", err)
	}
	defer file.Close()
	for members := tar.NewReader(file); ; {
		header, err := members.Next()
		if err != nil {
			return "", fmt.Errorf("looking for the index of %s: %w", archive, err)
		} else if header.Name != "index.json" {
			continue
		}
		var index struct {
			Manifests []struct{ Annotations map[string]string }
		}
		if err := json.NewDecoder(members).Decode(&index); err != nil || len(index.Manifests) != 1 || index.Manifests[0].Annotations[imageNameAnnotation] == "" {
			return "", errors.Join(fmt.Errorf("%s is not the archive of one named image", archive), err)
		}
		return index.Manifests[0].Annotations[imageNameAnnotation], nil
	}
}

const imageNameAnnotation = "io.containerd.image.name"

// kermosImage returns NAME if the image is REPOSITORY/NAME:TAG.
func kermosImage(image, repository string) (name string, ours bool) {
	rest, ours := strings.CutPrefix(image, repository+"/")
	name, _, _ = strings.Cut(rest, ":")
	return name, ours && !strings.Contains(rest, "/")
}

// offeredImage is the release's image, as a cluster that takes them from repository names it.
func (r release) offeredImage(name, repository string) (string, error) {
	image, err := r.image(name)
	return repository + "/" + path.Base(image), err
}

var versionPattern = regexp.MustCompile(`v?\d+\.\d+\.\d+\S*`)

func versionOf(ctx context.Context, program string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	output, err := exec.CommandContext(ctx, program, "--version").Output()
	if err != nil {
		return "", fmt.Errorf("asking %s for its version: %w", program, err)
	}
	version := versionPattern.Find(output)
	if version == nil {
		return "", fmt.Errorf("%s --version names none", program)
	}
	return string(version), nil
}
