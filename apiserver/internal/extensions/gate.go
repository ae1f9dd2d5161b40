package extensions

import (
	"context"
	"net/http"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/apiserver/internal/request"
)

const (
	loadPatience = 10 * time.Second
	// Discovery goes on with what it knows when etcd takes longer than this.
	discoveryPatience = time.Second
)

// Wrap hands the requests of aggregated APIs to their servers, and sees to it
// that next never calls a kind unknown that is merely not loaded yet: the
// garbage collector would delete the dependents of its objects.
func (e *Extensions) Wrap(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		info := request.From(r.Context())
		gv, extensible := groupVersionOf(info)
		if !extensible {
			next.ServeHTTP(w, r)
			return
		}
		served := info.IsResource && e.registry.Lookup(info.GroupVersionResource()) != nil
		if e.Aggregator.Serve(w, r, gv) {
			return
		}
		if !served {
			if err := e.refresh(r.Context(), info.IsResource || gv.Group != "" && !e.builtin[gv.Group]); err != nil {
				retry := apierrors.NewServiceUnavailable("the custom and aggregated APIs are not known yet: " + err.Error())
				retry.ErrStatus.Details = &metav1.StatusDetails{RetryAfterSeconds: 1}
				request.Fail(w, r, retry)
				return
			}
			if e.Aggregator.Serve(w, r, gv) {
				return
			}
		}
		next.ServeHTTP(w, r)
	})
}

// groupVersionOf reports whether extensions can bear on the answer to a request.
// The group and version are empty where the path has none.
func groupVersionOf(info *request.Info) (schema.GroupVersion, bool) {
	if info.IsResource {
		return schema.GroupVersion{Group: info.Group, Version: info.Version}, info.Group != ""
	}
	root, below, _ := strings.Cut(strings.Trim(info.Path, "/"), "/")
	if root != "apis" {
		return schema.GroupVersion{}, root == "openapi"
	}
	group, version, _ := strings.Cut(below, "/")
	return schema.GroupVersion{Group: group, Version: version}, true
}

// refresh catches up with the stored definitions and APIServices. Unless it
// must be certain, any loaded state will do when etcd does not answer.
func (e *Extensions) refresh(ctx context.Context, certain bool) error {
	ctx, cancel := context.WithTimeout(ctx, loadPatience)
	defer cancel()
	if err := e.Ready(ctx); err != nil {
		return err
	}
	if !certain {
		ctx, cancel = context.WithTimeout(ctx, discoveryPatience)
		defer cancel()
	}
	err := e.definitions.CatchUp(ctx)
	if err == nil {
		err = e.Aggregator.CatchUp(ctx)
	}
	if !certain {
		return nil
	}
	return err
}
