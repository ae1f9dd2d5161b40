//go:build peer

package parity

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

func startBoth(t *testing.T, flags ...string) (kermo, upstream *harness.APIServer) {
	c := harness.New(t)
	c.StartEtcd(t, harness.NoFsync)
	return c.StartAPIServer(t, harness.Kermo, flags...), c.StartAPIServer(t, harness.Upstream, flags...)
}

func TestEachAPIServerReadsWhatTheOtherWrote(t *testing.T) {
	kermo, upstream := startBoth(t, withoutAdmission)
	servers := map[string]api{"Kermo": connect(t, kermo), "upstream": connect(t, upstream)}
	servers["Kermo"].must(t, "POST", "/api/v1/namespaces", object{"metadata": object{"name": namespace}})
	for _, k := range loadKinds(t) {
		t.Run(k.String(), func(t *testing.T) {
			for _, seed := range k.Seeds {
				for writer, reader := range map[string]string{"Kermo": "upstream", "upstream": "Kermo"} {
					seed, target := seed, k.collection()+"/"+nameOf(seed)
					if k.Kind == "Namespace" { // with no controller, it cannot be deleted
						name := nameOf(seed) + "-" + strings.ToLower(writer)
						seed, target = with(seed, path{"metadata", "name"}, name), k.collection()+"/"+name
					}
					k.plant(t, servers[writer], with(seed, path{"metadata", "finalizers"}, nil))
					var written, read object
					harness.Eventually(t, "no controller writes between the two reads", func() error {
						written, read = servers[writer].must(t, "GET", target, nil), servers[reader].must(t, "GET", target, nil)
						if version := (path{"metadata", "resourceVersion"}); at(written, version) != at(read, version) {
							return fmt.Errorf("they saw the versions %v and %v", at(written, version), at(read, version))
						}
						return nil
					})
					if devices := (path{"spec", "devices"}); k.Kind == "ResourceSlice" { // upstream writes null for none
						written, read = with(written, devices, at(written, devices)), with(read, devices, at(read, devices))
					}
					if !reflect.DeepEqual(written, read) {
						t.Errorf("%s wrote\n%s\nand %s reads\n%s", writer, encode(written), reader, encode(read))
					}
					servers[reader].must(t, "DELETE", target+"?gracePeriodSeconds=0&propagationPolicy=Background", nil)
				}
			}
		})
	}
}

func TestBothMakesShareTheRangesAndTheKubernetesService(t *testing.T) {
	kermo, upstream := startBoth(t, smallRanges...)
	waitForAPIServers(t, kermo.Client(t), "192.0.2.1", "192.0.2.2")
	fillRanges(t, kermo.Client(t), upstream.Client(t))
	kermo.Stop(t)
	waitForAPIServers(t, upstream.Client(t), "192.0.2.2")
}
