//go:build faults

package faults

import (
	"math/rand/v2"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"kermo.dev/test/internal/localcluster"
)

// roll upgrades one component host by host, or rolls back the one that it upgraded last.
func (s *site) roll(t *testing.T, random *rand.Rand) {
	verb, component := "rollback", s.upgraded
	if s.upgraded = ""; component == "" {
		verb, component = "apply", oneOf(random, "etcd", "apiserver", "controller-manager", "scheduler", "kubelet", "containerd")
		s.upgraded = component
	}
	t.Logf("%s: upgrade %s of %s", time.Now().Format(time.TimeOnly), verb, component)
	onEveryHost := component == "kubelet" || component == "containerd"
	for _, host := range hosts {
		if onEveryHost || slices.Contains(controlPlanes, host) {
			s.Exec(t, host, "/opt/kermo/next/kermoadm", "upgrade", verb, "--component="+component, "--settle=1s")
		}
	}
}

// stock puts another release where every host sees it.
func (s *site) stock(t *testing.T) {
	localcluster.NextRelease(t, filepath.Join(s.Dir, "programs", "next"))
}
