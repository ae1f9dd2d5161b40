package kube

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
)

// These tests script the answers that a real server gives only by accident. The ordinary ones are
// tested against a real server in test/scheduler.
func scripted(t *testing.T, answers ...http.HandlerFunc) Client[corev1.Pod] {
	script := make(chan http.HandlerFunc, len(answers))
	for _, answer := range answers {
		script <- answer
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case answer := <-script:
			answer(w, r)
		case <-r.Context().Done():
		}
	}))
	t.Cleanup(server.Close)
	conn, err := NewConn(&rest.Config{Host: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	return For[corev1.Pod](conn).In("default")
}

// podList encodes pods given as name/UID/resourceVersion, without the last bytes.
func podList(t *testing.T, cut int, pods ...string) http.HandlerFunc {
	list := &corev1.PodList{ListMeta: metav1.ListMeta{ResourceVersion: "9"}}
	for _, pod := range pods {
		parts := strings.Split(pod, "/")
		list.Items = append(list.Items, corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: parts[0], UID: types.UID(parts[1]), ResourceVersion: parts[2]}})
	}
	body, contentType, err := encode(list)
	if err != nil {
		t.Fatal(err)
	}
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", contentType)
		_, _ = w.Write(body[:max(len(body)-cut, 0)])
	}
}

func TestAListThatIsCutShortIsAnError(t *testing.T) {
	const trailer = 4 // the envelope's last two fields, which are empty
	for cut := trailer + 1; cut < 400; cut++ {
		t.Run("", func(t *testing.T) {
			if pods, _, err := scripted(t, podList(t, cut, "a/1/1", "b/2/2")).List(t.Context(), metav1.ListOptions{}); !errors.Is(err, io.ErrUnexpectedEOF) {
				t.Errorf("without %d bytes it gives %d pods and %v", cut, len(pods), err)
			}
		})
	}
}

func TestAfterMissedEventsTheInformerReportsTheDifference(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	informer := NewInformer(scripted(t,
		podList(t, 0, "same/1/1", "changed/2/2", "replaced/3/3", "gone/4/4"),
		func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprint(w, `{"type":"ERROR","object":{"status":"Failure","reason":"Expired","code":410}}`)
		},
		podList(t, 0, "same/1/1", "changed/2/5", "replaced/6/6"),
		func(http.ResponseWriter, *http.Request) { stop() },
	), InformerOptions[corev1.Pod]{})
	var changes []string
	version := func(p *corev1.Pod) string {
		if p == nil {
			return ""
		}
		return p.ResourceVersion
	}
	informer.OnChange(func(old, cur *corev1.Pod) { changes = append(changes, version(old)+">"+version(cur)) })
	informer.Run(ctx)
	if want := []string{">1", ">2", ">3", ">4", "2>5", "3>", ">6", "4>"}; !slices.Equal(changes, want) {
		t.Errorf("the changes are %v, not %v", changes, want)
	}
	if len(informer.List()) != 3 || informer.Get("", "changed").UID != "2" {
		t.Errorf("the cache is wrong: %v", informer.List())
	}
}

func TestOverloadIsRetriedButABudgetsRefusalIsNot(t *testing.T) {
	busy := func(body string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "0")
			http.Error(w, body, http.StatusTooManyRequests)
		}
	}
	pods := scripted(t, busy("slow down"), busy(`{"status":"Failure","code":429,"details":{"causes":[{"reason":"DisruptionBudget"}]}}`))
	if err := pods.Subresource(t.Context(), http.MethodPost, "web", "eviction", nil, nil); !apierrors.HasStatusCause(err, "DisruptionBudget") {
		t.Errorf("the eviction gives %v", err)
	}
}

func TestAKubeconfigFromWindowsWithRelativePathsWorks(t *testing.T) {
	dir := t.TempDir()
	text := `apiVersion: v1
kind: Config
current-context: c
contexts: [{name: c, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: "https://192.0.2.1:6443", certificate-authority: ca.crt}}]
users: [{name: u, user: {tokenFile: token}}]
`
	for name, content := range map[string]string{"config": "\uFEFF" + strings.ReplaceAll(text, "\n", "\r\n"), "ca.crt": "", "token": "secret"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	config, err := LoadConfig(filepath.Join(dir, "config"), "")
	if err != nil || config.CAFile != filepath.Join(dir, "ca.crt") || config.BearerTokenFile != filepath.Join(dir, "token") {
		t.Errorf("got %v, %v", config, err)
	}
}

func TestAFileOfAnotherKindIsNoKubeconfig(t *testing.T) {
	path := filepath.Join(t.TempDir(), "config")
	if err := os.WriteFile(path, []byte("apiVersion: v1\nkind: KubeletConfiguration\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := ReadKubeconfig(path); err == nil || !strings.Contains(err.Error(), path+":2: kind: a kubeconfig is of the kind Config") {
		t.Errorf("got %v", err)
	}
}

func TestAWriteThatMayHaveLandedIsNotRepeated(t *testing.T) {
	answer := func(code int) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "0")
			w.WriteHeader(code)
		}
	}
	for code, repeated := range map[int]bool{429: true, 500: false, 502: false, 503: true, 504: false} {
		_, err := scripted(t, answer(code), answer(http.StatusForbidden)).Create(t.Context(), &corev1.Pod{})
		if apierrors.IsForbidden(err) != repeated {
			t.Errorf("after a %d the write gives %v", code, err)
		}
		if _, err := scripted(t, answer(code), answer(http.StatusForbidden)).Get(t.Context(), "web"); !apierrors.IsForbidden(err) {
			t.Errorf("after a %d the read gives %v", code, err)
		}
	}
}
