package podspec

import (
	"regexp"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
)

// repository matches an image name without tag or digest: an optional registry, then lower-case path parts.
var repository = sync.OnceValue(func() *regexp.Regexp {
	const (
		label    = `[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?`
		registry = `(?:` + label + `(?:\.` + label + `)*|\[[a-fA-F0-9:]+\])(?::[0-9]+)?`
		part     = `[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*`
	)
	return regexp.MustCompile(`^(?:` + registry + `/)?` + part + `(?:/` + part + `)*$`)
})

// pullPolicyFor returns Always for a well-formed reference whose tag is, or defaults to, "latest".
func pullPolicyFor(image string) corev1.PullPolicy {
	name, _, pinned := strings.Cut(image, "@")
	latest := !pinned
	if colon := strings.LastIndexByte(name, ':'); colon > strings.LastIndexByte(name, '/') {
		name, latest = name[:colon], name[colon+1:] == "latest"
	}
	const longestName = 255
	if latest && len(name) <= longestName && !isImageID(image) && repository().MatchString(name) {
		return corev1.PullAlways
	}
	return corev1.PullIfNotPresent
}

func isImageID(image string) bool {
	return len(image) == 64 && strings.Trim(image, "0123456789abcdef") == ""
}
