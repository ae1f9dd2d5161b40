package match

import (
	"context"
	"errors"
	"sync"

	"github.com/google/cel-go/cel"
	"github.com/google/cel-go/common/types"
	registration "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	celplugin "k8s.io/apiserver/pkg/admission/plugin/cel"
	celconfig "k8s.io/apiserver/pkg/apis/cel"
	"k8s.io/apiserver/pkg/cel/environment"
)

// Expression is CEL source together with the types that it may yield.
type Expression struct {
	Name, Source string
	Types        []*cel.Type
}

// Boolean returns an expression that must yield true or false.
func Boolean(source string) Expression {
	return Expression{Source: source, Types: []*cel.Type{cel.BoolType}}
}

// GetName is the name of a variable.
func (e Expression) GetName() string { return e.Name }

// GetExpression is the source.
func (e Expression) GetExpression() string { return e.Source }

// ReturnTypes are the types that it may yield.
func (e Expression) ReturnTypes() []*cel.Type { return e.Types }

// BaseEnvironment holds the CEL functions of the served API level.
func BaseEnvironment() *environment.EnvSet {
	return environment.MustBaseEnvSet(environment.DefaultCompatibilityVersion())
}

var conditionCompiler = sync.OnceValue(func() celplugin.Compiler { return celplugin.NewCompiler(BaseEnvironment()) })

// Conditions are the match conditions of one webhook or policy.
type Conditions struct {
	evaluator func() celplugin.ConditionEvaluator // nil when there are none
}

// NewConditions compiles conditions when they are first needed.
func NewConditions(conditions []registration.MatchCondition, hasParams bool) Conditions {
	if len(conditions) == 0 {
		return Conditions{}
	}
	return Conditions{sync.OnceValue(func() celplugin.ConditionEvaluator {
		var compiled []celplugin.CompilationResult
		for _, c := range conditions {
			variables := celplugin.OptionalVariableDeclarations{HasParams: hasParams, HasAuthorizer: true}
			compiled = append(compiled, conditionCompiler().CompileCELExpression(Boolean(c.Expression), variables, environment.StoredExpressions))
		}
		return celplugin.NewCondition(compiled)
	})}
}

// Hold reports whether all conditions are true. One that is false outweighs
// the errors of the others.
func (c Conditions) Hold(ctx context.Context, v *View, params runtime.Object) (bool, error) {
	if c.evaluator == nil {
		return true, nil
	}
	results, _, err := v.Evaluate(ctx, c.evaluator(), params, nil, celconfig.RuntimeCELCostBudgetMatchConditions)
	for _, result := range results {
		if result.EvalResult == types.False {
			return false, nil
		}
		err = errors.Join(err, result.Error)
	}
	return err == nil, err
}

// Evaluate runs expressions on the request, and returns the budget that is left.
func (v *View) Evaluate(ctx context.Context, expressions celplugin.ConditionEvaluator, params runtime.Object, namespace *corev1.Namespace, budget int64) ([]celplugin.EvaluationResult, int64, error) {
	bindings := celplugin.OptionalVariableBindings{VersionedParams: params, Authorizer: v.matcher.Authorizer}
	return expressions.ForInput(ctx, v.attributes, v.Review, bindings, celplugin.CreateNamespaceObject(namespace), budget)
}
