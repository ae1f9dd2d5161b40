package flowcontrol

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"go.uber.org/zap"
	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/util/shufflesharding"

	"kermo.dev/apiserver/internal/rest"
)

const (
	unbounded        = math.MaxInt32
	mostSeats        = 100
	maxShareOfLevel  = 0.15
	reconfigurePause = 50 * time.Millisecond
)

// Run follows the cluster's FlowSchemas and priority levels until ctx ends.
func (c *Controller) Run(ctx context.Context, log *zap.Logger) {
	if !c.options.fair {
		return
	}
	schemas, levels := rest.MirrorOf[flowcontrolv1.FlowSchema](c.registry), rest.MirrorOf[flowcontrolv1.PriorityLevelConfiguration](c.registry)
	changed := make(chan struct{}, 1)
	notify := func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	rest.ClientFor[flowcontrolv1.FlowSchema](c.registry).Observe(func(string, string, *flowcontrolv1.FlowSchema) { notify() })
	rest.ClientFor[flowcontrolv1.PriorityLevelConfiguration](c.registry).Observe(func(string, string, *flowcontrolv1.PriorityLevelConfiguration) { notify() })
	for {
		select {
		case <-ctx.Done():
			return
		case <-changed:
			time.Sleep(reconfigurePause) // changes come in bursts
		}
		// Without the mandatory objects the set is still being made or repaired.
		if slices.ContainsFunc([]string{flowcontrolv1.FlowSchemaNameExempt, flowcontrolv1.FlowSchemaNameCatchAll}, func(name string) bool {
			return schemas.Get("", name) == nil || levels.Get("", name) == nil
		}) {
			continue
		}
		c.configure(schemas.List(""), levels.List(""))
		var err error
		for _, s := range schemas.List("") {
			err = errors.Join(err, c.reportDangling(ctx, s, levels.Get("", s.Spec.PriorityLevelConfiguration.Name) == nil))
		}
		if err != nil && ctx.Err() == nil {
			log.Warn("cannot write the status of a FlowSchema", zap.Error(err))
			time.AfterFunc(10*time.Second, notify)
		}
	}
}

