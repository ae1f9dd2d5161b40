package podspec

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

// An image that is always pulled has the tag latest or none, and stops being so with another tag or a digest.
func FuzzImageReference(f *testing.F) {
	f.Add("[fd00::1]:5000/a__b/c:latest")
	f.Add("example.com:5000/web")
	f.Fuzz(func(t *testing.T, image string) {
		if pullPolicyFor(image) != corev1.PullAlways || strings.Contains(image, "@") {
			return
		}
		name := strings.TrimSuffix(image, ":latest")
		for suffix, want := range map[string]corev1.PullPolicy{":latest": corev1.PullAlways, ":1": corev1.PullIfNotPresent, "@sha256:00": corev1.PullIfNotPresent} {
			if got := pullPolicyFor(name + suffix); got != want {
				t.Errorf("%s%s gets %s", name, suffix, got)
			}
		}
	})
}
