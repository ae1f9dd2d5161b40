//go:build slow

package kubelet

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync/atomic"
	"testing"
	"time"

	"github.com/godbus/dbus/v5"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

// A logind stands in for systemd's, on a bus of the test's own. The real one is in the test under the tag vm.
type logind struct {
	conn      *dbus.Conn
	preparing atomic.Bool
	locks     chan [2]*os.File // the ends of a pipe: ours, and the one that was handed out
}

func startLogind(t *testing.T, address string) *logind {
	bus := harness.NewProcess(t, made(exec.LookPath("dbus-daemon"))(t), "--session", "--nofork", "--address="+address)
	l := &logind{locks: make(chan [2]*os.File, 8)}
	bus.Ready = func() (err error) {
		l.conn, err = dbus.Connect(address)
		return err
	}
	bus.Start(t)
	t.Cleanup(func() { l.conn.Close() })
	for _, face := range []string{"org.freedesktop.login1.Manager", "org.freedesktop.DBus.Properties"} {
		harness.Must(t, l.conn.Export(l, "/org/freedesktop/login1", face))
	}
	made(l.conn.RequestName("org.freedesktop.login1", 0))(t)
	return l
}

func (l *logind) Get(_, property string) (dbus.Variant, *dbus.Error) {
	if property == "PreparingForShutdown" {
		return dbus.MakeVariant(l.preparing.Load()), nil
	}
	return dbus.MakeVariant(uint64(time.Hour.Microseconds())), nil
}

func (l *logind) Inhibit(_, _, _, _ string) (dbus.UnixFD, *dbus.Error) {
	ours, theirs, err := os.Pipe()
	if err != nil {
		return 0, dbus.MakeFailedError(err)
	}
	l.locks <- [2]*os.File{ours, theirs}
	return dbus.UnixFD(theirs.Fd()), nil
}

func (l *logind) announce(t *testing.T, preparing bool) {
	l.preparing.Store(preparing)
	harness.Must(t, l.conn.Emit("/org/freedesktop/login1", "org.freedesktop.login1.Manager.PrepareForShutdown", preparing))
}

// shutDown announces a shutdown, and returns when the kubelet lets it go ahead.
func (l *logind) shutDown(t *testing.T) {
	t.Helper()
	select {
	case lock := <-l.locks:
		defer lock[0].Close()
		l.announce(t, true)
		lock[1].Close()
		harness.Must(t, lock[0].SetReadDeadline(time.Now().Add(harness.Patience)))
		if _, err := lock[0].Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			t.Fatalf("the kubelet keeps its lock: %v", err)
		}
	case <-time.After(harness.Patience):
		t.Fatal("the kubelet takes no lock")
	}
}

func TestShutdownStopsOrdinaryPodsThenCriticalOnes(t *testing.T) {
	t.Parallel()
	s := newScene(t, cluster(t), nodes.New(t, cluster(t), harness.Default, "shutdownGracePeriod: 10m\nshutdownGracePeriodCriticalPods: 5m"))
	address := "unix:path=" + s.node.Path("bus")
	l, j := startLogind(t, address), newJournal(t)
	s.node.Kubelet.Env = []string{"DBUS_SYSTEM_BUS_ADDRESS=" + address}
	s.node.PowerOn(t)
	hooked := func(path string) string {
		return fmt.Sprintf(`containers: [{readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}, lifecycle: {preStop: {httpGet: {host: %s, port: %d, path: %s}}}}, %s]`,
			harness.HostIP, j.port, path, failsOnSIGTERM)
	}
	static := s.writeManifest("static.yaml", "static", s.hostServer(harness.Port()))
	s.run("critical", "priorityClassName: system-cluster-critical\n"+hooked("/critical"))
	s.run("ordinary", hooked("/ordinary"))
	s.run("clean", `containers: [{readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}}]`)
	running := first(s.await(static, "is ready", ready)).ContainerID

	l.shutDown(t)
	equal(t, "the order", j.String(), "[/ordinary /critical]")
	s.wasShutDown("ordinary")
	s.wasShutDown("critical")
	if onKermo() {
		s.wasShutDown("clean")
	} else {
		s.await("clean", "succeeds, as all its containers exit with 0", inPhase(corev1.PodSucceeded))
	}
	s.awaitNode("is shutting down", shuttingDown)
	s.create("late", `{}`)
	equal(t, "the reason", s.await("late", "is refused", inPhase(corev1.PodFailed)).Status.Reason, "NodeShutdown")

	l.announce(t, false)
	s.awaitNode("is ready again", nodeIs(corev1.NodeReady))
	if !onKermo() {
		return // upstream leaves its static pods stopped
	}
	runsAnew := func(p *corev1.Pod) bool { return ready(p) && first(p).ContainerID != running }
	running = first(s.await(static, "runs again", runsAnew)).ContainerID

	l.shutDown(t)
	s.await(static, "has ended", inPhase(corev1.PodFailed))
	s.node.PowerOff()
	l.preparing.Store(false)
	s.node.PowerOn(t)
	s.await(static, "runs after the reboot", runsAnew)
}
