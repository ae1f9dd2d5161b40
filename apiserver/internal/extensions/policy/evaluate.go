package policy

import (
	"cmp"
	"context"
	"strings"

	"github.com/google/cel-go/common/types"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	celplugin "k8s.io/apiserver/pkg/admission/plugin/cel"
	celconfig "k8s.io/apiserver/pkg/apis/cel"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/extensions/match"
)

const maxAnnotationValue = 10 << 10

// failure is a validation that did not hold, or could not be evaluated.
type failure struct {
	index   int
	message string
	reason  metav1.StatusReason
}

// outcome is what a policy says about one request with one parameter.
type outcome struct {
	failures    []failure
	annotations map[string]string
}

func (p *policy) evaluate(ctx context.Context, view *match.View, param runtime.Object, namespace *corev1.Namespace) (o outcome) {
	broken := func(index int, err error) {
		if err != nil && p.failsClosed() {
			o.failures = append(o.failures, failure{index: index, message: err.Error()})
		}
	}
	if ok, err := p.conditions.Hold(ctx, view, param); !ok {
		broken(0, err)
		return o
	}
	program := p.program()
	if program.compiler == nil {
		broken(0, program.errs.ToAggregate())
		return o
	}
	run := func(expressions []celplugin.CompilationResult, budget int64) ([]celplugin.EvaluationResult, int64, error) {
		return view.Evaluate(program.compiler.CreateContext(ctx), celplugin.NewCondition(expressions), param, namespace, budget)
	}
	results, budget, err := run(program.validations, celconfig.RuntimeCELCostBudget)
	broken(0, err)
	for i, result := range results {
		if broken(i, result.Error); result.Error != nil || result.EvalResult == types.True {
			continue
		}
		rule, computed := p.Spec.Validations[i], ""
		var messages []celplugin.EvaluationResult
		if messages, budget, err = run(program.messages[i:i+1], budget); err == nil {
			computed = text(messages[0])
		}
		if len(computed) > celconfig.MaxEvaluatedMessageExpressionSizeBytes || strings.Contains(computed, "\n") {
			computed = ""
		}
		message := cmp.Or(computed, strings.TrimSpace(rule.Message), "failed expression: "+strings.TrimSpace(rule.Expression))
		o.failures = append(o.failures, failure{i, message, ptr.Deref(rule.Reason, "")})
	}

	results, _, err = run(program.annotations, celconfig.RuntimeCELCostBudget)
	broken(0, err)
	o.annotations = map[string]string{}
	for i, result := range results {
		broken(0, result.Error)
		if value := text(result); value != "" {
			o.annotations[p.Name+"/"+p.Spec.AuditAnnotations[i].Key] = value[:min(len(value), maxAnnotationValue)]
		}
	}
	return o
}

func text(result celplugin.EvaluationResult) string {
	value, _ := result.EvalResult.(types.String)
	return strings.TrimSpace(string(value))
}
