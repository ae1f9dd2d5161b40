package streams

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/streaming/pkg/httpstream/wsstream"

	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/podspec"
)

func (r *Relay) serveLog(c *rest.Call, _ runtime.Object, w http.ResponseWriter, req *http.Request) error {
	asked := req.URL.Query()
	query, err := logQuery(c.Name, asked)
	if err != nil {
		return err
	}
	pod, container, err := containerOf(c, asked.Get("container"))
	if err != nil {
		return err
	}
	if pod.Spec.NodeName == "" {
		w.WriteHeader(http.StatusNoContent)
		return nil
	}
	target, err := r.kubeletOf(c, pod.Spec.NodeName)
	if err != nil {
		return err
	}
	target.Path, target.RawQuery = "/containerLogs/"+pod.Namespace+"/"+pod.Name+"/"+container, query.Encode()
	outgoing, err := http.NewRequestWithContext(c.Context, http.MethodGet, target.String(), nil)
	if err != nil {
		return err
	}
	transport := r.kubelet
	if flag(asked, "insecureSkipTLSVerifyBackend") {
		transport = r.unverifiedKubelet
	}
	answer, err := transport.RoundTrip(outgoing)
	if err != nil {
		return fmt.Errorf("asking the kubelet of node %s at %s: %w", pod.Spec.NodeName, target.Host, err)
	}
	defer answer.Body.Close()
	if answer.StatusCode >= http.StatusMultipleChoices {
		return kubeletError(answer, pod)
	}

	// From here on an error means that one side has gone, and there is nobody to tell.
	if wsstream.IsWebSocketRequest(req) {
		_ = wsstream.NewReader(answer.Body, true, wsstream.NewDefaultReaderProtocols()).Copy(w, req)
		return nil
	}
	w.Header().Set("Content-Type", "text/plain")
	out := flushing{w}
	_, _ = out.Write(nil) // the client of a quiet log waits for the header
	_, _ = io.Copy(out, answer.Body)
	return nil
}

type flushing struct{ w http.ResponseWriter }

func (f flushing) Write(data []byte) (int, error) {
	n, err := f.w.Write(data)
	return n, errors.Join(err, http.NewResponseController(f.w).Flush())
}

func kubeletError(answer *http.Response, pod *corev1.Pod) error {
	body, _ := io.ReadAll(io.LimitReader(answer.Body, 50_000))
	text := strings.TrimSpace(string(body))
	switch answer.StatusCode {
	case http.StatusBadRequest:
		return apierrors.NewBadRequest(text)
	case http.StatusNotFound:
		return request.Error(http.StatusNotFound, "NotFound", "the kubelet of node %s has no such log: %s", pod.Spec.NodeName, text)
	}
	// Passing on a 401 or 403 would blame the client for the apiserver's credentials.
	return apierrors.NewInternalError(fmt.Errorf("the kubelet of node %s answered %s: %s", pod.Spec.NodeName, answer.Status, text))
}

// logQuery checks the options of a log request, and returns those that the kubelet needs.
func logQuery(pod string, asked url.Values) (url.Values, error) {
	query := url.Values{}
	for _, name := range [...]string{"follow", "previous", "timestamps"} {
		if flag(asked, name) {
			query.Set(name, "true")
		}
	}
	if since := asked.Get("sinceTime"); since != "" {
		if _, err := time.Parse(time.RFC3339, since); err != nil {
			return nil, apierrors.NewBadRequest("sinceTime must be a time as in RFC 3339: " + err.Error())
		}
		query.Set("sinceTime", since)
	}
	var malformed error
	found := check.Run(func(f check.Field) {
		for name, least := range map[string]int64{"tailLines": 0, "limitBytes": 1, "sinceSeconds": 1} {
			if !asked.Has(name) {
				continue
			}
			n, err := strconv.ParseInt(asked.Get(name), 10, 64)
			if err != nil {
				malformed = apierrors.NewBadRequest(fmt.Sprintf("%s must be a number, not %q", name, asked.Get(name)))
			}
			check.AtLeast(f.At(name), n, least)
			query.Set(name, asked.Get(name))
		}
		f.At("").ForbidIf(query.Has("sinceSeconds") && query.Has("sinceTime"), "sinceSeconds and sinceTime cannot both be set")
	})
	if malformed == nil && len(found.Errors) > 0 {
		return nil, apierrors.NewInvalid(corev1.SchemeGroupVersion.WithKind("PodLogOptions").GroupKind(), pod, found.Errors)
	}
	return query, malformed
}

func flag(query url.Values, name string) bool { return (&request.Info{Query: query}).Flag(name) }

// containerOf returns the request's pod, and the container that is meant: the named one, or the only one.
func containerOf(c *rest.Call, name string) (*corev1.Pod, string, error) {
	pod, err := rest.ClientFor[corev1.Pod](c.Registry).Get(c.Context, c.Namespace, c.Name)
	if err != nil {
		return nil, "", err
	}
	var names []string
	for container := range podspec.Containers(&pod.Spec) {
		names = append(names, container.Name)
	}
	// Log viewers parse both messages.
	switch {
	case name == "" && len(pod.Spec.Containers) == 1:
		name = pod.Spec.Containers[0].Name
	case name == "":
		err = apierrors.NewBadRequest(fmt.Sprintf("a container name must be specified for pod %s, choose one of: %v", pod.Name, names))
	case !slices.Contains(names, name):
		err = apierrors.NewBadRequest(fmt.Sprintf("container %s is not valid for pod %s", name, pod.Name))
	}
	return pod, name, err
}
