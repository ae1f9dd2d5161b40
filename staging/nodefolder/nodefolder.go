// Package nodefolder is what the controller-manager and the kubelet agree on about volumes that are
// folders on a node. A node may not list volumes, so the two talk through annotations on its Node: the
// controller sets one to Unwanted, the kubelet removes the folder and answers Removed.
package nodefolder

import (
	"iter"
	"regexp"
	"strings"
)

const (
	// Provisioner is the name by which a StorageClass asks for such volumes.
	Provisioner = "kermo.dev/node-folder"
	// Root holds a node's folders, each named as its volume.
	Root = "/var/lib/kermo/volumes"

	// Unwanted and Removed are the values of a volume's annotation.
	Unwanted, Removed = "unwanted", "removed"

	annotationPrefix = "node-folder.kermo.dev/"
)

var volumeName = regexp.MustCompile(`^pvc-[0-9a-z-]+$`)

// Path is a volume's folder.
func Path(volume string) string { return Root + "/" + volume }

// Annotation is the key under which a Node carries the fate of a volume's folder.
func Annotation(volume string) string { return annotationPrefix + volume }

// Fates yields the volumes that a Node's annotations name, each with its value.
func Fates(annotations map[string]string) iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		for key, fate := range annotations {
			if volume, ours := strings.CutPrefix(key, annotationPrefix); ours && volumeName.MatchString(volume) && !yield(volume, fate) {
				return
			}
		}
	}
}
