package config

import (
	"slices"
	"testing"
)

// A file that is taken gives profiles with names of their own, and no negative weight.
func FuzzConfiguration(f *testing.F) {
	f.Add("profiles:\n- schedulerName: a\n  plugins: {multiPoint: {disabled: [{name: '*'}], enabled: [{name: ImageLocality, weight: 7}]}}\n- schedulerName: b")
	f.Add("profiles: [{plugins: {score: {enabled: [{name: NodeAffinity, weight: -4}]}}}]")
	f.Add(arguments("NodeResourcesFit", "scoringStrategy: {type: RequestedToCapacityRatio, resources: [{name: cpu, weight: 2}], requestedToCapacityRatio: {shape: [{utilization: 0, score: 1}]}}"))
	f.Add(arguments("PodTopologySpread", "{defaultingType: List, defaultConstraints: [{maxSkew: 1, topologyKey: a, whenUnsatisfiable: DoNotSchedule}]}"))
	f.Add("extenders: [{urlPrefix: 'http://a', weight: 1}]\nleaderElection: {leaseDuration: 1s}\npercentageOfNodesToScore: 5")
	f.Fuzz(func(t *testing.T, body string) {
		config, _, err := load(t, body)
		if err != nil {
			return
		}
		if len(config.Profiles) == 0 {
			t.Error("there is no profile")
		}
		seen := map[string]bool{"": true}
		for _, p := range config.Profiles {
			if seen[p.Name] || slices.Min(p.Weights[:]) < 0 {
				t.Errorf("it takes the profile %+v", p)
			}
			seen[p.Name] = true
		}
	})
}
