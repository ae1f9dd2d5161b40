package aggregate

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"time"

	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	registration "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	"k8s.io/kube-aggregator/pkg/apis/apiregistration/v1/helper"

	"kermo.dev/apiserver/internal/extensions/callout"
	"kermo.dev/apiserver/internal/rest"
)

const (
	checkTimeout  = 5 * time.Second
	firstRetry    = 250 * time.Millisecond
	checkInterval = 10 * time.Second
	// manager is the name under which upstream owns the same fields.
	manager = "kube-apiserver"
)

// discovered is the outcome of a check.
type discovered struct {
	resources []metav1.APIResource // from the last check that passed
	checksum  uint32
	stale     bool
}

// watch checks a backend until it is retired: soon again after a failure, and
// ever less often while it keeps failing.
func (a *Aggregator) watch(ctx context.Context, b *backend) {
	retry := firstRetry
	for {
		wait := checkInterval
		err := a.check(ctx, b)
		if ctx.Err() != nil {
			return
		}
		if err = errors.Join(err, a.report(ctx, b, err)); err != nil {
			a.Log.Debug("checking an aggregated API", zap.Stringer("api", b.groupVersion), zap.Error(err))
			wait, retry = retry, min(2*retry, checkInterval/2)
		} else {
			retry = firstRetry
		}
		select {
		case <-ctx.Done():
			return
		case <-b.retired:
			return
		case <-b.failed:
		case <-time.After(wait):
		}
	}
}

func (a *Aggregator) check(ctx context.Context, b *backend) (err error) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	var found discovered
	if previous := b.latest.Load(); previous != nil {
		found = *previous
	}
	defer func() {
		found.stale = err != nil
		b.latest.Store(&found)
	}()
	if err := a.Dialer.Check(ctx, b.target); err != nil {
		return err
	}
	data, err := b.get(ctx, "/apis/"+b.groupVersion.String())
	if err != nil {
		return err
	}
	var list metav1.APIResourceList
	if err := json.Unmarshal(data, &list); err != nil {
		return fmt.Errorf("its discovery document is malformed: %w", err)
	}
	found.resources, found.checksum = list.APIResources, crc32.ChecksumIEEE(data)
	return nil
}

// report stores the Available condition if its status or reason changed.
// Messages can hold port numbers and the like, which would make every check a write.
func (a *Aggregator) report(ctx context.Context, b *backend, problem error) error {
	condition := registration.APIServiceCondition{
		Type: registration.Available, Status: registration.ConditionTrue, Reason: "Passed", Message: "all checks passed",
		LastTransitionTime: metav1.Now(),
	}
	if problem != nil {
		condition.Status, condition.Reason, condition.Message = registration.ConditionFalse, "FailedDiscoveryCheck", problem.Error()
		if known, ok := errors.AsType[*callout.UnreachableError](problem); ok {
			condition.Reason = known.Reason
		}
	}
	return a.setCondition(ctx, b.service.Load(), condition)
}

func (a *Aggregator) setCondition(ctx context.Context, s *apiService, condition registration.APIServiceCondition) error {
	if c := helper.GetAPIServiceConditionByType(s, condition.Type); c != nil && c.Status == condition.Status && c.Reason == condition.Reason {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	_, err := a.services.Update(ctx, "", s.Name, rest.WriteOptions{Subresource: "status", Manager: manager}, func(stored *apiService) error {
		if stored.ResourceVersion != s.ResourceVersion {
			return errors.New("the APIService changed during its check")
		}
		helper.SetAPIServiceCondition(stored, condition)
		return nil
	})
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
