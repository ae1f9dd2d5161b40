//go:build faults

package faults

import (
	"path/filepath"
	"slices"
	"testing"
	"time"

	"kermo.dev/test/internal/localcluster"
)

var components = []string{"etcd", "apiserver", "kubelet", "controller-manager", "containerd", "scheduler", "etcd-ops", "agent"}

// roll upgrades the seed's component host by host, or rolls it back if an earlier seed has upgraded it.
func (s *site) roll(t *testing.T, seed uint64) {
	verb, component := "rollback", components[(seed-1)%uint64(len(components))]
	if s.upgraded[component] = !s.upgraded[component]; s.upgraded[component] {
		verb = "apply"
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
