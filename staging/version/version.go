// Package version says which Kermo this is and which Kubernetes API it implements.
package version

import (
	"runtime"

	apiversion "k8s.io/apimachinery/pkg/version"
)

// Kermo is the release of this source tree.
const Kermo = "0.1.0"

// The Kubernetes release whose API and behaviour Kermo matches.
const (
	Major = "1"
	Minor = "34"
	Patch = "3"

	Kubernetes = "v" + Major + "." + Minor + "." + Patch
)

// Full is what /version and --version report. Kermo's part is build metadata, after a plus:
// a hyphen would make it a pre-release, which fails Helm's version constraints.
const Full = Kubernetes + "+kermo." + Kermo

// Info returns the body of /version.
func Info() apiversion.Info {
	return apiversion.Info{
		Major:          Major,
		Minor:          Minor,
		EmulationMajor: Major,
		EmulationMinor: Minor,
		GitVersion:     Full,
		GoVersion:      runtime.Version(),
		Compiler:       runtime.Compiler,
		Platform:       runtime.GOOS + "/" + runtime.GOARCH,
	}
}
