package why

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// These parts of the apiserver's messages are the same in Kermo and upstream, since clients parse them.
var (
	quotaRefusal  = regexp.MustCompile(`(exceeded|failed) quota: ([^\s,:]+)`)
	webhookFailed = regexp.MustCompile(`failed calling webhook "([^"]+)"`)
	webhookDenied = regexp.MustCompile(`admission webhook "([^"]+)" denied`)
)

// refused explains the apiserver's refusal to create what an owner needs.
func (s *Snapshot) refused(owner metav1.Object, message string) []Cause {
	if m := quotaRefusal.FindStringSubmatch(message); m != nil && m[1] == "failed" {
		return cause("Quota", "the quota "+m[2]+" demands requests or limits that the pods do not set", "Set them in the template, or give the namespace a LimitRange with defaults.", message)
	} else if m != nil {
		return cause("Quota", "the quota "+m[2]+" is used up", "Ask for less, free some of it, or raise it: "+kubectl(owner, "edit resourcequota %s", m[2])+".", message)
	}
	if m := webhookFailed.FindStringSubmatch(message); m != nil {
		hook := first(s.Webhooks, func(w Webhook) bool { return w.Name == m[1] })
		hook.Name = m[1]
		return s.DeadWebhook(hook, message)
	}
	if m := webhookDenied.FindStringSubmatch(message); m != nil {
		return cause("WebhookDenied", "the admission webhook "+m[1]+" refuses the pods", "Change the template as the message asks.", message)
	}
	if strings.Contains(strings.ReplaceAll(message, " ", ""), "PodSecurity") {
		return cause("PodSecurity", "the namespace's Pod Security level forbids the pods",
			"Change the template as the message asks, or the namespace's label pod-security.kubernetes.io/enforce.", message)
	}
	return cause("Refused", "the apiserver refuses to create the pods", "Remove the cause that the message names. The controller tries again by itself.", message)
}

// DeadWebhook explains a webhook whose calls fail, by its Service where that shows more.
func (s *Snapshot) DeadWebhook(hook Webhook, evidence ...string) []Cause {
	next := fmt.Sprintf("Mend its server or its caBundle. If it is gone for good: `kubectl delete %s`.", cmp.Or(hook.Configuration, "validatingwebhookconfiguration/NAME"))
	if hook.URL != "" {
		evidence = append(evidence, "its URL is "+hook.URL)
	}
	return s.behind(cause("WebhookDown", "the admission webhook "+hook.Name+" cannot be called", next, evidence...), hook.Service)
}

// DeadAPI explains an aggregated API that is not available. For any other it returns nothing.
func (s *Snapshot) DeadAPI(api *APIService) []Cause {
	c := meta.FindStatusCondition(api.Status.Conditions, "Available")
	if c == nil || c.Status != metav1.ConditionFalse {
		return nil
	}
	return s.behind(cause("APIDown", "the aggregated API "+api.Name+" does not answer",
		"Mend its server. If it is gone for good: `kubectl delete apiservice "+api.Name+"`.", c.Reason+": "+c.Message), api.Spec.Service)
}

// behind adds to a cause what is wrong with the Service that it depends on.
func (s *Snapshot) behind(causes []Cause, ref *ServiceRef) []Cause {
	if ref == nil || !s.knows("services") {
		return causes
	}
	c, name := &causes[0], "its Service "+ref.Namespace+"/"+ref.Name
	service := s.Services.Get(ref.Namespace, ref.Name)
	if service == nil {
		c.Evidence = append(c.Evidence, name+" does not exist")
		return causes
	}
	// A webhook may be what blocks its own pods, and the trail would then have no end.
	shallow := *s
	shallow.Webhooks = nil
	state, deeper := shallow.Service(service)
	for _, d := range deeper {
		c.Evidence = append(c.Evidence, fmt.Sprintf("%s %s: %s", name, state, d.Summary))
	}
	return causes
}
