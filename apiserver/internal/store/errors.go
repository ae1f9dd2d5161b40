package store

import (
	"errors"
	"fmt"
	"net/http"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

var (
	// ErrCompacted says that etcd has dropped the revision asked for.
	ErrCompacted = errors.New("etcd has compacted that revision")
	// ErrFutureRevision says that etcd has not reached the revision asked for.
	ErrFutureRevision = errors.New("etcd has not reached that revision")
)

// Unavailable returns a 503 that clients retry by themselves. It is only for requests that changed nothing.
func Unavailable(message string) error {
	return &apierrors.StatusError{ErrStatus: metav1.Status{
		Status: metav1.StatusFailure, Code: http.StatusServiceUnavailable, Reason: metav1.StatusReasonServiceUnavailable,
		Message: message, Details: &metav1.StatusDetails{RetryAfterSeconds: 1},
	}}
}

// OutcomeUnknown reports whether the write that returned err may have been committed all the same.
func OutcomeUnknown(err error) bool { return apierrors.IsTimeout(err) }

func readError(err error) error {
	switch {
	case errors.Is(err, rpctypes.ErrCompacted):
		return ErrCompacted
	case errors.Is(err, rpctypes.ErrFutureRev):
		return ErrFutureRevision
	case errors.Is(err, rpctypes.ErrNoSpace):
		return Unavailable("etcd is out of space and refuses writes until it is compacted and defragmented and its alarm is cleared")
	}
	return Unavailable(fmt.Sprintf("etcd is unreachable or has no quorum: %v", err))
}

func writeError(err error) error {
	switch {
	case errors.Is(err, rpctypes.ErrRequestTooLarge), status.Code(err) == codes.ResourceExhausted:
		return apierrors.NewRequestEntityTooLargeError("the object is larger than etcd accepts (1.5 MiB unless its --max-request-bytes says otherwise)")
	case errors.Is(err, rpctypes.ErrNoSpace), errors.Is(err, rpctypes.ErrNoLeader),
		errors.Is(err, rpctypes.ErrTooManyRequests), errors.Is(err, rpctypes.ErrLeaseNotFound):
		return readError(err)
	}
	// No Retry-After: client libraries would repeat the write blindly, and a create with
	// generateName could then happen twice.
	return apierrors.NewTimeoutError(fmt.Sprintf(
		"etcd did not confirm the write, which may or may not have happened; it is unreachable or has no quorum: %v", err), 0)
}
