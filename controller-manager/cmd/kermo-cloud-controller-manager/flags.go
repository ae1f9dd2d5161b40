package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"kermo.dev/controller-manager/internal/controllers/cloudnode"
	"kermo.dev/staging/daemon"
	"kermo.dev/staging/leader"
	"kermo.dev/staging/serve"
)

type options struct {
	kubeconfig, master string
	serving            serve.Options
	election           leader.Options

	provider, providerFile string
	controllers            []string
	nodePeriods            cloudnode.Periods
	nodeWorkers            int
	routes                 bool
	routePeriod            time.Duration
}

func (o *options) addFlags(fs *pflag.FlagSet) {
	o.serving, o.election = serve.Defaults(10258), leader.Defaults("cloud-controller-manager")
	o.serving.AddFlags(fs)
	o.election.AddFlags(fs)
	fs.StringVar(&o.kubeconfig, "kubeconfig", "", "Kubeconfig with this daemon's identity. Without it, the pod's service account is used.")
	fs.StringVar(&o.master, "master", "", "Address of the apiserver, in place of the kubeconfig's.")
	fs.StringVar(&o.provider, "cloud-provider", "baremetal", "Where the machines stand: "+providerNames()+".")
	fs.StringVar(&o.providerFile, "cloud-config", "", "The provider's configuration file.")
	fs.StringSliceVar(&o.controllers, "controllers", []string{"*"},
		"Controllers to run: NAME turns one on, -NAME turns it off, and * stands for all of cloud-node, node-route and service-lb.")
	fs.DurationVar(&o.nodePeriods.Ready, "node-status-update-frequency", 5*time.Minute, "How often a Ready node's addresses are checked.")
	fs.DurationVar(&o.nodePeriods.Unready, "node-monitor-period", 5*time.Second, "How often the machine of a node that is not Ready is checked.")
	fs.IntVar(&o.nodeWorkers, "concurrent-node-syncs", 4, "Nodes that are worked on at once.")
	fs.BoolVar(&o.routes, "configure-cloud-routes", true, "Route to the nodes' pods in the provider's network, if it has routes.")
	fs.DurationVar(&o.routePeriod, "route-reconciliation-period", 10*time.Second, "How often those routes are checked.")
}

func (o *options) check() error {
	err := o.election.Validate()
	if min(o.nodePeriods.Ready, o.nodePeriods.Unready, o.routePeriod) <= 0 || o.nodeWorkers < 1 {
		err = errors.Join(err, errors.New("--node-status-update-frequency, --node-monitor-period, --route-reconciliation-period and --concurrent-node-syncs must be positive"))
	}
	if providers[o.provider] == nil {
		err = errors.Join(err, fmt.Errorf("--cloud-provider: %q is not one of: %s", o.provider, providerNames()))
	}
	for _, given := range o.controllers {
		if given != "*" && controllerNamed(given) == "" {
			err = errors.Join(err, fmt.Errorf("--controllers: %q is not cloud-node, node-route or service-lb", given))
		}
	}
	return err
}

// controllerNamed knows all of upstream's names. Its two node controllers are one here.
func controllerNamed(given string) string {
	return map[string]string{
		"cloud-node": "cloud-node", "cloud-node-lifecycle": "cloud-node",
		"node-route": "node-route", "route": "node-route", "service-lb": "service-lb", "service": "service-lb",
	}[strings.TrimSuffix(strings.TrimPrefix(given, "-"), "-controller")]
}

// runs reads --controllers, in which the first mention of a controller counts.
func (o *options) runs(name string) bool {
	if i := slices.IndexFunc(o.controllers, func(given string) bool { return controllerNamed(given) == name }); i >= 0 {
		return !strings.HasPrefix(o.controllers[i], "-")
	}
	return slices.Contains(o.controllers, "*")
}

var unsupportedFlags = slices.Concat(serve.UnsupportedFlags, []daemon.Unsupported{{
	Flags: []string{"cluster-cidr", "cluster-name", "cidr-allocator-type"}, Switches: []string{"allocate-node-cidrs", "allow-untagged-cloud"},
	Reason: "the provider knows its own routes and load balancers, and the controller manager gives nodes their ranges",
}, {
	Switches: []string{"use-service-account-credentials"}, Harmless: []string{"false"},
	Reason: "all controllers act under the daemon's one role",
}, {
	Flags:  []string{"concurrent-service-syncs", "controller-start-interval", "min-resync-period", "node-sync-period", "kube-api-qps", "kube-api-burst", "kube-api-content-type"},
	Reason: "controllers act on each change as it comes, in protobuf, and leave limits to the apiserver's flow control",
}, {
	Flags: []string{"leader-migration-config", "external-cloud-volume-plugin"}, Switches: []string{"enable-leader-migration"}, Harmless: []string{"", "false"},
	Reason: "Kermo's controller manager has no cloud controllers to take over from",
}})
