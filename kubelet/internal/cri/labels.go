package cri

import (
	"encoding/json"
	"hash/fnv"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/dump"
)

// Labels on sandboxes and containers. crictl, log shippers and upstream's kubelet read them.
const (
	LabelPodName       = "io.kubernetes.pod.name"
	LabelPodNamespace  = "io.kubernetes.pod.namespace"
	LabelPodUID        = "io.kubernetes.pod.uid"
	LabelContainerName = "io.kubernetes.container.name"
)

// Annotations on containers. They hold what is needed to stop and describe a container whose pod
// is no longer known.
const (
	AnnotationHash          = "io.kubernetes.container.hash"
	AnnotationRestarts      = "io.kubernetes.container.restartCount"
	AnnotationMessagePath   = "io.kubernetes.container.terminationMessagePath"
	AnnotationMessagePolicy = "io.kubernetes.container.terminationMessagePolicy"
	AnnotationPreStop       = "io.kubernetes.container.preStopHandler"
	AnnotationPorts         = "io.kubernetes.container.ports"
	AnnotationGracePeriod   = "io.kubernetes.pod.terminationGracePeriod"
	// AnnotationCrashes counts the short runs that came straight before this one, so that
	// back-off outlives the kubelet.
	AnnotationCrashes = "kermo.dev/crashes"
)

// Annotations on pods, and so on sandboxes, that say where a pod came from.
const (
	AnnotationSource     = "kubernetes.io/config.source"
	AnnotationConfigHash = "kubernetes.io/config.hash"

	SourceFile = "file"
	SourceAPI  = "api"
)

// Hash says whether a running container still matches its specification. It covers only the name
// and the image, so a new default restarts nothing, and it equals upstream's bit for bit.
func Hash(c *corev1.Container) string {
	identity, _ := json.Marshal(map[string]string{"name": c.Name, "image": c.Image}) // strings always encode
	h := fnv.New32a()
	h.Write([]byte(dump.ForHash(identity)))
	return strconv.FormatUint(uint64(h.Sum32()), 16)
}
