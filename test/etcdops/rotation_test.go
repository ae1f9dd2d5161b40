package etcdops

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"kermo.dev/test/internal/harness"
)

func servesEveryRequest(t *testing.T, core coreclient.CoreV1Interface) {
	for range 9 { // three for each member, and none is sent twice
		harness.Must(t, core.RESTClient().Get().Namespace("default").Resource("events").MaxRetries(0).Do(t.Context()).Error())
	}
	for i := range 9 {
		_, err := core.ConfigMaps("default").Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("m", i)}}, metav1.CreateOptions{})
		harness.Must(t, err)
		harness.Must(t, core.RESTClient().Get().Namespace("default").Resource("configmaps").MaxRetries(0).Do(t.Context()).Error())
	}
}

// To a client, a member that defragments or waits for a leader is one that keeps its connection and does not answer.
func TestTheAPIServerLeavesOutAMemberThatDoesNotAnswer(t *testing.T) {
	c := start(t)
	server := c.StartAPIServer(t, harness.Kermo)
	victim := c.roles(t)[1]
	victim.Signal(syscall.SIGSTOP)
	servesEveryRequest(t, server.Client(t).CoreV1())
	before := server.Log()
	victim.Signal(syscall.SIGCONT)
	harness.Eventually(t, "the member is used again", func() error {
		if !strings.Contains(strings.TrimPrefix(server.Log(), before), victim.url) {
			return errors.New("the log does not say so")
		}
		return nil
	})
}
