package main

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/apiserver/internal/access"
	"kermo.dev/apiserver/internal/budget"
	"kermo.dev/apiserver/internal/extensions"
	"kermo.dev/apiserver/internal/resources"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/apiserver/internal/serving"
	"kermo.dev/apiserver/internal/store"
)

type options struct {
	flags *pflag.FlagSet

	serving    serving.Options
	store      store.Options
	resources  resources.Options
	access     access.Options
	extensions extensions.Options

	etcdOverrides       []string
	etcdHealthTimeout   time.Duration
	etcdReadyTimeout    time.Duration
	runtimeConfig       []string
	watchTimeoutSeconds int
	watchHistoryMiB     int64
	bodyMemoryMiB       int64
	shutdownDelay       time.Duration
	profiling           bool
	externalHostname    string
}

func (o *options) addFlags(flags *pflag.FlagSet) {
	o.flags = flags
	o.serving.AddFlags(flags)
	o.store.AddFlags(flags)
	o.resources.AddFlags(flags)
	o.access.AddFlags(flags)
	o.extensions.AddFlags(flags)

	flags.StringSliceVar(&o.etcdOverrides, "etcd-servers-overrides", nil, "Resources that live in another etcd, as GROUP/RESOURCE#URL;URL, such as /events#https://10.0.0.9:2379.")
	flags.DurationVar(&o.etcdHealthTimeout, "etcd-healthcheck-timeout", 2*time.Second, "How long /healthz waits for etcd.")
	flags.DurationVar(&o.etcdReadyTimeout, "etcd-readycheck-timeout", 2*time.Second, "How long /readyz waits for etcd.")
	flags.StringSliceVar(&o.runtimeConfig, "runtime-config", nil, "APIs to switch off or on, as GROUP/VERSION=false, GROUP/VERSION/RESOURCE=false or api/all=false.")
	flags.IntVar(&o.watchTimeoutSeconds, "min-request-timeout", 1800, "A watch that sets no timeout ends after between one and two times this many seconds.")
	flags.Int64Var(&o.watchHistoryMiB, "watch-history-mib", 32, "Memory for the recent changes of all resources, from which watches resume and slow watchers catch up.")
	flags.Int64Var(&o.bodyMemoryMiB, "body-memory-mib", budget.DefaultMiB, "Memory for decoding large request bodies. One body may take 3/4 of it, and bodies that are still arriving get 1/4 more.")
	flags.DurationVar(&o.shutdownDelay, "shutdown-delay-duration", 0, "How long to go on serving after SIGTERM with /readyz failing, so that load balancers turn away first.")
	flags.StringVar(&o.externalHostname, "external-hostname", "", "Host name in the URLs that the server gives out. By default the advertised address.")
	flags.BoolVar(&o.profiling, "profiling", true, "Serve /debug/pprof/ and /debug/flags/v to those who are authorized for them.")
}

func (o *options) check() error {
	if o.watchTimeoutSeconds < 1 {
		return fmt.Errorf("--min-request-timeout must be at least 1, not %d", o.watchTimeoutSeconds)
	}
	if o.bodyMemoryMiB < budget.DefaultMiB || o.bodyMemoryMiB > 1<<20 {
		return fmt.Errorf("--body-memory-mib must be between %d, to decode the largest objects, and %d, not %d", budget.DefaultMiB, 1<<20, o.bodyMemoryMiB)
	}
	if o.watchHistoryMiB < 4 {
		return fmt.Errorf("--watch-history-mib must be at least 4, to hold the largest object, not %d", o.watchHistoryMiB)
	}
	return nil
}

// address is the host and port at which others reach this server.
func (o *options) address() string {
	return net.JoinHostPort(cmp.Or(o.externalHostname, o.resources.Advertised().String()), strconv.Itoa(o.serving.SecurePort))
}

// openOverrides connects to the etcd of each resource that has its own.
func (o *options) openOverrides(log *zap.Logger) (map[schema.GroupResource]*store.Store, error) {
	stores := map[schema.GroupResource]*store.Store{}
	for _, override := range o.etcdOverrides {
		target, servers, _ := strings.Cut(override, "#")
		group, resource, _ := strings.Cut(target, "/")
		if resource == "" || servers == "" {
			return nil, fmt.Errorf("--etcd-servers-overrides: %q is not of the form GROUP/RESOURCE#URL;URL", override)
		}
		options := o.store
		options.Servers = strings.Split(servers, ";")
		opened, err := store.Open(options, log)
		if err != nil {
			return nil, err
		}
		stores[schema.GroupResource{Group: group, Resource: resource}] = opened
	}
	return stores, nil
}

// apiSwitches is --runtime-config.
type apiSwitches map[string]bool

func parseAPISwitches(settings []string) (apiSwitches, error) {
	switches := apiSwitches{}
	for _, setting := range settings {
		name, text, given := strings.Cut(strings.TrimSpace(setting), "=")
		on, err := strconv.ParseBool(text)
		if !given || text == "" {
			on, err = true, nil
		}
		if err != nil {
			return nil, fmt.Errorf("--runtime-config: %s must be true or false, not %q", name, text)
		}
		if name == "api/v1" || name == "/v1" {
			name = "v1"
		}
		switches[name] = on
	}
	return switches, nil
}

// switchNames lists the names that can switch a resource, the most specific first.
func switchNames(r schema.GroupVersionResource) []string {
	return []string{r.GroupVersion().String() + "/" + r.Resource, r.GroupVersion().String(), "api/ga", "api/all"}
}

func (s apiSwitches) enabled(r schema.GroupVersionResource) bool {
	for _, name := range switchNames(r) {
		if on, set := s[name]; set {
			return on
		}
	}
	return true
}

// warnOfUnserved names what was switched on and is not there: Kermo has no alpha or beta APIs.
func (s apiSwitches) warnOfUnserved(kinds []*rest.Kind, log *zap.Logger) {
	for _, name := range slices.Sorted(maps.Keys(s)) {
		served := slices.ContainsFunc(kinds, func(k *rest.Kind) bool { return slices.Contains(switchNames(k.GVR()), name) })
		if s[name] && (!served || name == "api/all") {
			log.Warn("--runtime-config switches on " + name + ", but Kermo serves only the APIs that are on by default")
		}
	}
}
