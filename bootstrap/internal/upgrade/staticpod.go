package upgrade

import (
	"context"
	"fmt"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/bootstrap/internal/cri"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/probe"
	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/staging/configfile"
)

// A staticPod's versions are images. Nothing else in its manifest is touched, so an operator's edits stay.
type staticPod struct {
	*Host
	name, image string
	installed   time.Time
}

func readManifest(name string) (*corev1.Pod, error) { return readPod(layout.Manifest(name)) }

func readPod(path string) (*corev1.Pod, error) {
	var pod corev1.Pod
	if _, err := configfile.Load(path, &pod); err != nil {
		return nil, err
	}
	if len(pod.Spec.Containers) == 0 {
		return nil, fmt.Errorf("%s has no container", path)
	}
	return &pod, nil
}

func (s *staticPod) versions(context.Context) (installed, offered string, err error) {
	pod, err := readManifest(s.name)
	if err != nil {
		return "", "", err
	}
	offered, err = s.release.offeredImage(s.image, s.repository)
	return pod.Spec.Containers[0].Image, offered, err
}

// keep has only to make sure that the change can be made and judged: the old image stays with the runtime.
func (s *staticPod) keep(_ context.Context, _, offered string) error {
	pod, _, err := edited(layout.Manifest(s.name), offered)
	if err == nil {
		_, err = probe.URL(pod)
	}
	return err
}

// edited returns the pod of a manifest, and the manifest's text with another image for the first container.
func edited(path, image string) (*corev1.Pod, []byte, error) {
	pod, err := readPod(path)
	if err != nil {
		return nil, nil, err
	}
	text, err := configfile.ReadText(path)
	if err != nil {
		return nil, nil, err
	}
	want := pod.DeepCopy()
	want.Spec.Containers[0].Image = image
	// The old image may stand in other containers too, so only reading the result tells which place is the right one.
	for _, candidate := range withImage(text, pod.Spec.Containers[0].Image, image) {
		var got corev1.Pod
		if docs, err := configfile.Parse(path, candidate); err == nil && len(docs) == 1 {
			if _, err := docs[0].Decode(&got); err == nil && reflect.DeepEqual(&got, want) {
				return pod, candidate, nil
			}
		}
	}
	doc, err := configfile.ReadOne(path)
	if err != nil {
		return nil, nil, err
	}
	return nil, nil, doc.Problem("spec.containers[0].image", "kermoadm cannot change this and nothing else; write it as `image: %s`, and let no alias share it", pod.Spec.Containers[0].Image)
}

// withImage edits YAML or JSON as text, which keeps its comments and its order. It returns one text for each place of the old image.
func withImage(text []byte, old, image string) (candidates [][]byte) {
	for _, at := range regexp.MustCompile(regexp.QuoteMeta(old)).FindAllIndex(text, -1) {
		candidates = append(candidates, slices.Concat(text[:at[0]], []byte(image), text[at[1]:]))
	}
	return candidates
}

func (s *staticPod) install(_ context.Context, image string) error {
	_, text, err := edited(layout.Manifest(s.name), image)
	if err != nil {
		return err
	}
	s.installed = time.Now()
	return files.Write(layout.Manifest(s.name), text, 0o600)
}

// await asks the runtime, since the API may be the very thing that is away.
func (s *staticPod) await(ctx context.Context, image string) error {
	pod, err := readManifest(s.name)
	if err != nil {
		return err
	}
	url, err := probe.URL(pod)
	if err != nil {
		return err
	}
	ended := map[string]bool{}
	return s.gate.pass(ctx, func(ctx context.Context) (string, error) {
		containers, err := cri.Containers(ctx, s.socket, pod.Namespace, pod.Spec.Containers[0].Name)
		if err != nil {
			return "", err
		}
		var running string
		for _, container := range containers {
			switch {
			case container.GetImage().GetUserSpecifiedImage() != image:
				if container.State == runtimeapi.ContainerState_CONTAINER_RUNNING {
					return "", fmt.Errorf("%s still runs", container.GetImage().GetUserSpecifiedImage())
				}
			case container.State == runtimeapi.ContainerState_CONTAINER_RUNNING:
				running = container.Id
			case container.State == runtimeapi.ContainerState_CONTAINER_EXITED && container.CreatedAt > s.installed.UnixNano():
				if ended[container.Id] = true; len(ended) >= crashLimit {
					return "", retry.Final(fmt.Errorf("it keeps ending. Its log says:\n%s", files.Tail(logOf(container), 8)))
				}
			}
		}
		if running == "" {
			return "", fmt.Errorf("no container of %s runs; the kubelet's log says why", image)
		}
		return running, probe.Get(ctx, url)
	})
}

func logOf(container *runtimeapi.Container) string {
	const prefix = "io.kubernetes.pod."
	pod := container.Labels[prefix+"namespace"] + "_" + container.Labels[prefix+"name"] + "_" + container.Labels[prefix+"uid"]
	return filepath.Join(layout.PodLogs, pod, container.GetMetadata().GetName(), fmt.Sprint(container.GetMetadata().GetAttempt(), ".log"))
}