// configure changes the limits of the levels that stay, with their requests in place. The waiting
// requests of one that goes are let in.
func (c *Controller) configure(flowSchemas []*flowcontrolv1.FlowSchema, configs []*flowcontrolv1.PriorityLevelConfiguration) {
	var totalShares float64
	for _, config := range configs {
		shares, _ := sharesOf(config)
		totalShares += shares
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	levels, uids := map[string]*level{}, map[string][]string{}
	metrics.resetLimits()
	for _, config := range configs {
		l := cmp.Or(c.levels[config.Name], &level{name: config.Name, queues: map[int]*queue{}})
		l.limits = limitsOf(config, float64(c.options.reading+c.options.mutating)/max(totalShares, 1))
		metrics.setLimits(l)
		levels[l.name], uids[l.name] = l, []string{string(config.UID)}
	}
	for name, l := range c.levels {
		l.exempt = l.exempt || levels[name] == nil
	}
	c.dispatch()
	c.levels = levels

	var schemas []*schema
	for _, config := range flowSchemas {
		if l := levels[config.Spec.PriorityLevelConfiguration.Name]; l != nil {
			s := newSchema(config.Name, config.Spec, l)
			s.uid, s.levelUID = []string{string(config.UID)}, uids[l.name]
			schemas = append(schemas, s)
		}
	}
	slices.SortFunc(schemas, func(a, b *schema) int {
		return cmp.Or(cmp.Compare(a.spec.MatchingPrecedence, b.spec.MatchingPrecedence), cmp.Compare(a.name, b.name))
	})
	c.schemas.Store(&schemas)
}

func sharesOf(config *flowcontrolv1.PriorityLevelConfiguration) (shares, lendable float64) {
	number := func(p *int32) float64 { return float64(*cmp.Or(p, new(int32))) }
	if limited := config.Spec.Limited; limited != nil {
		return number(limited.NominalConcurrencyShares), number(limited.LendablePercent) / 100
	} else if exempt := config.Spec.Exempt; exempt != nil {
		return number(exempt.NominalConcurrencyShares), number(exempt.LendablePercent) / 100
	}
	return 0, 0
}

func limitsOf(config *flowcontrolv1.PriorityLevelConfiguration, seatsPerShare float64) limits {
	shares, lendable := sharesOf(config)
	nominal := math.Ceil(shares * seatsPerShare)
	l := limits{nominal: int(nominal), lendable: int(math.Round(nominal * lendable)), mayBorrow: unbounded, maxSeats: 1}
	limited := config.Spec.Limited
	if limited == nil {
		l.exempt = true
		return l
	}
	if percent := limited.BorrowingLimitPercent; percent != nil {
		l.mayBorrow = int(math.Round(nominal * float64(*percent) / 100))
	}
	widest := math.Ceil(nominal * maxShareOfLevel)
	if queuing := limited.LimitResponse.Queuing; queuing != nil {
		l.dealer, _ = shufflesharding.NewDealer(int(queuing.Queues), int(queuing.HandSize)) // validation has tried it
		l.queueLength = int(queuing.QueueLengthLimit)
		widest = min(widest, nominal/float64(queuing.HandSize))
	}
	l.maxSeats = min(max(int(widest), 1), mostSeats)
	return l
}

// configureLimitsOnly says the two plain limits in terms of levels that do not queue.
func (c *Controller) configureLimitsOnly() {
	all := []string{"*"}
	matching := func(name, group string, verbs []string, seats int) *schema {
		return newSchema(name, flowcontrolv1.FlowSchemaSpec{Rules: []flowcontrolv1.PolicyRulesWithSubjects{{
			Subjects:         []flowcontrolv1.Subject{{Group: &flowcontrolv1.GroupSubject{Name: group}}},
			ResourceRules:    []flowcontrolv1.ResourcePolicyRule{{Verbs: verbs, APIGroups: all, Resources: all, Namespaces: all, ClusterScope: true}},
			NonResourceRules: []flowcontrolv1.NonResourcePolicyRule{{Verbs: verbs, NonResourceURLs: all}},
		}}}, &level{name: name, limits: limits{exempt: seats == 0, nominal: seats, maxSeats: 1}})
	}
	c.schemas.Store(&[]*schema{
		matching("exempt", user.SystemPrivilegedGroup, all, 0),
		matching("exempt", "*", []string{"watch"}, 0),
		matching("read-only", "*", []string{"get", "list"}, c.options.reading),
		matching("mutating", "*", all, c.options.mutating),
	})
}

func (c *Controller) reportDangling(ctx context.Context, s *flowcontrolv1.FlowSchema, dangling bool) error {
	level := s.Spec.PriorityLevelConfiguration.Name
	want := flowcontrolv1.FlowSchemaCondition{
		Type: flowcontrolv1.FlowSchemaConditionDangling, LastTransitionTime: metav1.Now(),
		Status: flowcontrolv1.ConditionFalse, Reason: "Found", Message: fmt.Sprintf("The priority level %q exists", level),
	}
	if dangling {
		want.Status, want.Reason = flowcontrolv1.ConditionTrue, "NotFound"
		want.Message = fmt.Sprintf("The priority level %q does not exist, so this FlowSchema matches nothing", level)
	}
	if slices.ContainsFunc(s.Status.Conditions, func(have flowcontrolv1.FlowSchemaCondition) bool {
		return have.Type == want.Type && have.Status == want.Status
	}) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	_, err := rest.ClientFor[flowcontrolv1.FlowSchema](c.registry).Update(ctx, "", s.Name, rest.WriteOptions{Subresource: "status"}, func(s *flowcontrolv1.FlowSchema) error {
		others := slices.DeleteFunc(s.Status.Conditions, func(have flowcontrolv1.FlowSchemaCondition) bool { return have.Type == want.Type })
		s.Status.Conditions = append(others, want)
		return nil
	})
	return err
}
