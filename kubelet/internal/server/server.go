// Package server is the kubelet's own API: logs, exec, attach and port-forward for the apiserver,
// and pods, statistics and metrics for monitoring. Every request for one of them is authenticated and authorized.
package server

import (
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"go.uber.org/zap"
	authzv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"kermo.dev/kubelet/internal/config"
	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/pods"
	"kermo.dev/staging/kube"
	"kermo.dev/staging/serve"
)

// Server answers on the kubelet's secure port.
type Server struct {
	// Mux takes further routes below the guarded paths.
	Mux *http.ServeMux

	log     *zap.Logger
	config  *config.Config
	runtime *cri.Client
	pods    *pods.Manager
	authn   *serve.Authenticator
	authz   *serve.Authorizer // nil without a cluster
}

// New returns the server. conn is nil on a node without a cluster.
func New(log *zap.Logger, c *config.Config, conn *kube.Conn, runtime *cri.Client, manager *pods.Manager) (*Server, error) {
	s := &Server{Mux: http.NewServeMux(), log: log, config: c, runtime: runtime, pods: manager}
	var clientCAs func() *x509.CertPool
	if file := c.Authentication.X509.ClientCAFile; file != "" {
		pool, err := serve.LoadCAPool(file)
		if err != nil {
			return nil, fmt.Errorf("authentication.x509.clientCAFile: %w", err)
		}
		clientCAs = pool.Get
	}
	tokens := conn
	if !*c.Authentication.Webhook.Enabled {
		tokens = nil
	}
	s.authn = serve.NewAuthenticator(clientCAs, tokens, c.Authentication.Webhook.CacheTTL.Duration)
	if conn != nil {
		s.authn.RefuseRevoked(conn)
		s.authz = serve.NewAuthorizer(conn, c.Authorization.Webhook.CacheAuthorizedTTL.Duration, c.Authorization.Webhook.CacheUnauthorizedTTL.Duration)
	}

	s.Mux.HandleFunc("GET /metrics/host/{daemon}", s.relayMetrics)
	s.Mux.HandleFunc("GET /pods", s.listPods)
	s.Mux.HandleFunc("GET /pods/{$}", s.listPods)
	s.Mux.HandleFunc("GET /configz", func(w http.ResponseWriter, _ *http.Request) {
		JSON(w, map[string]*kubeletconfig.KubeletConfiguration{"kubeletconfig": &c.KubeletConfiguration})
	})
	if !*c.EnableDebuggingHandlers {
		return s, nil
	}
	s.Mux.HandleFunc("GET /containerLogs/{namespace}/{pod}/{container}", s.containerLogs)
	for _, method := range []string{"GET ", "POST "} {
		for _, pod := range []string{"/{namespace}/{pod}", "/{namespace}/{pod}/{uid}"} {
			s.Mux.HandleFunc(method+"/exec"+pod+"/{container}", s.stream(s.exec))
			s.Mux.HandleFunc(method+"/attach"+pod+"/{container}", s.stream(s.attach))
			s.Mux.HandleFunc(method+"/portForward"+pod, s.stream(s.portForward))
		}
	}
	if *c.EnableProfilingHandler {
		s.Mux.Handle("/debug/pprof/", serve.Debug())
	}
	if *c.EnableDebugFlagsHandler {
		s.Mux.Handle("/debug/flags/", serve.Debug())
	}
	return s, nil
}

// guarded holds the first parts of a kubelet's paths, with those that only upstream's serves. Any
// other path is not found, whoever asks, and never reaches Mux.
var guarded = []string{
	"pods", "configz", "healthz", "livez", "readyz", "stats", "metrics", "containerLogs", "exec", "attach", "portForward", "debug",
	"logs", "run", "runningpods", "checkpoint",
}

func firstPart(r *http.Request) string {
	first, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	return first
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !slices.Contains(guarded, firstPart(r)) {
		http.NotFound(w, r)
		return
	}
	user, err := s.authn.Authenticate(r)
	if errors.Is(err, serve.ErrUndecided) {
		w.Header().Set("Retry-After", "1")
		http.Error(w, "The apiserver could not be asked whether this certificate is revoked", http.StatusServiceUnavailable)
		return
	}
	if err != nil || user.Username == serve.AnonymousUser && !*s.config.Authentication.Anonymous.Enabled {
		http.Error(w, "Unauthorized", http.StatusUnauthorized)
		return
	}
	allowed := s.config.Authorization.Mode == kubeletconfig.KubeletAuthorizationModeAlwaysAllow
	verb, subresources := action(r)
	for _, subresource := range subresources {
		if allowed || s.authz == nil {
			break
		}
		allowed, err = s.authz.Authorize(r.Context(), user, authzv1.SubjectAccessReviewSpec{ResourceAttributes: &authzv1.ResourceAttributes{
			Verb: verb, Version: "v1", Resource: "nodes", Subresource: subresource, Name: s.config.NodeName,
		}})
		if err != nil {
			s.log.Warn("cannot authorize a request", zap.String("user", user.Username), zap.Error(err))
			http.Error(w, "The apiserver could not be asked whether this request is allowed", http.StatusInternalServerError)
			return
		}
	}
	if !allowed {
		http.Error(w, fmt.Sprintf("Forbidden: %s may not %s nodes/%s", user.Username, verb, subresources[0]), http.StatusForbidden)
		return
	}
	s.Mux.ServeHTTP(w, r)
}

// action says what a request does to the Node. Being allowed it on any one subresource suffices.
func action(r *http.Request) (verb string, subresources []string) {
	verbs := map[string]string{"GET": "get", "HEAD": "get", "POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
	switch first := firstPart(r); first {
	case "stats", "metrics":
		return verbs[r.Method], []string{first}
	case "pods", "configz", "healthz":
		return verbs[r.Method], []string{first, "proxy"}
	case "livez", "readyz":
		return verbs[r.Method], []string{"healthz", "proxy"}
	case "exec", "attach", "portForward":
		// A WebSocket opens with GET, but a right to read must not run commands.
		return "create", []string{"proxy"}
	}
	return verbs[r.Method], []string{"proxy"}
}

func (s *Server) listPods(w http.ResponseWriter, _ *http.Request) {
	list := corev1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}, Items: []corev1.Pod{}}
	for _, pod := range s.pods.Pods() {
		list.Items = append(list.Items, *pod.Pod)
	}
	JSON(w, list)
}

// JSON answers with a document.
func JSON[T any](w http.ResponseWriter, body T) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(body) // the caller has gone
}

// refusal is an answer other than success.
type refusal struct {
	code int
	text string
}

func refuse(code int, format string, args ...any) *refusal {
	return &refusal{code, fmt.Sprintf(format, args...)}
}

func (r *refusal) send(w http.ResponseWriter) { http.Error(w, r.text, r.code) }

func (s *Server) findPod(r *http.Request) (*pods.Pod, *refusal) {
	pod := s.pods.Find(r.PathValue("namespace"), r.PathValue("pod"))
	// The apiserver knows a static pod by its mirror's UID.
	if uid := r.PathValue("uid"); pod == nil || uid != "" && uid != string(pod.UID) && !pod.Static() {
		return nil, refuse(http.StatusNotFound, "pod %s/%s is not on this node", r.PathValue("namespace"), r.PathValue("pod"))
	}
	return pod, nil
}
