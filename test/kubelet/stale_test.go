//go:build slow

package kubelet

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	authnv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

// A meddler gets each request of a kubelet, and the way to the apiserver.
type meddler func(w http.ResponseWriter, r *http.Request, apiserver http.Handler)

// onMeddledNode is onOwnNode with a proxy between the kubelet and the apiserver. It passes all on until it is given a meddler.
func onMeddledNode(t *testing.T, impl harness.Impl) (*scene, func(meddler)) {
	t.Parallel()
	c := cluster(t)
	s := newScene(t, c, nodes.New(t, c, impl, "syncFrequency: 5s"))
	config := c.ConfigFor(t, "system:node:"+s.node.Name, "system:nodes")
	apiserver := httputil.NewSingleHostReverseProxy(made(url.Parse(config.Host))(t))
	apiserver.Transport, apiserver.FlushInterval = made(rest.TransportFor(config))(t), -1
	apiserver.ErrorHandler = func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) }
	var current atomic.Pointer[meddler]
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if meddle := current.Load(); meddle != nil {
			(*meddle)(w, r, apiserver)
		} else {
			apiserver.ServeHTTP(w, r)
		}
	}))
	server.TLS = &tls.Config{Certificates: []tls.Certificate{c.CA.Server(t).TLS(t)}}
	server.StartTLS()
	t.Cleanup(func() {
		s.node.PowerOff()
		server.Close()
	})
	config.Host = server.URL
	s.node.Kubelet.SetFlags("--kubeconfig=" + harness.Kubeconfig(t, config))
	s.node.PowerOn(t)
	return s, func(meddle meddler) { current.Store(&meddle) }
}

func answer(w http.ResponseWriter, object runtime.Object) {
	info, _ := runtime.SerializerInfoForMediaType(scheme.Codecs.SupportedMediaTypes(), runtime.ContentTypeProtobuf)
	w.Header().Set("Content-Type", info.MediaType)
	_ = scheme.Codecs.EncoderForVersion(info.Serializer, schema.GroupVersions{corev1.SchemeGroupVersion, authnv1.SchemeGroupVersion}).Encode(object, w) // the kubelet may have gone
}

func (s *scene) deleteAtOnce(name string) {
	s.Helper()
	harness.Must(s, s.client.CoreV1().Pods(s.namespace).Delete(s.Context(), name, *metav1.NewDeleteOptions(0)))
}

func TestRestartedKubeletStartsNoPodThatALaggingServerStillLists(t *testing.T) {
	s, meddle := onMeddledNode(t, harness.Kermo)
	s.node.Kubelet.End(t, syscall.SIGKILL)
	s.create("deleted", `{}`)
	old := made(s.client.CoreV1().Pods(s.namespace).List(t.Context(), metav1.ListOptions{}))(t)
	s.deleteAtOnce("deleted")
	s.create("witness", `{}`)
	// A lagging server answers from its old view unless it is asked for the present, and sends no news.
	meddle(func(w http.ResponseWriter, r *http.Request, apiserver http.Handler) {
		query := r.URL.Query()
		switch version := query.Get("resourceVersion"); {
		case r.URL.Path != "/api/v1/pods" || version != "0" && version != old.ResourceVersion:
			apiserver.ServeHTTP(w, r)
		case query.Has("watch"):
			<-r.Context().Done()
		default:
			answer(w, old)
		}
	})
	s.node.Kubelet.Start(t)
	s.await("witness", "is ready", ready)
	equal(t, "the number of sandboxes", len(s.node.Sandboxes(t)), 1)
}

func TestLateWritesMissANewPodOfTheSameName(t *testing.T) {
	s, meddle := onMeddledNode(t, harness.Default)
	// The pod is replaced while one request of the kubelet's, for the old one, is on its way.
	replaceDuring := func(method, name string, cause func()) *corev1.Pod {
		held, release, done := make(chan struct{}), make(chan struct{}), make(chan struct{})
		var caught atomic.Bool
		meddle(func(w http.ResponseWriter, r *http.Request, apiserver http.Handler) {
			if r.Method == method && strings.Contains(r.URL.Path, "/pods/"+name) && !caught.Swap(true) {
				close(held)
				defer close(done)
				select {
				case <-release:
				case <-t.Context().Done():
				}
			}
			apiserver.ServeHTTP(w, r)
		})
		cause()
		select {
		case <-held:
		case <-time.After(harness.Patience):
			t.Fatalf("the kubelet sends no %s", method)
		}
		harness.Must(t, syscall.Kill(s.node.Kubelet.PID(t), syscall.SIGSTOP)) // so that it cannot put a mistake right
		defer func() { harness.Must(t, syscall.Kill(s.node.Kubelet.PID(t), syscall.SIGCONT)) }()
		s.deleteAtOnce(name)
		created := s.create(name, `{}`)
		close(release)
		<-done
		equal(t, "the new pod's version after the late "+method, s.get(name).ResourceVersion, created.ResourceVersion)
		return created
	}
	replaceDuring(http.MethodPatch, "twin", func() { s.create("twin", `{}`) })
	s.await("twin", "is ready", ready)
	created := replaceDuring(http.MethodDelete, "twin", func() { s.delete("twin") })
	equal(t, "the pod", s.await("twin", "is ready", ready).UID, created.UID)
}

