package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"kermo.dev/bootstrap/internal/why"
)

const (
	// noisyRate is in requests a second: ten times what client-go allows a program by default.
	noisyRate = 50
	// webhookMemory is for how long the latest call to a webhook speaks for it.
	webhookMemory = 10 * time.Minute
)

// requests judges what the apiservers did between the two readings.
func (e *exam) requests() {
	for _, c := range e.measured(APIServer) {
		var failed, worst float64
		var example string
		for _, sample := range c.After["apiserver_request_total"] {
			if l := sample.Labels; strings.HasPrefix(l["code"], "5") && l["resource"] != "" {
				var labels []string
				for name, value := range l {
					labels = append(labels, name, value)
				}
				n := c.rise("apiserver_request_total", labels...)
				if failed += n; n > worst {
					worst, example = n, fmt.Sprintf("most often %s %s, with %s", l["verb"], l["resource"], l["code"])
				}
			}
		}
		if all := c.rise("apiserver_request_total"); failed >= 10 && failed > all/20 {
			e.find(Warning, "APIErrors", c.String()+" fails many requests", "Mend any finding about etcd or a webhook, or else read its log.", fmt.Sprintf("just now %.0f of %.0f", failed, all), example)
		}
		if mean := c.mean("etcd_request_duration_seconds"); mean > time.Second {
			e.find(Warning, "EtcdSlow", c.String()+" waits long for etcd", "Check etcd's disk and network: `kermo-etcd-ops status`.", "just now a call took "+mean.Round(time.Millisecond).String()+" on average")
		}
	}
}

func (e *exam) clients() {
	type total struct {
		Client
		rate float64
	}
	totals := map[string]total{}
	for _, c := range e.all(APIServer) {
		for _, client := range c.Clients.Clients {
			sum := total{client, totals[client.User].rate + float64(client.Requests)/max(c.Clients.Seconds, 10)}
			sum.Rejected += totals[client.User].Rejected
			totals[client.User] = sum
		}
	}
	var busiest []string
	for i, t := range slices.SortedFunc(maps.Values(totals), func(a, b total) int { return cmp.Or(cmp.Compare(b.rate, a.rate), strings.Compare(a.User, b.User)) }) {
		if i < 3 {
			busiest = append(busiest, fmt.Sprintf("%s %.1f/s", t.User, t.rate))
		}
		evidence := []string{fmt.Sprintf("%.0f requests a second in the last minute; %d were turned away", t.rate, t.Rejected),
			fmt.Sprintf("the latest: %s %s, from %s, by %q", t.Verb, t.Resource, t.Address, t.Agent)}
		// The control plane's own traffic follows the cluster's work.
		own := strings.HasPrefix(t.User, "system:kube-") || strings.HasPrefix(t.User, "system:serviceaccount:kube-system:") && strings.HasSuffix(t.User, "-controller")
		allowed := float64(noisyRate)
		if t.Resource == "/livez" || t.Resource == "/readyz" {
			// Each apiserver asks each other one for a sign of life twice a second, without credentials.
			servers := len(e.all(APIServer))
			allowed += float64(2 * servers * servers)
		}
		if t.rate > allowed && !own {
			e.find(Warning, "NoisyClient", t.User+" floods the API", "Have that program watch instead of polling, or give it a FlowSchema with a small priority level.", evidence...)
		} else if t.Rejected > 0 {
			e.find(Warning, "Throttled", "flow control turns away requests of "+t.User, "Slow down the busiest client of its priority level, or give that level more shares.", evidence...)
		}
	}
	if len(busiest) > 0 {
		e.state("API clients", "%s", strings.Join(busiest, ", "))
	}
}

// lastCall returns how the latest call to a webhook went, on whichever apiserver.
func (s *Snapshot) lastCall(name string) (result string, at time.Time) {
	var latest float64
	for _, c := range s.measured(APIServer) {
		for _, sample := range c.After["kermo_webhook_last_call_timestamp_seconds"] {
			if sample.Labels["name"] == name && sample.Value > latest {
				latest, result = sample.Value, sample.Labels["result"]
			}
		}
	}
	if at = unixTime(latest); s.Now.Sub(at) > webhookMemory {
		return "", at
	}
	return result, at
}

func (e *exam) webhooks() {
	const duration = "apiserver_admission_webhook_admission_duration_seconds"
	endpoints := e.Endpoints()
	var troubled []string
	for _, hook := range e.Webhooks {
		severity, effect := Warning, "it fails open: the writes that it matches go through unchecked"
		if hook.FailsClosed {
			severity, effect = Fault, "it fails closed: the writes that it matches are refused"
		}
		switch result, at := e.lastCall(hook.Name); {
		case e.unserved(hook.Service, endpoints):
			e.adopt(severity, e.DeadWebhook(hook, effect)...)
		case result == "failed":
			e.adopt(severity, e.DeadWebhook(hook, effect, "the latest call, "+e.Ago(at)+", failed; a write with --dry-run=server shows how")...)
		case result == "slow":
			var sum, count float64
			for _, c := range e.measured(APIServer) {
				sum, count = sum+c.After.Sum(duration+"_sum", "name", hook.Name), count+c.After.Sum(duration+"_count", "name", hook.Name)
			}
			e.find(Warning, "WebhookSlow", "the admission webhook "+hook.Name+" is slow", "Give its server more room, or narrow its rules in "+hook.Configuration+".",
				"the latest call, "+e.Ago(at)+", took over a second", fmt.Sprintf("%.0f calls took %s on average", count, seconds(sum/max(count, 1)).Round(time.Millisecond)))
		default:
			continue
		}
		troubled = append(troubled, hook.Name)
	}
	if e.Unread["validatingwebhookconfigurations"] == nil {
		e.state("Webhooks", "%d%s", len(e.Webhooks), listed("; in trouble: ", troubled))
	}
}

// unserved reports whether a Service is known to lead nowhere.
func (s *Snapshot) unserved(ref *why.ServiceRef, endpoints map[why.ServiceRef]int) bool {
	if ref == nil || s.Unread["services"] != nil || s.Unread["endpointslices"] != nil {
		return false
	}
	service := s.Services.Get(ref.Namespace, ref.Name)
	return service == nil || service.Spec.ExternalName == "" && endpoints[*ref] == 0
}

func (e *exam) aggregated() {
	apis := e.APIServices.Where(func(api *why.APIService) bool { return api.Spec.Service != nil })
	var dead []string
	for _, api := range apis {
		if causes := e.DeadAPI(api); causes != nil {
			dead = append(dead, api.Name)
			e.adopt(Fault, causes...)
		}
	}
	if e.Unread["apiservices"] == nil {
		e.state("Aggregated APIs", "%d%s", len(apis), listed("; down: ", dead))
	}
}
