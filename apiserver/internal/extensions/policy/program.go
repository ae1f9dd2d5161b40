package policy

import (
	"strings"

	"github.com/google/cel-go/cel"
	registration "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"
	celplugin "k8s.io/apiserver/pkg/admission/plugin/cel"

	"kermo.dev/apiserver/internal/extensions/match"
)

// program is the compiled expressions of one policy.
type program struct {
	compiler                           *celplugin.CompositedCompiler
	validations, messages, annotations []celplugin.CompilationResult
	// errs names the expressions that did not compile. Evaluating one of those fails.
	errs field.ErrorList
}

// sources returns the text of all the expressions that compile looks at.
func sources(spec *registration.ValidatingAdmissionPolicySpec) sets.Set[string] {
	all := sets.New[string]()
	for _, v := range spec.Variables {
		all.Insert(v.Expression)
	}
	for _, v := range spec.Validations {
		all.Insert(v.Expression, v.MessageExpression)
	}
	for _, a := range spec.AuditAnnotations {
		all.Insert(a.ValueExpression)
	}
	return all
}

// compile holds expressions that are not among the stored ones to the functions
// that the previous release has too, so that a rollback can evaluate them.
func compile(spec *registration.ValidatingAdmissionPolicySpec, stored sets.Set[string]) *program {
	root := field.NewPath("spec")
	compiler, err := celplugin.NewCompositedCompiler(match.BaseEnvironment())
	if err != nil {
		return &program{errs: field.ErrorList{field.InternalError(root, err)}}
	}
	p := &program{compiler: compiler}
	variables := celplugin.OptionalVariableDeclarations{HasParams: spec.ParamKind != nil, HasAuthorizer: true}
	for i, v := range spec.Variables {
		if strings.TrimSpace(v.Expression) == "" {
			p.errs = append(p.errs, field.Required(root.Child("variables").Index(i).Child("expression"), ""))
			continue
		}
		e := match.Expression{Name: v.Name, Source: v.Expression, Types: []*cel.Type{cel.AnyType}}
		result := compiler.CompileAndStoreVariable(e, variables, match.Mode(stored.Has(e.Source)))
		p.errs = append(p.errs, match.ValidateCompiled(root.Child("variables").Index(i).Child("expression"), result)...)
	}
	one := func(path *field.Path, variables celplugin.OptionalVariableDeclarations, source string, types ...*cel.Type) celplugin.CompilationResult {
		result := compiler.CompileCELExpression(match.Expression{Source: source, Types: types}, variables, match.Mode(stored.Has(source)))
		p.errs = append(p.errs, match.ValidateCompiled(path, result)...)
		return result
	}
	for i, v := range spec.Validations {
		path := root.Child("validations").Index(i)
		p.validations = append(p.validations, one(path.Child("expression"), variables, v.Expression, cel.BoolType))
		var message celplugin.CompilationResult
		if v.MessageExpression != "" {
			noAuthorizer := celplugin.OptionalVariableDeclarations{HasParams: variables.HasParams}
			message = one(path.Child("messageExpression"), noAuthorizer, v.MessageExpression, cel.StringType)
		}
		p.messages = append(p.messages, message)
	}
	for i, a := range spec.AuditAnnotations {
		path := root.Child("auditAnnotations").Index(i).Child("valueExpression")
		p.annotations = append(p.annotations, one(path, variables, a.ValueExpression, cel.StringType, cel.NullType))
	}
	return p
}
