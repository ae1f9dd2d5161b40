package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"kermo.dev/scheduler/internal/config"
	"kermo.dev/staging/daemon"
	"kermo.dev/staging/serve"
)

var unsupportedFlags = append([]daemon.Unsupported{{
	Flags:  []string{"kube-api-content-type"},
	Reason: "the scheduler speaks protobuf", Harmless: []string{"application/vnd.kubernetes.protobuf"},
}, {
	Flags:  []string{"write-config-to"},
	Reason: "the scheduler would run instead of writing a file and exiting", Refuse: true, Harmless: []string{""},
}}, serve.UnsupportedFlags...)

// featureGates are upstream's gates that bear on scheduling, in the state that Kermo behaves by.
var featureGates = map[string]bool{
	"InPlacePodVerticalScaling": true, "PodLevelResources": true, "SidecarContainers": true,
	"MatchLabelKeysInPodTopologySpread": true, "NodeInclusionPolicyInPodTopologySpread": true,
	"SchedulerQueueingHints": true, "SchedulerAsyncPreemption": true, "SchedulerPopFromBackoffQ": true,
	"DynamicResourceAllocation": false, "StorageCapacityScoring": false,
}

type options struct {
	flags      *pflag.FlagSet
	fromFlags  *config.Config
	serving    serve.Options
	configFile string
	master     string
}

func newOptions() *options {
	return &options{fromFlags: config.Default(), serving: serve.Defaults(10259)}
}

func (o *options) addFlags(fs *pflag.FlagSet) {
	o.flags = fs
	c := o.fromFlags
	fs.StringVar(&o.configFile, "config", "", "a KubeSchedulerConfiguration file")
	fs.StringVar(&o.master, "master", "", "address of the API server, in place of the kubeconfig's")
	fs.StringVar(&c.Kubeconfig, "kubeconfig", "", "kubeconfig with which to reach the API server")
	fs.Float32Var(&c.QPS, "kube-api-qps", 0, "most requests a second to the API server; 0 for no limit")
	fs.IntVar(&c.Burst, "kube-api-burst", c.Burst, "requests that may exceed --kube-api-qps in a burst")
	fs.DurationVar(&c.Timing.MaxWait, "pod-max-in-unschedulable-pods-duration", c.Timing.MaxWait, "how long a pod that fits nowhere waits before it is tried again for no reason")
	c.Leader.AddFlags(fs)
	o.serving.AddFlags(fs)
}

// load joins the flags and the file as upstream does: the file decides, except that leader election
// flags override it.
func (o *options) load(log *zap.Logger) (*config.Config, error) {
	if o.fromFlags.Timing.MaxWait <= 0 {
		return nil, errors.New("--pod-max-in-unschedulable-pods-duration must be positive")
	}
	if o.configFile == "" {
		o.fromFlags.Profiling = o.serving.Profiling
		return o.fromFlags, o.fromFlags.Leader.Validate()
	}
	cfg, warnings, err := config.Load(o.configFile)
	if err != nil {
		return nil, err
	}
	for _, warning := range warnings {
		log.Warn(warning.Error())
	}
	cfg.Timing.MaxWait = o.fromFlags.Timing.MaxWait
	cfg.Profiling = cfg.Profiling && o.serving.Profiling
	election := pflag.NewFlagSet("", pflag.ContinueOnError)
	cfg.Leader.AddFlags(election)
	o.flags.Visit(func(f *pflag.Flag) {
		switch {
		case election.Lookup(f.Name) != nil:
			err = errors.Join(err, election.Set(f.Name, f.Value.String()))
		case f.Name == "kubeconfig" && (cfg.Kubeconfig == "" || cfg.Kubeconfig == o.fromFlags.Kubeconfig):
			cfg.Kubeconfig = o.fromFlags.Kubeconfig
		case f.Name == "kubeconfig", f.Name == "kube-api-qps", f.Name == "kube-api-burst":
			log.Warn(fmt.Sprintf("--%s has no effect: with --config, clientConnection.%s decides", f.Name, strings.TrimPrefix(f.Name, "kube-api-")))
		}
	})
	return cfg, errors.Join(err, cfg.Leader.Validate())
}
