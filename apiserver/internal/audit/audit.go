// Package audit records requests, as an audit policy says, to a rotated log and to a webhook.
//
// Events are JSON, so text from a request cannot forge one. The bodies of Secrets, TokenReviews and
// TokenRequests are never recorded, whatever the policy says.
package audit

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/uuid"
	auditapi "k8s.io/apiserver/pkg/apis/audit"
	auditv1 "k8s.io/apiserver/pkg/apis/audit/v1"
	auditpolicy "k8s.io/apiserver/pkg/audit"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/authn"
	"kermo.dev/apiserver/internal/authz"
	"kermo.dev/apiserver/internal/reload"
	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/rest"
)

const (
	idHeader      = "Audit-Id"
	maxHeaderText = 1024
)

// Auditor records requests.
type Auditor struct {
	policy   *reload.Value[auditpolicy.PolicyRuleEvaluator]
	sinks    []*sink
	registry *rest.Registry
}

// A record is the event of one request while that is under way.
type record struct {
	*Auditor
	auditpolicy.RequestAuditConfig
	event       auditv1.Event
	info        *request.Info
	requestBody *sentBody // nil if it is not wanted
	requestType string
	response    *responseWriter
}

type recordKey struct{}

// Serve runs next and records what it did. The request's user is the one who authenticated, or nil if
// that failed; if next changes it, that is recorded as impersonation.
func (a *Auditor) Serve(w http.ResponseWriter, r *http.Request, next http.HandlerFunc) {
	id := clip(r.Header.Get(idHeader))
	if id == "" {
		id = string(uuid.NewUUID())
		r.Header.Set(idHeader, id) // for an aggregated server
	}
	w.Header().Set(idHeader, id)
	info := request.From(r.Context())
	config := (*a.policy.Get()).EvaluatePolicyRule(authz.AttributesOf(info))
	if config.Level == auditapi.LevelNone {
		next(w, r)
		return
	}
	if holdsCredentials(info) {
		config.Level = auditapi.LevelMetadata
	}
	rec := &record{Auditor: a, RequestAuditConfig: config, info: info, event: newEvent(r, info, id, config.Level)}
	if err := rec.emit(auditapi.StageRequestReceived); err != nil {
		request.Fail(w, r, apierrors.NewInternalError(errors.New("the request cannot be audited")))
		return
	}
	r = r.WithContext(context.WithValue(r.Context(), recordKey{}, rec))
	rec.capture(w, r)

	caller, stage := info.User, auditapi.StagePanic
	rec.response.started = func() {
		if info.User != caller {
			rec.event.ImpersonatedUser = new(authn.Describe(info.User))
		}
		if rec.event.ResponseStatus = (&metav1.Status{Code: int32(rec.response.code)}); info.LongRunning() {
			_ = rec.emit(auditapi.StageResponseStarted) // the sink has logged it, and it is too late to refuse
		}
	}
	defer func() { rec.finish(stage) }()
	next(rec.response, r)
	stage = auditapi.StageResponseComplete
}

func (rec *record) finish(stage auditapi.Stage) {
	if stage == auditapi.StagePanic {
		rec.response.start(http.StatusInternalServerError)
	}
	rec.response.start(http.StatusOK)
	rec.addBodies()
	_ = rec.emit(stage) // as above
}

func holdsCredentials(info *request.Info) bool {
	return info.Group == "" && (info.Resource == "secrets" || info.Resource == "serviceaccounts" && info.Subresource == "token") ||
		info.Group == authenticationv1.GroupName && info.Resource == "tokenreviews"
}

func newEvent(r *http.Request, info *request.Info, id string, level auditapi.Level) auditv1.Event {
	event := auditv1.Event{
		TypeMeta: metav1.TypeMeta{APIVersion: auditv1.SchemeGroupVersion.String(), Kind: "Event"},
		Level:    auditv1.Level(level), AuditID: types.UID(id), RequestURI: r.URL.RequestURI(), Verb: info.Verb,
		UserAgent: clip(r.UserAgent()), RequestReceivedTimestamp: metav1.NowMicro(),
	}
	if info.User != nil {
		event.User = authn.Describe(info.User)
	}
	for _, ip := range utilnet.SourceIPs(r) {
		event.SourceIPs = append(event.SourceIPs, ip.String())
	}
	if info.IsResource {
		event.ObjectRef = &auditv1.ObjectReference{
			APIGroup: info.Group, APIVersion: info.Version, Resource: info.Resource, Subresource: info.Subresource,
			Namespace: info.Namespace, Name: info.Name,
		}
	}
	return event
}

func clip(text string) string { return text[:min(len(text), maxHeaderText)] }

// emit returns an error only if a sink failed that must not.
func (rec *record) emit(stage auditapi.Stage) (err error) {
	if slices.Contains(rec.OmitStages, stage) {
		return nil
	}
	event := rec.event
	event.Stage, event.StageTimestamp, event.Annotations = auditv1.Stage(stage), metav1.NewMicroTime(time.Now()), rec.info.Annotations()
	line, err := json.Marshal(&event)
	if err != nil {
		return err
	}
	events.Inc()
	for _, s := range rec.sinks {
		err = errors.Join(err, s.add(&event, line))
	}
	return err
}

// NameRecorder returns the step of admission that notes the name of a new object, which is not in the URL.
func NameRecorder() admission.Plugin {
	note := func(ctx context.Context, r *admission.Request) error {
		if rec, ok := ctx.Value(recordKey{}).(*record); ok && r.Operation == admission.Create {
			rec.event.ObjectRef.Name = r.Name
		}
		return nil
	}
	return admission.Plugin{Name: "Audit", Mutate: note, Validate: note}
}
