package cli

import (
	"context"
	"net/http"
	"os"
	"strings"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/staging/kube"
)

func (f *daemonFlags) events(log *zap.Logger) (recorder *kube.Recorder, node corev1.ObjectReference, err error) {
	if f.kubeconfig == "" {
		return nil, node, nil
	}
	name := f.nodeName
	if name == "" {
		if name, err = os.Hostname(); err != nil {
			return nil, node, err
		}
	}
	conn, err := kube.Connect(f.kubeconfig, "")
	if err != nil {
		return nil, node, err
	}
	name = strings.ToLower(name)
	recorder = kube.NewRecorder(conn, "kermo-etcd-ops", name)
	recorder.Yield = func(ctx context.Context) { awaitAPI(ctx, conn, log) }
	// kubectl describe finds a node's events under a UID that is its name.
	return recorder, corev1.ObjectReference{Kind: "Node", Name: name, UID: types.UID(name)}, nil
}

// awaitAPI holds Events back until the API would take one. etcd starts before the API and takes it along when it
// fails, so most of what there is to tell happens while nobody listens.
func awaitAPI(ctx context.Context, conn *kube.Conn, log *zap.Logger) {
	const complainAfter, longestPause = time.Minute, 10 * time.Second
	trial := kube.Request{
		Method: http.MethodPost, Path: "/api/v1/namespaces/default/events?dryRun=All", Accept: "application/json", ContentType: "application/json",
		Body: []byte(`{"apiVersion": "v1", "kind": "Event", "metadata": {"generateName": "kermo-etcd-ops-"}, "involvedObject": {"kind": "Node"}}`),
	}
	began, complained := time.Now(), false
	for pause := time.Second; ; pause = min(pause+time.Second, longestPause) {
		attempt, cancel := context.WithTimeout(ctx, longestPause)
		answer, err := conn.Do(attempt, trial)
		if err == nil {
			answer.Body.Close()
		}
		if cancel(); err == nil {
			return
		}
		if !complained && time.Since(began) > complainAfter {
			complained = true
			log.Warn("Events wait until the API takes them", zap.Error(err))
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}
