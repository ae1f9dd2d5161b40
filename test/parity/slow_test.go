//go:build slow

package parity

import (
	"testing"
	"time"

	"kermo.dev/test/internal/harness"
)

func TestALeakedAddressAndPortAreFreed(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	c.StartEtcd(t, harness.NoFsync)
	client := c.StartAPIServer(t, harness.Kermo).Client(t)
	svc, err := client.CoreV1().Services("default").Create(t.Context(), nodePortService("lost"), create)
	harness.Must(t, err)
	c.Kill() // between the deletion and the release
	_, err = etcdOf(t, c).Delete(t.Context(), "/registry/services/specs/default/lost")
	harness.Must(t, err)
	c.Start(t)

	heir := nodePortService("heir")
	heir.Spec.ClusterIP, heir.Spec.Ports[0].NodePort = svc.Spec.ClusterIP, svc.Spec.Ports[0].NodePort
	requireTaken(t, client, "the leaked port too early", "", heir.Spec.Ports[0].NodePort)
	harness.Within(t, 5*time.Minute, "both can be taken again", func() error {
		_, err := client.CoreV1().Services("default").Create(t.Context(), heir, create)
		return err
	})
}
