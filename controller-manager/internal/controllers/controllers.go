// Package controllers lists every controller, with its names, its identity and its settings.
// To add one, write a package beside this file and give it a line in All.
package controllers

import (
	"fmt"
	"slices"
	"strings"

	"kermo.dev/controller-manager/internal/loop"
)

// Entry describes one controller. All names are upstream's, so that flags, roles and dashboards carry over.
type Entry struct {
	// Name, with "-controller" appended, and Alias both select it in --controllers.
	Name, Alias string
	// Account is its service account in kube-system. Without one it acts as the controller-manager.
	Account string
	// Queue labels its work queue metrics.
	Queue string
	// WorkersFlag sets how many keys it works on at once, and may be empty.
	WorkersFlag string
	Setup       func(*loop.Controller, *Config)
}

// optIn are the controllers that "*" does not select.
var optIn = []string{"bootstrap-signer", "token-cleaner"}

// absent are upstream's other controllers, with what stands in for them.
var absent = map[string]string{
	"cloud-node-lifecycle": cloud, "service-lb": cloud, "service": cloud, "node-route": cloud, "route": cloud,
	"device-taint-eviction": devices, "resourceclaim": devices, "resource-claim": devices,
	"kube-apiserver-serving-clustertrustbundle-publisher": gated, "podcertificaterequest-cleaner": gated, "selinux-warning": gated,
	"storage-version-migrator": gated, "storageversion-garbage-collector": gated, "storage-version-gc": gated,
	"validatingadmissionpolicy-status":    "policies are not type-checked",
	"ttl":                                 "kubelets watch ConfigMaps and Secrets, and need no time to live for them",
	"legacy-serviceaccount-token-cleaner": "token Secrets stay until they or their accounts are deleted",
}

const (
	cloud   = "it belongs to a cloud controller manager"
	devices = "dynamic resource allocation is not supported"
	gated   = "its feature is not supported"
)

// Select reads the value of --controllers, in which the first mention of a controller counts.
// The warnings name those that were asked for and that Kermo does not have.
func Select(names []string) (selected []Entry, warnings []string, err error) {
	decided := map[string]bool{}
	for _, given := range names {
		name, off := strings.CutPrefix(given, "-")
		name = strings.TrimSuffix(name, "-controller")
		i := slices.IndexFunc(All, func(e Entry) bool { return name != "" && (e.Name == name || e.Alias == name) })
		switch {
		case given == "*":
		case i >= 0:
			if _, ok := decided[All[i].Name]; !ok {
				decided[All[i].Name] = !off
			}
		case absent[name] == "":
			return nil, nil, fmt.Errorf("--controllers: %q is not a controller; --help lists them", given)
		case !off:
			warnings = append(warnings, fmt.Sprintf("--controllers: %s does not run: %s", given, absent[name]))
		}
	}
	for _, e := range All {
		if on, ok := decided[e.Name]; on || !ok && slices.Contains(names, "*") && !slices.Contains(optIn, e.Name) {
			selected = append(selected, e)
		}
	}
	return selected, warnings, nil
}

// Usage is the help text of --controllers.
func Usage() string {
	var names []string
	for _, e := range All {
		names = append(names, e.Name+"-controller")
	}
	slices.Sort(names)
	return fmt.Sprintf("Controllers to run: NAME turns one on, -NAME turns it off, and * stands for all but %s. The names are %s.",
		strings.Join(optIn, " and "), strings.Join(names, ", "))
}