// withShortTokens is onOwnNode with a kubelet that is told that its tokens last 20 seconds. The API
// grants none for less than ten minutes.
func withShortTokens(t *testing.T) *scene {
	s, meddle := onMeddledNode(t, harness.Default)
	meddle(func(w http.ResponseWriter, r *http.Request, apiserver http.Handler) {
		if !strings.HasSuffix(r.URL.Path, "/token") {
			apiserver.ServeHTTP(w, r)
			return
		}
		reply, granted := httptest.NewRecorder(), &authnv1.TokenRequest{}
		apiserver.ServeHTTP(reply, r)
		if _, _, err := scheme.Codecs.UniversalDeserializer().Decode(reply.Body.Bytes(), nil, granted); err != nil || granted.Status.Token == "" {
			w.Header().Set("Content-Type", reply.Header().Get("Content-Type"))
			w.WriteHeader(reply.Code)
			_, _ = io.Copy(w, reply.Body) // the kubelet may have gone
			return
		}
		granted.Spec.ExpirationSeconds, granted.Status.ExpirationTimestamp = new(int64(20)), metav1.NewTime(time.Now().Add(20*time.Second))
		answer(w, granted)
	})
	return s
}

func (s *scene) awaitNewToken(pod *corev1.Pod) {
	s.Helper()
	file := s.volume(pod, "projected", "token", "jwt")
	before := made(os.ReadFile(file))(s)
	harness.Eventually(s, "the token is another", func() error {
		if now := made(os.ReadFile(file))(s); len(now) == 0 || bytes.Equal(now, before) {
			return fmt.Errorf("it has %d bytes, and is not new", len(now))
		}
		return nil
	})
}

func TestProjectedTokenIsRenewedBeforeItExpires(t *testing.T) {
	s := withShortTokens(t)
	s.awaitNewToken(s.run("client", `
volumes: [{name: token, projected: {sources: [{serviceAccountToken: {path: jwt}}]}}]
containers: [{volumeMounts: [{name: token, mountPath: /token}]}]`))
}

func TestVolumesOfAnEndingPodStayCurrent(t *testing.T) {
	beyondUpstream(t, "stops updating a pod's volumes once the pod is deleted")
	s := withShortTokens(t)
	s.apply(settings)
	pod := s.run("slow", `
terminationGracePeriodSeconds: 3600
volumes:
- {name: token, projected: {sources: [{serviceAccountToken: {path: jwt}}]}}
- {name: config, configMap: {name: settings}}
- {name: login, secret: {secretName: login}}
containers:
- lifecycle: {preStop: {sleep: {seconds: 3000}}}
  volumeMounts: [{name: token, mountPath: /token}, {name: config, mountPath: /config}, {name: login, mountPath: /login}]`)
	follows := func(value string) {
		s.kubectl("patch", "configmap", "settings", "-p", `{"data":{"COLOUR":"`+value+`"}}`)
		s.kubectl("patch", "secret", "login", "-p", `{"stringData":{"password":"`+value+`"}}`)
		s.awaitFile(s.volume(pod, "configmap", "config", "COLOUR"), value)
		s.awaitFile(s.volume(pod, "secret", "login", "password"), value)
		s.awaitNewToken(pod)
	}
	s.delete("slow")
	s.awaitEvent("Killing")
	follows("green")
	s.node.Kubelet.Restart(t)
	follows("red")

	// A source that goes with the pod holds nothing up.
	s.kubectl("delete", "configmap", "settings")
	s.kubectl("delete", "pod", "slow", "--grace-period=1", "--wait=false")
	s.awaitGone("slow")
	s.awaitClean()
}

func TestAPIServerCrashAndNewKubeletDefaultsDisturbNoPod(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	s := newScene(t, c, nodes.Start(t, c, harness.Kermo, ""))
	s.client = c.StartAPIServer(t, harness.Default).Client(t) // its history outlives the crash of the node's
	s.run("app", statefulPod)
	check := s.undisturbed(ready, "app")
	c.Restart(t)
	c.Kill()
	s.node.Kubelet.End(t, syscall.SIGTERM)
	s.node.Kubelet.SetFlags("--seccomp-default", "--cpu-cfs-quota-period=50ms", "--cluster-domain=new.test")
	s.node.Kubelet.Start(t)
	c.Start(t)
	check()
}
