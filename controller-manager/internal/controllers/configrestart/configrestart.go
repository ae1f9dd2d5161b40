// Package configrestart rolls a workload that asks for it when the content of a ConfigMap or Secret that it uses changes.
//
// The workload remembers a digest of each source in an annotation, so a change is noticed even if it
// happens while no controller runs. Opting in, naming a new source, rewriting a source with the same content
// and deleting one all roll nothing.
package configrestart

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

const (
	optIn = "kermo.dev/restart-on-config-change"
	// changedAt is set on the pod template, and is what makes the workload roll.
	changedAt = "kermo.dev/config-changed-at"
	absent    = "absent"
)

// record is the value of the annotation workload.ConfigDigests.
type record struct {
	Version int `json:"version"`
	// Key identifies the key of the digests. Under another one they cannot be compared, and are taken anew.
	Key     string            `json:"key"`
	Sources map[string]string `json:"sources"`
}

type controller struct {
	sources map[string]*cache.Store // by kind
	key     []byte
}

// Setup makes c the controller of restarts. The key goes into every digest, so that one who may read a
// workload cannot test guesses of its Secrets.
func Setup(c *loop.Controller, key []byte) {
	ctl := controller{map[string]*cache.Store{"ConfigMap": loop.Read[*corev1.ConfigMap](c).Store, "Secret": loop.Read[*corev1.Secret](c).Store}, key}
	watch[*appsv1.Deployment](c, ctl)
	watch[*appsv1.StatefulSet](c, ctl)
	watch[*appsv1.DaemonSet](c, ctl)
	c.Plan = func(p *loop.Plan, key api.Ref) {
		if obj := c.Caches().Store(key.Resource.GroupResource()).Get(key.Namespace, key.Name); obj != nil && obj.GetDeletionTimestamp() == nil {
			ctl.plan(p, obj)
		}
	}
}

func watch[T api.Object](c *loop.Controller, ctl controller) {
	workloads := loop.Read[T](c)
	workloads.OnEither(func(obj T) {
		if optedIn(obj) || obj.GetAnnotations()[workload.ConfigDigests] != "" {
			c.Enqueue(api.RefOf(obj))
		}
	})
	users := workloads.Index("config", func(obj T) (terms []string) {
		if optedIn(obj) {
			for _, source := range sourcesOf(&templateOf(obj).Spec) {
				terms = append(terms, obj.GetNamespace()+"/"+source)
			}
		}
		return terms
	})
	for kind, store := range ctl.sources {
		cache.Of[api.Object]{Store: store}.OnEither(func(source api.Object) {
			loop.EnqueueAll(c, users.Get(source.GetNamespace()+"/"+kind+"/"+source.GetName()))
		})
	}
}

func optedIn(obj api.Object) bool { return obj.GetAnnotations()[optIn] == "true" }

func templateOf(obj api.Object) *corev1.PodTemplateSpec {
	switch obj := obj.(type) {
	case *appsv1.Deployment:
		return &obj.Spec.Template
	case *appsv1.StatefulSet:
		return &obj.Spec.Template
	}
	return &obj.(*appsv1.DaemonSet).Spec.Template
}

func (c controller) digest(content []byte) string {
	mac := hmac.New(sha256.New, c.key)
	mac.Write(content)
	return hex.EncodeToString(mac.Sum(nil)[:8])
}

func (c controller) plan(p *loop.Plan, obj api.Object) {
	if p.Refused != nil && apierrors.IsForbidden(p.Refused.Err) {
		p.Fail(errors.New(optIn + " has no effect without the ClusterRole kermo:controller:config-restart-controller"))
	}
	next := obj.DeepCopyObject().(api.Object)
	if !optedIn(obj) {
		delete(next.GetAnnotations(), workload.ConfigDigests)
		p.Patch(obj, next)
		return
	}
	var was record
	now := record{Version: 1, Key: c.digest(nil), Sources: map[string]string{}}
	if err := json.Unmarshal([]byte(obj.GetAnnotations()[workload.ConfigDigests]), &was); err != nil || was.Version != now.Version || was.Key != now.Key {
		was = record{}
	}
	var changed []string
	for _, source := range sourcesOf(&templateOf(obj).Spec) {
		kind, name, _ := strings.Cut(source, "/")
		store, old := c.sources[kind], was.Sources[source]
		content := store.Get(obj.GetNamespace(), name)
		if old == "" { // a first digest from a stale cache would later read as a change
			live, ok := p.Lookup(api.Ref{Resource: store.Resource, Namespace: obj.GetNamespace(), Name: name})
			if !ok || (live == nil) != (content == nil) || live != nil && live.ResourceVersion != content.GetResourceVersion() {
				return
			}
		}
		now.Sources[source] = cmp.Or(old, absent)
		if content != nil {
			now.Sources[source] = c.digest(cache.Digest(content))
		}
		if old != "" && old != absent && old != now.Sources[source] {
			changed = append(changed, source)
		}
	}
	encoded, err := json.Marshal(now)
	if err != nil {
		p.Fail(err)
		return
	}
	next.GetAnnotations()[workload.ConfigDigests] = string(encoded)
	if len(changed) > 0 {
		metav1.SetMetaDataAnnotation(&templateOf(next).ObjectMeta, changedAt, p.Now.UTC().Format(time.RFC3339Nano))
		p.Note("ConfigChanged", "Rolling, because %s changed", strings.Join(changed, " and "))
	}
	p.Patch(obj, next)
}

// sourcesOf returns what a pod reads through volumes and its environment, as "ConfigMap/NAME" and "Secret/NAME".
func sourcesOf(spec *corev1.PodSpec) (sources []string) {
	configMap := func(name string) { sources = append(sources, "ConfigMap/"+name) }
	secret := func(name string) { sources = append(sources, "Secret/"+name) }
	for _, volume := range spec.Volumes {
		switch {
		case volume.ConfigMap != nil:
			configMap(volume.ConfigMap.Name)
		case volume.Secret != nil:
			secret(volume.Secret.SecretName)
		case volume.Projected != nil:
			for _, part := range volume.Projected.Sources {
				if part.ConfigMap != nil {
					configMap(part.ConfigMap.Name)
				} else if part.Secret != nil {
					secret(part.Secret.Name)
				}
			}
		}
	}
	for _, container := range slices.Concat(spec.InitContainers, spec.Containers) {
		for _, from := range container.EnvFrom {
			if from.ConfigMapRef != nil {
				configMap(from.ConfigMapRef.Name)
			} else if from.SecretRef != nil {
				secret(from.SecretRef.Name)
			}
		}
		for _, env := range container.Env {
			if from := env.ValueFrom; from != nil && from.ConfigMapKeyRef != nil {
				configMap(from.ConfigMapKeyRef.Name)
			} else if from != nil && from.SecretKeyRef != nil {
				secret(from.SecretKeyRef.Name)
			}
		}
	}
	slices.Sort(sources)
	return slices.Compact(sources)
}
