package server

import (
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/pods"
)

// stream has the runtime prepare a session, and joins the caller to it. SPDY and WebSocket pass
// through alike: the runtime speaks both.
func (s *Server) stream(prepare func(*http.Request, *pods.Pod) (string, *refusal)) http.HandlerFunc {
	transport := &http.Transport{DisableKeepAlives: true}
	return func(w http.ResponseWriter, r *http.Request) {
		pod, refused := s.findPod(r)
		var location string
		if refused == nil {
			location, refused = prepare(r, pod)
		}
		if refused != nil {
			refused.send(w)
			return
		}
		session, err := url.Parse(location)
		if err != nil {
			refuse(http.StatusBadGateway, "the runtime's address for the stream: %v", err).send(w)
			return
		}
		proxy := httputil.ReverseProxy{
			Transport: transport, ErrorLog: zap.NewStdLog(s.log),
			Rewrite: func(p *httputil.ProxyRequest) {
				p.Out.URL, p.Out.Host = session, ""
				p.Out.Header.Del("Authorization")
			},
		}
		proxy.ServeHTTP(w, r)
	}
}

func runningContainer(r *http.Request, pod *pods.Pod) (string, *refusal) {
	c := pod.Seen.Latest(r.PathValue("container"))
	if c == nil || c.State != cri.Running {
		return "", refuse(http.StatusNotFound, "container %q in pod %q is not running", r.PathValue("container"), pod.Name)
	}
	return c.ID, nil
}

// channels reads which streams the caller wants. A terminal has no separate error stream.
func channels(query url.Values) (stdin, stdout, stderr, tty bool) {
	tty = isSet(query, corev1.ExecTTYParam)
	return isSet(query, corev1.ExecStdinParam), isSet(query, corev1.ExecStdoutParam), isSet(query, corev1.ExecStderrParam) && !tty, tty
}

func (s *Server) exec(r *http.Request, pod *pods.Pod) (string, *refusal) {
	id, refused := runningContainer(r, pod)
	if refused != nil {
		return "", refused
	}
	req := &runtimeapi.ExecRequest{ContainerId: id, Cmd: r.URL.Query()[corev1.ExecCommandParam]}
	req.Stdin, req.Stdout, req.Stderr, req.Tty = channels(r.URL.Query())
	reply, err := s.runtime.Exec(r.Context(), req)
	return reply.GetUrl(), runtimeRefusal(err)
}

func (s *Server) attach(r *http.Request, pod *pods.Pod) (string, *refusal) {
	id, refused := runningContainer(r, pod)
	if refused != nil {
		return "", refused
	}
	req := &runtimeapi.AttachRequest{ContainerId: id}
	req.Stdin, req.Stdout, req.Stderr, req.Tty = channels(r.URL.Query())
	reply, err := s.runtime.Attach(r.Context(), req)
	return reply.GetUrl(), runtimeRefusal(err)
}

func (s *Server) portForward(r *http.Request, pod *pods.Pod) (string, *refusal) {
	live := pod.Seen.Live()
	if live == nil {
		return "", refuse(http.StatusNotFound, "pod %q is not running", pod.Name)
	}
	req := &runtimeapi.PortForwardRequest{PodSandboxId: live.ID}
	for _, list := range r.URL.Query()[corev1.PortHeader] {
		for text := range strings.SplitSeq(list, ",") {
			port, err := strconv.ParseUint(text, 10, 16)
			if err != nil {
				return "", refuse(http.StatusBadRequest, "%q is not a port", text)
			}
			req.Port = append(req.Port, int32(port))
		}
	}
	reply, err := s.runtime.PortForward(r.Context(), req)
	return reply.GetUrl(), runtimeRefusal(err)
}

func runtimeRefusal(err error) *refusal {
	if err == nil {
		return nil
	}
	return refuse(http.StatusInternalServerError, "%s", cri.Message(err))
}
