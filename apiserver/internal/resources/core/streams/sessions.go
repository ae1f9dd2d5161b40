package streams

import (
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/streaming/pkg/httpstream/wsstream"

	"kermo.dev/apiserver/internal/rest"
)

// OfPods returns the streams of a pod.
func (r *Relay) OfPods() []rest.Subresource {
	verbs := []string{"create", "get"}
	return []rest.Subresource{
		rest.Stream{Name: "log", Kind: "Pod", Verbs: []string{"get"}, Serve: r.serveLog},
		rest.Stream{Name: "exec", Kind: "PodExecOptions", Verbs: verbs, Options: execOptions, Serve: r.serveExec},
		rest.Stream{Name: "attach", Kind: "PodAttachOptions", Verbs: verbs, Options: attachOptions, Serve: r.serveAttach},
		rest.Stream{Name: "portforward", Kind: "PodPortForwardOptions", Verbs: verbs, Options: portOptions, Serve: r.servePortForward},
		proxyStream("PodProxyOptions", func(path string) runtime.Object { return &corev1.PodProxyOptions{Path: path} }, r.podTarget),
	}
}

func execOptions(q url.Values, _ string) (runtime.Object, error) {
	return &corev1.PodExecOptions{
		Stdin: flag(q, "stdin"), Stdout: flag(q, "stdout"), Stderr: flag(q, "stderr"), TTY: flag(q, "tty"),
		Container: q.Get("container"), Command: q["command"],
	}, nil
}

func attachOptions(q url.Values, _ string) (runtime.Object, error) {
	return &corev1.PodAttachOptions{
		Stdin: flag(q, "stdin"), Stdout: flag(q, "stdout"), Stderr: flag(q, "stderr"), TTY: flag(q, "tty"), Container: q.Get("container"),
	}, nil
}

func portOptions(q url.Values, _ string) (runtime.Object, error) {
	options := &corev1.PodPortForwardOptions{}
	for text := range strings.FieldsFuncSeq(strings.Join(q["ports"], ","), func(r rune) bool { return r == ',' }) {
		port, err := strconv.ParseUint(text, 10, 16)
		if err != nil {
			return nil, apierrors.NewBadRequest(fmt.Sprintf("ports: %q is no port number", text))
		}
		options.Ports = append(options.Ports, int32(port))
	}
	return options, nil
}

func (r *Relay) serveAttach(c *rest.Call, options runtime.Object, w http.ResponseWriter, req *http.Request) error {
	o := options.(*corev1.PodAttachOptions)
	return r.serveTerminal(c, "attach", &corev1.PodExecOptions{Stdin: o.Stdin, Stdout: o.Stdout, Stderr: o.Stderr, TTY: o.TTY, Container: o.Container}, w, req)
}

func (r *Relay) serveExec(c *rest.Call, options runtime.Object, w http.ResponseWriter, req *http.Request) error {
	return r.serveTerminal(c, "exec", options.(*corev1.PodExecOptions), w, req)
}

// serveTerminal hands the connection to the kubelet as it is, be it SPDY or WebSocket.
func (r *Relay) serveTerminal(c *rest.Call, verb string, o *corev1.PodExecOptions, w http.ResponseWriter, req *http.Request) error {
	pod, container, err := containerOf(c, o.Container)
	if err != nil {
		return err
	}
	query := url.Values{corev1.ExecCommandParam: o.Command}
	for name, wanted := range map[string]bool{
		corev1.ExecStdinParam: o.Stdin, corev1.ExecStdoutParam: o.Stdout, corev1.ExecStderrParam: o.Stderr, corev1.ExecTTYParam: o.TTY,
	} {
		if wanted {
			query.Set(name, "1")
		}
	}
	target, err := r.sessionURL(c, pod, verb, query)
	if err != nil {
		return err
	}
	target.Path += "/" + container
	r.upgrade(target, w, req)
	return nil
}

func (r *Relay) servePortForward(c *rest.Call, options runtime.Object, w http.ResponseWriter, req *http.Request) error {
	pod, err := rest.ClientFor[corev1.Pod](c.Registry).Get(c.Context, c.Namespace, c.Name)
	if err != nil {
		return err
	}
	query := url.Values{}
	for _, port := range options.(*corev1.PodPortForwardOptions).Ports {
		query.Add(corev1.PortHeader, strconv.Itoa(int(port)))
	}
	target, err := r.sessionURL(c, pod, "portForward", query)
	if err != nil {
		return err
	}
	if protocols := tunnelled(req); len(protocols) > 0 && wsstream.IsWebSocketRequest(req) {
		return r.tunnel(target, protocols, w, req)
	}
	r.upgrade(target, w, req)
	return nil
}

func (r *Relay) sessionURL(c *rest.Call, pod *corev1.Pod, verb string, query url.Values) (*url.URL, error) {
	if pod.Spec.NodeName == "" {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("pod %s is not on a node yet", pod.Name))
	}
	target, err := r.kubeletOf(c, pod.Spec.NodeName)
	if err != nil {
		return nil, err
	}
	target.Path, target.RawQuery = "/"+verb+"/"+pod.Namespace+"/"+pod.Name, query.Encode()
	return target, nil
}

func (r *Relay) upgrade(target *url.URL, w http.ResponseWriter, req *http.Request) {
	handler := newHandler(target, r.kubelet)
	handler.UpgradeRequired = true
	handler.ServeHTTP(w, withoutCredentials(req))
}
