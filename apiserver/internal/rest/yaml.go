package rest

import (
	"bytes"
	"context"
	"errors"
	"strings"

	yamlv3 "go.yaml.in/yaml/v3"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/yaml"

	"kermo.dev/apiserver/internal/budget"
)

// YAMLToJSON converts a body at the claim's expense. It also reports repeated keys, of which the last counts.
func YAMLToJSON(ctx context.Context, claim *budget.Claim, data []byte) (converted []byte, repeated []error, err error) {
	if err := claim.Decode(ctx, budget.YAML(data), 0); err != nil {
		return nil, nil, err
	}
	if err := checkAliases(ctx, claim, data); err != nil {
		return nil, nil, err
	}
	converted, strictErr := yaml.YAMLToJSONStrict(data)
	if strictErr != nil {
		if converted, err = yaml.YAMLToJSON(data); err != nil {
			return nil, nil, apierrors.NewBadRequest("the body is not valid YAML: " + err.Error())
		}
		text := strictErr.Error() // it has a line for each repeat
		repeated = []error{errors.New(strings.Join(strings.Fields(text[:min(len(text), 64<<10)]), " "))}
	}
	return converted, repeated, nil
}

func (x *exchange) yamlToJSON(body []byte) (converted []byte, repeated []error, err error) {
	if converted, repeated, err = YAMLToJSON(x.ctx, &x.claim, body); err == nil {
		err = x.claim.Hold(len(converted)) // aliases can make it far longer than what arrived
	}
	return converted, repeated, err
}

// checkAliases refuses YAML that its aliases would blow up past the limits on a body. The parser
// bounds only the number of nodes, so one long string named many times would get through.
func checkAliases(ctx context.Context, claim *budget.Claim, data []byte) error {
	if !bytes.ContainsRune(data, '&') || !bytes.ContainsRune(data, '*') {
		return nil
	}
	var root yamlv3.Node
	if err := yamlv3.Unmarshal(data, &root); err != nil {
		return apierrors.NewBadRequest("the body is not valid YAML: " + err.Error())
	}
	whole := expand(&root, map[*yamlv3.Node]extent{})
	if whole.bytes > MaxBodyBytes {
		return tooLarge("the body, with its YAML aliases expanded,")
	}
	return claim.Decode(ctx, budget.ExpandedYAML(whole.bytes, whole.nodes), 0)
}

type extent struct{ bytes, nodes int }

func expand(node *yamlv3.Node, anchors map[*yamlv3.Node]extent) extent {
	if node.Alias != nil {
		if whole, closed := anchors[node.Alias]; closed {
			return whole
		}
		return extent{bytes: MaxBodyBytes + 1} // it stands inside its own anchor
	}
	whole := extent{bytes: len(node.Value) + 1, nodes: 1}
	for _, child := range node.Content {
		part := expand(child, anchors)
		if whole = (extent{whole.bytes + part.bytes, whole.nodes + part.nodes}); whole.bytes > MaxBodyBytes {
			break
		}
	}
	if node.Anchor != "" {
		anchors[node] = whole
	}
	return whole
}
