package upgrade

import (
	"context"
	"fmt"
	"path/filepath"
	"regexp"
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

func readManifest(name string) (*corev1.Pod, error) {
	var pod corev1.Pod
	if _, err := configfile.Load(layout.Manifest(name), &pod); err != nil {
		return nil, err
	}
	if len(pod.Spec.Containers) == 0 {
		return nil, fmt.Errorf("%s has no container", layout.Manifest(name))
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
	pod, _, err := s.edited(offered)
	if err == nil {
		_, err = probe.URL(pod)
	}
	return err
}

func (s *staticPod) edited(image string) (*corev1.Pod, []byte, error) {
	pod, err := readManifest(s.name)
	if err != nil {
		return nil, nil, err
	}
	text, err := configfile.ReadText(layout.Manifest(s.name))
	if err != nil {
		return nil, nil, err
	}
	if text, err = withImage(text, pod.Spec.Containers[0].Image, image); err != nil {
		err = fmt.Errorf("%s: %w", layout.Manifest(s.name), err)
	}
	return pod, text, err
}

// withImage edits YAML or JSON as text, which keeps its comments and its order.
func withImage(text []byte, old, image string) ([]byte, error) {
	field := regexp.MustCompile(`(?m)^([^#\n]*\bimage["']?: *["']?)` + regexp.QuoteMeta(old) + `(["',}\s]|$)`)
	if found := len(field.FindAll(text, -1)); found != 1 {
		return nil, fmt.Errorf("%d lines say `image: %s`, and kermoadm can change only exactly one", found, old)
	}
	return field.ReplaceAll(text, []byte("${1}"+image+"${2}")), nil
}

func (s *staticPod) install(_ context.Context, image string) error {
	_, text, err := s.edited(image)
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
