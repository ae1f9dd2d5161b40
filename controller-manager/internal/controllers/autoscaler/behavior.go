package autoscaler

import (
	"math"
	"slices"
	"time"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/workload"
)

// longestPolicyPeriod is the most that the API allows.
const longestPolicyPeriod = 30 * time.Minute

// history is what an autoscaler remembers between looks.
type history struct {
	spec    *autoscalingv2.HorizontalPodAutoscalerSpec
	looked  time.Time
	wishes  []change // the sizes that the metrics asked for
	changes []change
}

type change struct {
	at       time.Time
	from, to int32
}

func (s *pass) begin() {
	if s.wishes == nil {
		s.wishes = []change{{at: s.Now, to: s.current}}
	}
	if last := len(s.changes) - 1; last >= 0 && s.changes[last].from == s.current {
		s.changes = s.changes[:last] // that write did not go through
	}
	s.changes = slices.DeleteFunc(s.changes, func(c change) bool { return s.Now.Sub(c.at) > longestPolicyPeriod })
}

// rules returns the behaviour in one direction, or nil if the autoscaler states none.
func (s *pass) rules(up bool) *autoscalingv2.HPAScalingRules {
	switch behavior := s.hpa.Spec.Behavior; {
	case behavior == nil:
		return nil
	case up:
		return behavior.ScaleUp
	default:
		return behavior.ScaleDown
	}
}

// stabilize goes only as far as every wish within the window of that direction agrees.
func (s *pass) stabilize(wanted int32) int32 {
	window := func(up bool, otherwise time.Duration) time.Duration {
		if rules := s.rules(up); rules != nil && rules.StabilizationWindowSeconds != nil {
			return workload.Seconds(int64(*rules.StabilizationWindowSeconds))
		}
		return otherwise
	}
	upWindow, downWindow := window(true, 0), window(false, s.DownscaleWindow)
	floor, ceiling := wanted, wanted
	for _, wish := range s.wishes {
		if s.Now.Sub(wish.at) < upWindow {
			floor = min(floor, wish.to)
		}
		if s.Now.Sub(wish.at) < downWindow {
			ceiling = max(ceiling, wish.to)
		}
	}
	s.wishes = slices.DeleteFunc(s.wishes, func(wish change) bool { return s.Now.Sub(wish.at) >= max(upWindow, downWindow) })
	s.wishes = append(s.wishes, change{at: s.Now, to: wanted})

	stable := min(max(s.current, floor), ceiling)
	switch {
	case stable > wanted:
		s.set(autoscalingv2.AbleToScale, true, "ScaleDownStabilized", "More pods were wanted a short while ago.")
	case stable < wanted:
		s.set(autoscalingv2.AbleToScale, true, "ScaleUpStabilized", "Fewer pods were wanted a short while ago.")
	default:
		s.set(autoscalingv2.AbleToScale, true, "ReadyForNewScale", "Nothing holds a change back.")
	}
	return stable
}

// limit keeps a size within the autoscaler's range and its rate of change.
func (s *pass) limit(wanted, least int32) int32 {
	most, fastestUp, fastestDown := s.hpa.Spec.MaxReplicas, s.reach(true), s.reach(false)
	switch {
	case wanted > fastestUp && fastestUp < most:
		s.set(autoscalingv2.ScalingLimited, true, "ScaleUpLimit", "The metrics ask for faster growth than is allowed.")
		return fastestUp
	case wanted > most:
		s.set(autoscalingv2.ScalingLimited, true, "TooManyReplicas", "The metrics ask for more than maxReplicas.")
		return most
	case wanted < fastestDown && fastestDown > least:
		s.set(autoscalingv2.ScalingLimited, true, "ScaleDownLimit", "The metrics ask for faster shrinking than is allowed.")
		return fastestDown
	case wanted < least:
		s.set(autoscalingv2.ScalingLimited, true, "TooFewReplicas", "The metrics ask for fewer than minReplicas.")
		return least
	}
	s.set(autoscalingv2.ScalingLimited, false, "DesiredWithinRange", "The size is within its limits.")
	return wanted
}

// reach returns the furthest size that the policies of one direction allow now.
func (s *pass) reach(up bool) int32 {
	rules := s.rules(up)
	if rules == nil || len(rules.Policies) == 0 {
		if up {
			return replicas(max(2*float64(s.current), 4))
		}
		return 0
	}
	var steps []float64 // how far each policy allows from the present size
	for _, policy := range rules.Policies {
		atStart := float64(s.current)
		for _, c := range s.changes {
			if s.Now.Sub(c.at) < workload.Seconds(int64(policy.PeriodSeconds)) {
				atStart -= float64(c.to - c.from)
			}
		}
		allowed := float64(policy.Value)
		if policy.Type == autoscalingv2.PercentScalingPolicy {
			allowed = math.Ceil(atStart * allowed / 100)
		}
		if up {
			steps = append(steps, atStart+allowed-float64(s.current))
		} else {
			steps = append(steps, float64(s.current)-(atStart-allowed))
		}
	}
	var step float64
	switch ptr.Deref(rules.SelectPolicy, autoscalingv2.MaxChangePolicySelect) {
	case autoscalingv2.MaxChangePolicySelect:
		step = max(slices.Max(steps), 0)
	case autoscalingv2.MinChangePolicySelect:
		step = max(slices.Min(steps), 0)
	}
	if !up {
		step = -step
	}
	return replicas(float64(s.current) + step)
}

// replicas rounds a size up, into the range of the API.
func replicas(size float64) int32 { return int32(min(max(math.Ceil(size), 0), math.MaxInt32)) }
