package server

import (
	"bufio"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/logs"
	"kermo.dev/kubelet/internal/pods"
)

func (s *Server) containerLogs(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	opts, err := logOptions(query)
	if err != nil {
		http.Error(w, err.Error(), http.StatusUnprocessableEntity)
		return
	}
	pod, refused := s.findPod(r)
	var run *cri.Container
	if refused == nil {
		run, refused = runToShow(pod, r.PathValue("container"), isSet(query, "previous"))
	}
	if refused != nil {
		refused.send(w)
		return
	}
	w.Header().Set("Content-Type", "text/plain")
	out := bufio.NewWriterSize(w, 32<<10)
	defer out.Flush()
	if isSet(query, "follow") {
		opts.Follow = func() bool {
			if out.Flush() != nil || http.NewResponseController(w).Flush() != nil {
				return false
			}
			now := s.pods.Find(pod.Namespace, pod.Name)
			return now != nil && slices.ContainsFunc(now.Seen.Containers, func(c *cri.Container) bool { return c.ID == run.ID && c.Alive() })
		}
	}
	if err := logs.Copy(r.Context(), out, run.LogPath, opts); errors.Is(err, fs.ErrNotExist) {
		refuse(http.StatusBadRequest, "container %q in pod %q has no log: %s %s", run.Name, pod.Name, run.Reason, run.Message).send(w)
	} else if err != nil && r.Context().Err() == nil {
		s.log.Warn("reading a log", zap.String("file", run.LogPath), zap.Error(err))
	}
}

// runToShow goes by the pod's status, so that the log is that of the run which the user sees.
func runToShow(pod *pods.Pod, name string, previous bool) (*cri.Container, *refusal) {
	all := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses)
	i := slices.IndexFunc(all, func(s corev1.ContainerStatus) bool { return s.Name == name })
	if i < 0 {
		return nil, refuse(http.StatusBadRequest, "container %q in pod %q is not available", name, pod.Name)
	}
	id, last, waiting := all[i].ContainerID, all[i].LastTerminationState.Terminated, all[i].State.Waiting
	switch {
	case previous && last == nil:
		return nil, refuse(http.StatusBadRequest, "container %q in pod %q has no previous run", name, pod.Name)
	case previous || waiting != nil && last != nil:
		id = last.ContainerID
	case waiting != nil && id == "":
		// Tools that wait for a pod's logs look for these words.
		return nil, refuse(http.StatusBadRequest, "container %q in pod %q is waiting to start: %s", name, pod.Name, waiting.Reason)
	}
	for _, c := range pod.Seen.Containers {
		if c.ID == cri.IDOf(id) {
			return c, nil
		}
	}
	return nil, refuse(http.StatusBadRequest, "that run of container %q in pod %q has been removed, with its log", name, pod.Name)
}

func logOptions(query url.Values) (opts logs.Options, err error) {
	number := func(name string, least, unset int64) int64 {
		if !query.Has(name) {
			return unset
		}
		n, parseErr := strconv.ParseInt(query.Get(name), 10, 64)
		if parseErr != nil || n < least {
			err = fmt.Errorf("%s must be a whole number, at least %d", name, least)
		}
		return n
	}
	opts = logs.Options{Tail: number("tailLines", 0, -1), LimitBytes: number("limitBytes", 1, 0), Timestamps: isSet(query, "timestamps")}
	if seconds := number("sinceSeconds", 1, 0); seconds > 0 {
		opts.Since = time.Unix(time.Now().Unix()-seconds, 0)
	}
	if stream := query.Get("stream"); stream != "" && stream != corev1.LogStreamAll {
		return opts, errors.New("kermo-kubelet does not split a log by stream")
	}
	if err == nil && query.Has("sinceTime") {
		if opts.Since, err = time.Parse(time.RFC3339, query.Get("sinceTime")); err != nil {
			err = fmt.Errorf("sinceTime must be an RFC 3339 time: %w", err)
		}
	}
	return opts, err
}

func isSet(query url.Values, name string) bool {
	on, _ := strconv.ParseBool(query.Get(name))
	return on
}
