package resource

import (
	"sync"

	"github.com/google/cel-go/cel"
	"github.com/google/cel-go/ext"
	"k8s.io/apiserver/pkg/cel/environment"
)

var selectorEnvironment = sync.OnceValues(func() (*cel.Env, error) {
	base := environment.MustBaseEnvSet(environment.DefaultCompatibilityVersion()).StoredExpressionsEnv()
	return base.Extend(cel.Variable("device", cel.MapType(cel.StringType, cel.DynType)), ext.Bindings())
})

// isExpression is the format of a device selector. What is inside a device shows only when it is evaluated.
func isExpression(text string) []string {
	env, err := selectorEnvironment()
	if err != nil {
		return []string{err.Error()}
	}
	compiled, issues := env.Compile(text)
	if err := issues.Err(); err != nil {
		return []string{"does not compile: " + err.Error()}
	}
	if result := compiled.OutputType(); !result.IsAssignableType(cel.BoolType) {
		return []string{"must give a bool, not " + result.String()}
	}
	return nil
}
