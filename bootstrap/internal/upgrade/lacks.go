package upgrade

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/staging/configfile"
	"kermo.dev/staging/kube"
)

// lacking lists what the cluster uses and Kermo's daemon would not give it. What the daemon refuses
// only as it starts, such as a line of a configuration file, is left to the gate.
func (h *Host) lacking(ctx context.Context, daemon string) (found []string, err error) {
	looks := map[string][]func(context.Context, string) ([]string, error){
		"apiserver":          {h.refusedFlags, h.unservedAPIs},
		"controller-manager": {h.refusedFlags, h.unfitPods, h.inTreeVolumes},
		"scheduler":          {h.refusedFlags, h.unfitPods},
		"kubelet":            {h.refusedFlags, h.unfitPods, h.inTreeVolumes, kubeletPolicies},
		"proxy":              {h.refusedFlags},
	}[daemon]
	for _, look := range looks {
		more, err := look(ctx, daemon)
		if err != nil {
			return nil, fmt.Errorf("looking for what Kermo lacks: %w", err)
		}
		found = append(found, more...)
	}
	return found, nil
}

func (h *Host) commandOf(ctx context.Context, daemon string) ([]string, error) {
	switch daemon {
	case "kubelet":
		pid, err := h.supervisor.Process(ctx, upstreamKubelet)
		if err != nil || pid == 0 {
			return nil, errors.Join(errors.New("kubelet.service is not running"), err)
		}
		line, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		return strings.Split(strings.TrimSuffix(string(line), "\x00"), "\x00"), err
	case "proxy":
		w, err := (&addon{Host: h, name: "kube-proxy", daemonSet: true}).read(ctx)
		if err != nil {
			return nil, err
		}
		return slices.Concat(w.pod.Containers[0].Command, w.pod.Containers[0].Args), nil
	}
	pod, err := readManifest("kube-" + daemon)
	if err != nil {
		return nil, err
	}
	return slices.Concat(pod.Spec.Containers[0].Command, pod.Spec.Containers[0].Args), nil
}

// refusedFlags asks Kermo's daemon itself. Its warnings are passed on.
func (h *Host) refusedFlags(ctx context.Context, daemon string) ([]string, error) {
	command, err := h.commandOf(ctx, daemon)
	if err != nil || len(command) == 0 {
		return nil, err
	}
	output, err := exec.CommandContext(ctx, h.release.path("kermo-"+daemon), append([]string{"--check-flags"}, command[1:]...)...).CombinedOutput()
	said := strings.TrimSpace(string(output))
	if _, refused := errors.AsType[*exec.ExitError](err); refused {
		return []string{said[strings.LastIndex(said, "\n")+1:]}, nil
	} else if said != "" {
		h.say("%s", said)
	}
	return nil, err
}

var prerelease = regexp.MustCompile(`^v\d+(alpha|beta)`)

// The apiserver registers each of its built-in APIs, with this label, as it starts.
func (h *Host) unservedAPIs(ctx context.Context, _ string) (found []string, err error) {
	services, _, err := kube.At[unstructured.Unstructured](h.conn, schema.GroupVersionResource{Group: "apiregistration.k8s.io", Version: "v1", Resource: "apiservices"}).
		List(ctx, metav1.ListOptions{LabelSelector: "kube-aggregator.kubernetes.io/automanaged=onstart"})
	for _, service := range services {
		if prerelease.MatchString(service.GetName()) {
			found = append(found, "the API "+service.GetName())
		}
	}
	return found, err
}

func (h *Host) unfitPods(ctx context.Context, daemon string) (found []string, err error) {
	selector := "status.phase!=Succeeded,status.phase!=Failed"
	if daemon == "kubelet" {
		selector += ",spec.nodeName=" + h.node
	}
	pods, _, err := kube.For[corev1.Pod](h.conn).List(ctx, metav1.ListOptions{FieldSelector: selector})
	for _, pod := range pods {
		if features := unsupported(pod.Spec, daemon); len(features) > 0 {
			found = append(found, fmt.Sprintf("the pod %s/%s: %s", pod.Namespace, pod.Name, strings.Join(features, ", ")))
		}
	}
	return found, err
}

