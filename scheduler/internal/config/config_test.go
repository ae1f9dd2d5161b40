package config

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"kermo.dev/scheduler/internal/place"
)

func load(t *testing.T, body string) (*Config, []error, error) {
	path := filepath.Join(t.TempDir(), "f")
	if err := os.WriteFile(path, []byte("apiVersion: "+apiVersion+"\nkind: "+kind+"\n"+body), 0o600); err != nil {
		t.Fatal(err)
	}
	return Load(path)
}

func arguments(plugin, args string) string {
	return fmt.Sprintf("profiles:\n- pluginConfig:\n  - name: %s\n    args:\n      %s", plugin, args)
}

func TestPluginSetsLayerOverTheDefaults(t *testing.T) {
	cfg, warnings, err := load(t, `profiles:
- plugins:
    multiPoint:
      disabled: [{name: NodePorts}, {name: DefaultPreemption}]
      enabled: [{name: ImageLocality, weight: 7}, {name: NodeAffinity, weight: 9}]
    score:
      disabled: [{name: TaintToleration}]
      enabled: [{name: NodeAffinity, weight: 4}]
`)
	if err != nil || warnings != nil {
		t.Fatal(warnings, err)
	}
	p := cfg.Profiles[0]
	want := [place.PluginCount]int64{
		place.ImageLocality: 7, place.NodeAffinity: 4, place.PodTopologySpread: 2, place.InterPodAffinity: 2,
		place.NodeResourcesFit: 1, place.NodeResourcesBalancedAllocation: 1,
	}
	if p.Name != "default-scheduler" || p.Weights != want || p.Preempts || p.Filters[place.NodePorts] || !p.Filters[place.TaintToleration] {
		t.Errorf("the profile is %+v", p)
	}
}

func TestMistakesAreRefusedWithTheirPath(t *testing.T) {
	for body, want := range map[string]string{
		"profils: []":                                                "f:3: profils: unknown field",
		"podMaxBackoffSeconds: 0":                                    "f:3: podMaxBackoffSeconds: 0 is not between 1",
		"leaderElection: {renewDeadline: 20s}":                       "f:3: leaderElection: leader election needs",
		"extenders: [{urlPrefix: x}]":                                "f:3: extenders: extenders are not supported",
		"profiles: [{schedulerName: a}, {}]":                         "profiles[1].schedulerName: each of several",
		"profiles: [{schedulerName: a}, {schedulerName: a}]":         "profiles[1].schedulerName: another profile",
		"profiles: [plugins: {score: {enabled: [name: NodeName]}}]":  "score.enabled[0].name: NodeName has nothing to do",
		`profiles: [plugins: {multiPoint: {disabled: [name: "*"]}}]`: "plugins.bind: DefaultBinder must be enabled",

		arguments("Magic", "{}"):                                                             `f:5: profiles[0].pluginConfig[0].name: there is no plugin "Magic"`,
		arguments("NodeResourcesFit", "scoringStrategy: {typo: x}"):                          "f:7: profiles[0].pluginConfig[0].args.scoringStrategy.typo: unknown field",
		arguments("NodeResourcesFit", "scoringStrategy: {type: Best}"):                       `args.scoringStrategy.type: "Best" is not`,
		arguments("NodeResourcesFit", "scoringStrategy: {type: RequestedToCapacityRatio}"):   "shape: needs at least one point",
		arguments("NodeResourcesFit", "kind: NodeAffinityArgs"):                              "args.kind: found NodeAffinityArgs",
		arguments("InterPodAffinity", "hardPodAffinityWeight: high"):                         "f:7: profiles[0].pluginConfig[0].args.hardPodAffinityWeight: found string",
		arguments("InterPodAffinity", "hardPodAffinityWeight: 101"):                          "101 is not between 0 and 100",
		arguments("InterPodAffinity", "[1]"):                                                 "f:6: profiles[0].pluginConfig[0].args: a document must be an object",
		arguments("PodTopologySpread", "defaultConstraints: [{maxSkew: 1, topologyKey: a}]"): "args.defaultingType: must be List",
	} {
		if _, _, err := load(t, body); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v, not %q", body, err, want)
		}
	}
}

func TestSettingsWithoutEffectAreNamed(t *testing.T) {
	for body, want := range map[string]string{
		"percentageOfNodesToScore: 30": "percentageOfNodesToScore",
		"parallelism: 4":               "parallelism",
		"profiles: [plugins: {score: {disabled: [name: Gone]}}]":          "disabled[0].name",
		"profiles: [plugins: {preFilter: {disabled: [name: NodePorts]}}]": "preFilter",
		arguments("DefaultPreemption", "minCandidateNodesAbsolute: 5"):    "args",
	} {
		if _, warnings, err := load(t, body); err != nil || !strings.Contains(fmt.Sprint(errors.Join(warnings...)), want+": has no effect") {
			t.Errorf("%q gives %v, %v", body, warnings, err)
		}
	}
}
