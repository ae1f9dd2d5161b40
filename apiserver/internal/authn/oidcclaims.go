package authn

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/google/cel-go/common/types"
	"github.com/google/cel-go/common/types/ref"
	"github.com/google/cel-go/common/types/traits"
	"k8s.io/apiserver/pkg/apis/apiserver"
	authenticationcel "k8s.io/apiserver/pkg/authentication/cel"
	"k8s.io/apiserver/pkg/authentication/user"
)

// tokenClaims are the verified claims of an outside issuer's token.
type tokenClaims map[string]any

func celMap(content map[string]any) traits.Mapper {
	return types.NewStringInterfaceMap(types.DefaultTypeAdapter, content)
}

// userOf checks the claims against the configured rules, and maps them to a user.
func (p *provider) userOf(ctx context.Context, c tokenClaims) (*user.DefaultInfo, error) {
	if err := p.checkClaims(ctx, c); err != nil {
		return nil, err
	}
	mappings := p.config.ClaimMappings
	names, err := c.mapped(ctx, mappings.Username, p.expressions.Username)
	if err != nil || len(names) != 1 {
		return nil, errors.Join(errors.New("its claims give no single user name"), err)
	}
	u := &user.DefaultInfo{Name: names[0], Extra: map[string][]string{}}
	if u.Groups, err = c.mapped(ctx, mappings.Groups, p.expressions.Groups); err != nil {
		return nil, fmt.Errorf("its groups: %w", err)
	}
	if mappings.UID.Claim != "" || p.expressions.UID != nil {
		uids, err := c.mapped(ctx, apiserver.PrefixedClaimOrExpression{Claim: mappings.UID.Claim}, p.expressions.UID)
		if err != nil || len(uids) != 1 {
			return nil, errors.Join(errors.New("its claims give no single UID"), err)
		}
		u.UID = uids[0]
	}
	if err := p.mapExtra(ctx, c, u.Extra); err != nil {
		return nil, err
	}
	if p.expressions.UserValidationRules == nil {
		return u, nil
	}
	shown := celMap(map[string]any{"username": u.Name, "uid": u.UID, "groups": u.Groups, "extra": u.Extra})
	return u, allTrue(p.expressions.UserValidationRules.EvalUser(ctx, shown))
}

func (p *provider) checkClaims(ctx context.Context, c tokenClaims) error {
	if verified, stated := c["email_verified"]; p.config.ClaimMappings.Username.Claim == "email" && stated && verified != true {
		return errors.New("its email address is not verified")
	}
	// Going on without the groups could let the user past a rule that refuses one of them.
	if elsewhere, _ := c["_claim_names"].(map[string]any); elsewhere[p.config.ClaimMappings.Groups.Claim] != nil && c[p.config.ClaimMappings.Groups.Claim] == nil {
		return errors.New("its groups are a distributed claim, which is not supported")
	}
	for _, rule := range p.config.ClaimValidationRules {
		if rule.Claim != "" && c[rule.Claim] != rule.RequiredValue {
			return fmt.Errorf("its claim %q is not %q", rule.Claim, rule.RequiredValue)
		}
	}
	if p.expressions.ClaimValidationRules == nil {
		return nil
	}
	return allTrue(p.expressions.ClaimValidationRules.EvalClaimMappings(ctx, celMap(c)))
}

func (p *provider) mapExtra(ctx context.Context, c tokenClaims, extra map[string][]string) error {
	if id, _ := c["jti"].(string); id != "" {
		extra[user.CredentialIDKey] = []string{"JTI=" + id}
	}
	if p.expressions.Extra == nil {
		return nil
	}
	results, err := p.expressions.Extra.EvalClaimMappings(ctx, celMap(c))
	if err != nil {
		return err
	}
	for _, result := range results {
		key := result.ExpressionAccessor.(*authenticationcel.ExtraMappingExpression).Key
		values, err := stringsOf(result.EvalResult)
		if err != nil {
			return fmt.Errorf("its extra %q: %w", key, err)
		}
		if len(values) > 0 {
			extra[key] = values
		}
	}
	return nil
}

// mapped returns the values of an expression or, if there is none, of a claim with its prefix.
func (c tokenClaims) mapped(ctx context.Context, mapping apiserver.PrefixedClaimOrExpression, expression authenticationcel.ClaimsMapper) ([]string, error) {
	if expression != nil {
		result, err := expression.EvalClaimMapping(ctx, celMap(c))
		if err != nil {
			return nil, err
		}
		return stringsOf(result.EvalResult)
	}
	if mapping.Claim == "" {
		return nil, nil
	}
	values, err := stringsOf(types.DefaultTypeAdapter.NativeToValue(c[mapping.Claim]))
	if mapping.Prefix != nil {
		for i := range values {
			values[i] = *mapping.Prefix + values[i]
		}
	}
	return values, err
}

// stringsOf takes null, a string or a list of strings, and drops empty ones.
func stringsOf(value ref.Val) ([]string, error) {
	var values []string
	switch value := value.(type) {
	case types.Null:
	case types.String:
		values = []string{string(value)}
	default:
		list, err := value.ConvertToNative(reflect.TypeFor[[]string]())
		if err != nil {
			return nil, errors.New("the value must be a string or a list of strings")
		}
		values = slices.Clone(list.([]string))
	}
	return slices.DeleteFunc(values, func(s string) bool { return s == "" }), nil
}

func allTrue(results []authenticationcel.EvaluationResult, err error) error {
	for _, result := range results {
		if result.EvalResult == types.True {
			continue
		}
		var message string
		switch rule := result.ExpressionAccessor.(type) {
		case *authenticationcel.ClaimValidationCondition:
			message = rule.Message
		case *authenticationcel.UserValidationCondition:
			message = rule.Message
		}
		return fmt.Errorf("it fails the rule %q: %s", result.ExpressionAccessor.GetExpression(), message)
	}
	return err
}