func unsupported(pod corev1.PodSpec, daemon string) (features []string) {
	note := func(used bool, feature string) {
		if used && !slices.Contains(features, feature) {
			features = append(features, feature)
		}
	}
	if note(len(pod.ResourceClaims) > 0, "resourceClaims"); daemon != "kubelet" {
		return features
	}
	note(pod.HostUsers != nil && !*pod.HostUsers, "hostUsers: false")
	for _, container := range slices.Concat(pod.InitContainers, pod.Containers) {
		note(len(container.VolumeDevices) > 0, "volumeDevices")
		for name := range container.Resources.Limits {
			note(strings.HasPrefix(string(name), corev1.ResourceHugePagesPrefix), "huge pages")
		}
	}
	for _, volume := range pod.Volumes {
		kind := sourceKind(volume.VolumeSource)
		note(!slices.Contains([]string{"emptyDir", "hostPath", "configMap", "secret", "downwardAPI", "projected", "csi", "persistentVolumeClaim", "ephemeral"}, kind), "a volume of the kind "+kind)
	}
	return features
}

// sourceKind returns the name of the one field that is set.
func sourceKind[T corev1.VolumeSource | corev1.PersistentVolumeSource](source T) string {
	var fields map[string]json.RawMessage
	data, _ := json.Marshal(source) // API types always encode, and to an object
	_ = json.Unmarshal(data, &fields)
	for name := range fields {
		return name
	}
	return "emptyDir"
}

// A worker's credentials cannot list volumes, so it reads those of its pods' claims.
func (h *Host) inTreeVolumes(ctx context.Context, daemon string) (found []string, err error) {
	var volumes []*corev1.PersistentVolume
	supported := []string{"csi", "hostPath", "local"}
	if daemon == "kubelet" {
		volumes, err = h.volumesInUse(ctx)
	} else {
		supported = append(supported, "nfs") // it is never attached
		volumes, _, err = kube.For[corev1.PersistentVolume](h.conn).List(ctx, metav1.ListOptions{})
	}
	for _, volume := range volumes {
		if kind := sourceKind(volume.Spec.PersistentVolumeSource); !slices.Contains(supported, kind) {
			found = append(found, fmt.Sprintf("the PersistentVolume %s: the kind %s", volume.Name, kind))
		}
	}
	return found, err
}

func (h *Host) volumesInUse(ctx context.Context) (volumes []*corev1.PersistentVolume, err error) {
	pods, _, err := kube.For[corev1.Pod](h.conn).List(ctx, metav1.ListOptions{FieldSelector: "status.phase=Running,spec.nodeName=" + h.node})
	for _, pod := range pods {
		for _, volume := range pod.Spec.Volumes {
			if volume.PersistentVolumeClaim == nil {
				continue
			}
			claim, err := kube.For[corev1.PersistentVolumeClaim](h.conn).In(pod.Namespace).Get(ctx, volume.PersistentVolumeClaim.ClaimName)
			if err != nil {
				return nil, err
			}
			bound, err := kube.For[corev1.PersistentVolume](h.conn).Get(ctx, claim.Spec.VolumeName)
			if err != nil {
				return nil, err
			}
			volumes = append(volumes, bound)
		}
	}
	return volumes, err
}

// Kermo's kubelet would only warn of these, and pods would lose the CPUs and memory that they were pinned to.
func kubeletPolicies(context.Context, string) (found []string, err error) {
	var settings map[string]json.RawMessage
	_, err = configfile.Load(layout.KubeletConfig, &settings)
	for _, name := range []string{"cpuManagerPolicy", "memoryManagerPolicy", "topologyManagerPolicy"} {
		if value := strings.Trim(string(settings[name]), `"`); value != "" && !strings.EqualFold(value, "none") {
			found = append(found, fmt.Sprintf("%s: %s in %s", name, value, layout.KubeletConfig))
		}
	}
	return found, err
}
