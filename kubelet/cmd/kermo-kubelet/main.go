// Command kermo-kubelet runs the pods of one node.
package main

import (
	"context"

	"go.uber.org/zap"

	"kermo.dev/kubelet/internal/agent"
	"kermo.dev/kubelet/internal/config"
	"kermo.dev/staging/daemon"
)

// gates are the feature gates that operators commonly set, with the state that they have here.
var gates = map[string]bool{
	"ContainerCheckpoint": false, "DynamicResourceAllocation": false, "GracefulNodeShutdown": true, "ImageVolume": false,
	"InPlacePodVerticalScaling": true, "KubeletCrashLoopBackOffMax": true, "KubeletFineGrainedAuthz": true, "PodLevelResources": true,
	"RotateKubeletServerCertificate": true, "SidecarContainers": true, "UserNamespacesSupport": false,
}

func main() {
	var c config.Config
	daemon.Main(daemon.Program{
		Name:        "kermo-kubelet",
		Summary:     "kermo-kubelet runs the pods of one node on a CRI runtime, and reports on them and on the node.",
		Flags:       c.AddFlags,
		Unsupported: config.UnsupportedFlags,
		Gates:       gates,
		Run: func(ctx context.Context, log *zap.Logger) error {
			warnings, err := c.Load()
			for _, warning := range warnings {
				log.Warn("configuration", zap.Error(warning))
			}
			if err != nil {
				return err
			}
			daemon.CheckGates(log, c.FeatureGates, gates)
			if v := int(c.Logging.Verbosity); v > 0 {
				if err := daemon.SetVerbosity(v); err != nil {
					return err
				}
			}
			return agent.Run(ctx, log, &c)
		},
	})
}
