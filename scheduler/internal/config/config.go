// Package config turns a KubeSchedulerConfiguration into profiles and settings. Whatever it cannot
// follow is a warning or an error that gives the file, the line and the field.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	configv1 "k8s.io/kube-scheduler/config/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/scheduler/internal/core"
	"kermo.dev/scheduler/internal/place"
	"kermo.dev/staging/configfile"
	"kermo.dev/staging/leader"
)

const (
	apiVersion = "kubescheduler.config.k8s.io/v1"
	kind       = "KubeSchedulerConfiguration"
)

// Config is all that the file can set.
type Config struct {
	Profiles []*place.Profile
	// VolumeTimeouts says, by profile, how long a pod waits for its claims to be bound.
	VolumeTimeouts map[string]time.Duration
	Timing         core.Timing
	Leader         leader.Options
	Kubeconfig     string
	QPS            float32 // 0 for no limit
	Burst          int
	Profiling      bool
}

// Default returns the configuration of a scheduler without a file.
func Default() *Config {
	l := loader{doc: &configfile.Document{}}
	return l.config(&configv1.KubeSchedulerConfiguration{})
}

// Load reads a configuration file.
func Load(path string) (config *Config, warnings []error, err error) {
	doc, err := configfile.ReadOne(path)
	if err != nil {
		return nil, nil, err
	}
	if doc.APIVersion != apiVersion || doc.Kind != kind {
		return nil, nil, doc.Problem("apiVersion", "found %q of kind %q, but the file must be %s of kind %s", doc.APIVersion, doc.Kind, apiVersion, kind)
	}
	var file configv1.KubeSchedulerConfiguration
	l := loader{doc: doc}
	if l.errors, err = doc.Decode(&file); err != nil { // as upstream, it takes no unknown or repeated field
		return nil, nil, err
	}
	config = l.config(&file)
	return config, l.warnings, errors.Join(l.errors...)
}

// A loader collects all complaints, so that one run shows them all.
type loader struct {
	doc              *configfile.Document
	errors, warnings []error
}

func (l *loader) refuse(field, format string, args ...any) {
	l.errors = append(l.errors, l.doc.Problem(field, format, args...))
}

func (l *loader) warn(field, why string) {
	l.warnings = append(l.warnings, l.doc.Problem(field, "has no effect: %s", why))
}

func (l *loader) within(field string, value, least, most int64) {
	if value < least || value > most {
		l.refuse(field, "%d is not between %d and %d", value, least, most)
	}
}

const maxSeconds = 365 * 24 * 3600

func (l *loader) config(file *configv1.KubeSchedulerConfiguration) *Config {
	initial, longest := ptr.Deref(file.PodInitialBackoffSeconds, 1), ptr.Deref(file.PodMaxBackoffSeconds, 10)
	l.within("podInitialBackoffSeconds", initial, 1, maxSeconds)
	l.within("podMaxBackoffSeconds", longest, initial, maxSeconds)
	l.within("clientConnection.burst", int64(file.ClientConnection.Burst), 0, 1<<31)
	c := &Config{
		VolumeTimeouts: map[string]time.Duration{},
		Timing:         core.Timing{InitialBackoff: time.Duration(initial) * time.Second, MaxBackoff: time.Duration(longest) * time.Second, MaxWait: 5 * time.Minute},
		Leader:         l.election(file),
		Kubeconfig:     file.ClientConnection.Kubeconfig,
		QPS:            file.ClientConnection.QPS,
		Burst:          cmp.Or(int(file.ClientConnection.Burst), 100),
		Profiling:      ptr.Deref(file.EnableProfiling, true),
	}
	l.unsupported(file)
	if len(file.Profiles) == 0 {
		file.Profiles = []configv1.KubeSchedulerProfile{{}}
	}
	for i, spec := range file.Profiles {
		at := fmt.Sprintf("profiles[%d]", i)
		if spec.SchedulerName == nil && len(file.Profiles) == 1 {
			spec.SchedulerName = new(corev1.DefaultSchedulerName)
		}
		p := &place.Profile{Name: ptr.Deref(spec.SchedulerName, "")}
		if p.Name == "" {
			l.refuse(at+".schedulerName", "each of several profiles needs a name")
		} else if slices.ContainsFunc(c.Profiles, func(other *place.Profile) bool { return other.Name == p.Name }) {
			l.refuse(at+".schedulerName", "another profile is also named %q", p.Name)
		}
		l.percentage(at+".percentageOfNodesToScore", spec.PercentageOfNodesToScore)
		l.plugins(at+".plugins", cmp.Or(spec.Plugins, &configv1.Plugins{}), p)
		c.VolumeTimeouts[p.Name] = l.arguments(at+".pluginConfig", spec.PluginConfig, p)
		c.Profiles = append(c.Profiles, p)
	}
	return c
}

func (l *loader) election(file *configv1.KubeSchedulerConfiguration) leader.Options {
	set, standard := file.LeaderElection, leader.Defaults(configv1.SchedulerDefaultLockObjectName)
	o := leader.Options{
		Enabled:       ptr.Deref(set.LeaderElect, true),
		LeaseDuration: cmp.Or(set.LeaseDuration.Duration, standard.LeaseDuration),
		RenewDeadline: cmp.Or(set.RenewDeadline.Duration, standard.RenewDeadline),
		RetryPeriod:   cmp.Or(set.RetryPeriod.Duration, standard.RetryPeriod),
		ResourceLock:  cmp.Or(set.ResourceLock, standard.ResourceLock),
		Namespace:     cmp.Or(set.ResourceNamespace, standard.Namespace),
		Name:          cmp.Or(set.ResourceName, standard.Name),
	}
	if err := o.Validate(); err != nil {
		l.refuse("leaderElection", "%v", err)
	}
	return o
}

func (l *loader) unsupported(file *configv1.KubeSchedulerConfiguration) {
	if len(file.Extenders) > 0 {
		l.refuse("extenders", "extenders are not supported, and without them pods could go where they forbid")
	}
	if file.Parallelism != nil {
		l.within("parallelism", int64(*file.Parallelism), 1, 1<<31)
		l.warn("parallelism", "one thread makes all decisions")
	}
	if ptr.Deref(file.EnableContentionProfiling, false) {
		l.warn("enableContentionProfiling", "no profile of lock contention is kept")
	}
	const protobuf = "application/vnd.kubernetes.protobuf"
	if cmp.Or(file.ClientConnection.ContentType, protobuf) != protobuf {
		l.warn("clientConnection.contentType", "the scheduler speaks protobuf")
	}
	if file.ClientConnection.AcceptContentTypes != "" {
		l.warn("clientConnection.acceptContentTypes", "the scheduler accepts protobuf and JSON")
	}
	if l.doc.Has("delayCacheUntilActive") && !file.DelayCacheUntilActive {
		l.warn("delayCacheUntilActive", "the cluster is always read afresh on becoming the leader")
	}
	l.percentage("percentageOfNodesToScore", file.PercentageOfNodesToScore)
}

func (l *loader) percentage(field string, value *int32) {
	percent := int64(ptr.Deref(value, 0))
	l.within(field, percent, 0, 100)
	if percent != 0 && percent != 100 {
		l.warn(field, "every node is considered")
	}
}
