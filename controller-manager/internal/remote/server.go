// Package remote connects the shell to a real apiserver: it makes writes under each controller's own
// identity, feeds the caches from watches, and keeps up with discovery.
package remote

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"path"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/staging/kube"
)

const (
	// writeTimeout is longer than an apiserver's own, so that a write that we give up on is no longer under way.
	writeTimeout = 70 * time.Second
	readTimeout  = 30 * time.Second
)

// Cluster is the connection to an apiserver.
type Cluster struct {
	// Conn has the controller-manager's own identity. It may list and watch everything.
	Conn *kube.Conn
	// accounts has no identity of its own, and is shared by all service accounts.
	accounts *kube.Conn
}

// Connect prepares a connection; it sends nothing yet.
func Connect(config *rest.Config) (*Cluster, error) {
	conn, err := kube.NewConn(config)
	if err != nil {
		return nil, err
	}
	anonymous := rest.AnonymousClientConfig(config)
	anonymous.Wrap(func(next http.RoundTripper) http.RoundTripper { return accountTransport{next} })
	accounts, err := kube.NewConn(anonymous)
	return &Cluster{conn, accounts}, err
}

// Server returns one controller's view of the cluster. It acts as the named service account of
// kube-system, or as the controller-manager if the name is empty. The limiter may be nil.
func (c *Cluster) Server(accountName string, limiter flowcontrol.RateLimiter) api.Server {
	s := &server{Cluster: c, acting: c.Conn, limiter: limiter}
	if accountName != "" {
		s.acting, s.account = c.accounts, &account{name: accountName, conn: c.Conn}
	}
	return s
}

type server struct {
	*Cluster
	acting  *kube.Conn
	account *account
	limiter flowcontrol.RateLimiter
}

// begin waits for the rate limit, and returns the context of one request.
func (s *server) begin(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if s.limiter != nil {
		_ = s.limiter.Wait(ctx) // it fails only if ctx has ended, and then so does the request
	}
	return context.WithTimeout(context.WithValue(ctx, accountKey{}, s.account), timeout)
}

func (s *server) Do(ctx context.Context, write api.Write) (string, error) {
	ctx, cancel := s.begin(ctx, writeTimeout)
	defer cancel()
	switch {
	case write.Object != nil:
		return write.Resource.Client(s.acting).Send(ctx, write)
	case write.Verb == api.Patch:
		var subresource []string
		if write.Subresource != "" {
			subresource = []string{write.Subresource}
		}
		patched, err := write.Resource.Metadata(s.acting).In(write.Namespace).Patch(ctx, write.Name, types.MergePatchType, write.JSON, subresource...)
		if err != nil {
			return "", err
		}
		return patched.ResourceVersion, nil
	case write.Verb == api.Update:
		var answer metav1.PartialObjectMetadata
		err := s.call(ctx, http.MethodPut, path.Join(write.Path(), write.Subresource), write.JSON, &answer)
		return answer.ResourceVersion, err
	}
	options, err := json.Marshal(write.Options)
	if err != nil {
		return "", err
	}
	return "", s.call(ctx, http.MethodDelete, write.Path(), options, nil)
}

// call sends JSON. If the answer is not wanted, it is asked for in the form that costs the apiserver least.
func (s *server) call(ctx context.Context, method, path string, body []byte, into any) error {
	request := kube.Request{Method: method, Path: path, Accept: runtime.ContentTypeJSON, ContentType: runtime.ContentTypeJSON, Body: body}
	if into == nil {
		request.Accept = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	}
	response, err := s.acting.Do(ctx, request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if into == nil {
		_, _ = io.Copy(io.Discard, response.Body) // the status code has told the outcome
		return nil
	}
	return json.NewDecoder(response.Body).Decode(into)
}

func (s *server) List(ctx context.Context, ref api.Ref) (items []metav1.PartialObjectMetadata, err error) {
	ctx, cancel := s.begin(ctx, readTimeout)
	defer cancel()
	var options metav1.ListOptions
	if ref.Name != "" {
		options.FieldSelector = fields.OneTermEqualSelector(metav1.ObjectNameField, ref.Name).String()
	}
	_, err = ref.Resource.Metadata(s.Conn).In(ref.Namespace).Each(ctx, options, func(item *metav1.PartialObjectMetadata) {
		item.ManagedFields = nil
		items = append(items, *item)
	})
	if err != nil {
		return nil, err
	}
	return items, nil
}

func (s *server) Read(ctx context.Context, path string, into any) error {
	ctx, cancel := s.begin(ctx, readTimeout)
	defer cancel()
	return s.call(ctx, http.MethodGet, path, nil, into)
}

func (s *server) Allowed(ctx context.Context, spec authorizationv1.SubjectAccessReviewSpec) (bool, error) {
	ctx, cancel := s.begin(ctx, readTimeout)
	defer cancel()
	review, err := kube.For[authorizationv1.SubjectAccessReview](s.acting).Create(ctx, &authorizationv1.SubjectAccessReview{Spec: spec})
	return err == nil && review.Status.Allowed, err
}
