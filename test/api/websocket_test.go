package api

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
)

func TestAWatchOverWebSocketSendsOneMessageAnEvent(t *testing.T) {
	cluster := shared(t)
	maps := cluster.Client(t).CoreV1().ConfigMaps(newNamespace(t, cluster.Client(t), "websocket"))
	names := []string{put(t, maps, "a").Name, put(t, maps, "b").Name}
	config, err := rest.TLSConfigFor(cluster.Config())
	harness.Must(t, err)
	dialer := websocket.Dialer{TLSClientConfig: config}
	url := strings.Replace(cluster.URL, "https", "wss", 1) + "/api/v1/namespaces/websocket/configmaps?watch=true"

	for _, c := range []struct {
		media, name string
		messageType int
		decode      func([]byte, *metav1.WatchEvent) error
	}{
		{runtime.ContentTypeJSON, "c", websocket.TextMessage, func(data []byte, event *metav1.WatchEvent) error { return json.Unmarshal(data, event) }},
		{runtime.ContentTypeProtobuf, "d", websocket.BinaryMessage, func(data []byte, event *metav1.WatchEvent) error { return event.Unmarshal(data) }},
	} {
		socket, response, err := dialer.Dial(url, http.Header{"Accept": {c.media}, "Origin": {"https://dashboard.example"}})
		harness.Must(t, err)
		defer response.Body.Close()
		defer socket.Close()
		harness.Must(t, socket.SetReadDeadline(time.Now().Add(harness.Patience)))
		names = append(names, put(t, maps, c.name).Name)
		for _, want := range names {
			messageType, data, err := socket.ReadMessage()
			harness.Must(t, err)
			var event metav1.WatchEvent
			harness.Must(t, c.decode(data, &event))
			obj, err := runtime.Decode(scheme.Codecs.UniversalDeserializer(), event.Object.Raw)
			harness.Must(t, err)
			if name := obj.(metav1.Object).GetName(); messageType != c.messageType || event.Type != "ADDED" || name != want {
				t.Errorf("%s: got %s %s in a message of type %d, want ADDED %s in one of type %d", c.media, event.Type, name, messageType, want, c.messageType)
			}
		}
	}
}
