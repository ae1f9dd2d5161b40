package resource

import (
	"github.com/google/cel-go/common"
	"github.com/google/cel-go/parser"
)

// isExpression is the format of a device selector. It checks the syntax; names and types are for the scheduler.
func isExpression(text string) []string {
	p, err := parser.NewParser(parser.Macros(parser.AllMacros...), parser.EnableOptionalSyntax(true))
	if err != nil {
		return []string{err.Error()}
	}
	if _, faults := p.Parse(common.NewTextSource(text)); len(faults.GetErrors()) > 0 {
		return []string{"is no CEL expression: " + faults.ToDisplayString()}
	}
	return nil
}
