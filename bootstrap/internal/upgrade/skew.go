package upgrade

import (
	"fmt"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/version"
)

// levels are the versions that a cluster runs, by address or by name.
type levels struct {
	apiservers, kubelets, etcd map[string]string
}

// A skew is how many minor versions a component may be ahead of, and behind, some others.
type skew struct {
	others        string
	versions      map[string]string
	ahead, behind int
}

// allow applies Kubernetes' version skew policy, and etcd's, to a component that is to run at a version.
func (l levels) allow(component, level string) error {
	rules := map[string][]skew{
		"etcd":               {{"the member", l.etcd, 1, 0}},
		"apiserver":          {{"the apiserver at", l.apiservers, 1, 1}, {"the kubelet of", l.kubelets, 3, 0}},
		"controller-manager": {{"the apiserver at", l.apiservers, 0, 1}},
		"scheduler":          {{"the apiserver at", l.apiservers, 0, 1}},
		"kubelet":            {{"the apiserver at", l.apiservers, 0, 3}},
		"proxy":              {{"the apiserver at", l.apiservers, 0, 3}},
	}[component]
	for _, rule := range rules {
		for _, name := range slices.Sorted(maps.Keys(rule.versions)) {
			gap, err := minorsAhead(level, rule.versions[name])
			if err != nil {
				return fmt.Errorf("comparing %s with %s %s: %w", component, rule.others, name, err)
			}
			if gap > rule.ahead || -gap > rule.behind {
				return fmt.Errorf("version skew: %s %s may be at most %d minor versions ahead of %s %s and %d behind, and that runs %s",
					component, level, rule.ahead, rule.others, name, rule.behind, rule.versions[name])
			}
		}
	}
	return nil
}

func minorsAhead(this, other string) (int, error) {
	a, err := version.ParseGeneric(this)
	if err != nil {
		return 0, err
	}
	b, err := version.ParseGeneric(other)
	if err != nil {
		return 0, err
	}
	if a.Major() != b.Major() {
		return 0, fmt.Errorf("%s and %s are of different major versions", this, other)
	}
	return int(a.Minor()) - int(b.Minor()), nil
}
